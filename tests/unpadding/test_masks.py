"""The mask follows from the graph, in any spelling. A bad one gives the original's answer or an error."""

import numpy as np
import pytest

from ortops._options import Padding, recorded_padding
from tests.fusion.graphs import assert_same_results, fuse, session
from tests.unpadding.encoders import FILLED, SIZES, added, encoder, feeds, sessions, unpads

FILL = FILLED[1]
MEAN = {"head": "z = Mul(h, weights) y = ReduceSum<keepdims=0>(z, v1)", "outputs": "float[?,?] y"}
COUNTED = ("n = ReduceSum(mask, v1) flag = Less(column, n) shown = Unsqueeze(flag, v12)", FILL)


def record(result):
    return recorded_padding({entry.key: entry.value for entry in result.model.metadata_props})


@pytest.mark.parametrize(
    "mask",
    [
        FILLED,
        COUNTED,
        added("minus_1e4"),
        added("lowest"),
        (FILLED[0], "masked@ = Where(shown, scores@, minus_infinity)"),
        ("flag = Equal(mask, i0) hidden = Unsqueeze(flag, v12)", "masked@ = Where(hidden, minus_1e9, scores@)"),
        ("flag = Greater(mask, i0) shown = Unsqueeze(flag, v12)", FILL),
        ("flag = Equal(mask, i1) shown = Unsqueeze(flag, v12)", FILL),
        ("a = Unsqueeze(mask, v12) b = Transpose<perm=[0,1,3,2]>(a) c = Mul(a, b) shown = Cast<to=9>(c)", FILL),
    ],
)
@pytest.mark.parametrize("head", [{}, MEAN], ids=["tokens", "mean"])
def test_spellings(mask, head):
    result = unpads(encoder(mask=mask, **head))
    assert record(result) == (Padding("mask", {} if head else {"y": (0, 1)}),)


@pytest.mark.parametrize("test", ["Greater(ids, i0)", "Cast<to=9>(ids)"])
def test_a_mask_made_of_the_ids(test):
    result = unpads(encoder(mask=(f"flag = {test} shown = Unsqueeze(flag, v12)", FILL)))
    assert record(result) == (Padding("ids", {"y": (0, 1)}),)


def test_a_mask_that_marks_the_padding():
    mask = ("hidden = Unsqueeze(pad, v12)", "masked@ = Where(hidden, lowest, scores@)")
    model = encoder(mask=mask, inputs="int64[B,S] ids, int64[B,S] mask, bool[B,S] pad")
    all_feeds = [{**given, "pad": given["mask"] == 0} for given in (feeds(*sizes) for sizes in SIZES)]
    assert record(unpads(model, all_feeds)) == (Padding("pad", {"y": (0, 1)}, 1),)


def test_a_mask_made_of_lengths():
    mask = ("n = Unsqueeze(lengths, v1) flag = Less(column, n) shown = Unsqueeze(flag, v12)", FILL)
    model = encoder(mask=mask, inputs="int64[B,S] ids, int64[B,S] mask, int64[B] lengths")
    given = {**feeds(3, 9), "lengths": np.array([9, 1, 4])}
    expected = session(model).run(None, given)[0] * (np.arange(9) < given["lengths"][:, None])[..., None]
    for candidate in sessions(fuse(model, unpad=True).model):
        np.testing.assert_allclose(candidate.run(None, given)[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    "rule",
    [
        "band = LessOrEqual(column, row) extra = Where(band, zero, minus_1e4)",
        "apart = Sub(row, column) far = Abs(apart) f2 = Cast<to=1>(far) extra = Mul(f2, minus_2)",
    ],
    ids=["causal", "alibi"],
)
def test_positions_stay_what_they_were(rule):
    unpads(encoder(mask=(f"{added('minus_1e4')[0]} {rule} both = Add(penalty, extra)", "masked@ = Add(scores@, both)")))


@pytest.mark.parametrize(
    "mask",
    [
        ("", "masked@ = Identity(scores@)"),
        added("minus_2"),
        ("shown = LessOrEqual(column, row)", FILL),
        # It hides queries.
        ("flag = Cast<to=9>(mask) a = Unsqueeze(flag, v12) shown = Transpose<perm=[0,1,3,2]>(a)", FILL),
        # The first key is shown even if it is padding.
        (f"{FILLED[0]} start = Equal(row, i0) either = Or(shown, start)", "masked@ = Where(either, scores@, lowest)"),
        # A real query may see no key, and then gets the mean of all values.
        (f"{FILLED[0]} past = Less(column, row) both = And(shown, past)", "masked@ = Where(both, scores@, lowest)"),
    ],
)
def test_a_model_that_does_not_hide_padding_is_fused_as_usual(mask):
    model = encoder(mask=mask)
    result = fuse(model, unpad=True)
    assert result.operators == fuse(model).operators
    assert any(note.startswith("Nothing was unpadded") for note in result.report.notes)
    assert_same_results(model, result.model, [feeds(4, 9)])


@pytest.mark.parametrize("head", [{}, MEAN, {"head": "y = Gather<axis=1>(h, i0)", "outputs": "float[?,?] y"}])
def test_a_batch_of_nothing_but_padding_gives_finite_numbers(head):
    given = {name: array * 0 for name, array in feeds(2, 5).items()}
    for candidate in sessions(fuse(encoder(**head), unpad=True).model):
        assert np.isfinite(candidate.run(None, given)[0]).all()


BAD = {
    "two": lambda ids, mask: (ids, mask * 2),
    "negative": lambda ids, mask: (ids, -mask),
    "shorter": lambda ids, mask: (ids, mask[:, :-1]),
    "longer": lambda ids, mask: (ids[:, :-1], mask),
    "one column": lambda ids, mask: (ids, mask[:, 3:4] * 0 + 1),
    "one row": lambda ids, mask: (ids, mask[:1]),
    "ids of one column": lambda ids, mask: (ids[:, :1], mask),
    "ids of one row": lambda ids, mask: (ids[:1], mask),
    "transposed": lambda ids, mask: (ids, mask.T),
}


@pytest.mark.parametrize("mask", [FILLED, added("minus_1e4")], ids=["filled", "added"])
def test_a_bad_mask_gives_the_same_answer_or_an_error_that_names_it(mask):
    model = encoder(mask=mask, **MEAN)
    reference, errors = session(model), 0
    for candidate in sessions(fuse(model, unpad=True).model):
        for spoil in BAD.values():
            given = dict(zip(("ids", "mask"), map(np.ascontiguousarray, spoil(*feeds(3, 9).values())), strict=True))
            try:
                (actual,) = candidate.run(None, given)
            except Exception as error:
                assert "mask" in str(error)
                errors += 1
            else:
                np.testing.assert_allclose(actual, reference.run(None, given)[0], atol=1e-4)
    assert errors >= 3 * 7
