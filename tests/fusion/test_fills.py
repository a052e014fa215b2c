"""A fill replaces a score, so what a hidden key holds must not reach the result, as it would through a sum."""

import numpy as np
import pytest

import ortops
from tests.fusion.graphs import POSITIONS, PRODUCT, QKV, SIZES, WEIGHTED, assert_close, feeds_for, fuse, graph, session

FILLS = ["minus_infinity", "lowest", "minus_1e9", "minus_1e4"]


def keeps_out(model, operator, name, where, poison, tolerance=1e-5):
    feeds = feeds_for(model, SIZES[0])
    feeds["keep"] = np.arange(feeds["keep"].size) < feeds["keep"].size - 1
    feeds[name][where] = poison
    (expected,) = session(model).run(None, feeds)
    assert np.isfinite(expected).all()
    result = fuse(model)
    assert result.report.counts == {operator: 1}, str(result.report)
    for candidate in (session(result.model, ortops.InferenceSession), session(result.model)):
        assert_close(candidate.run(None, feeds)[0], expected, tolerance)


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize(
    "steps",
    [
        "masked = Where(keep, s, {})",
        "a = Add(s, bias) masked = Where(keep, a, {})",
        "a = Where(keep, s, {}) masked = Add(a, bias)",
    ],
)
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_hidden_key_of_attention(fill, steps, poison):
    model = graph(f"{PRODUCT} {steps.format(fill)} {WEIGHTED}", f"{QKV}, float[B,2,S,T] bias, bool[T] keep")
    keeps_out(model, "Attention", "k", np.s_[..., -1, 0], poison)


@pytest.mark.parametrize(
    "steps",
    [
        "a = Where(keep, s, minus_infinity) b = Where(shown, zero, minus_1e4) masked = Add(a, b)",
        "a = Where(shown, s, minus_1e4) masked = Where(keep, a, minus_infinity)",
        "a = Where(keep, s, minus_infinity) masked = Where(shown, a, minus_1e4)",
    ],
)
@pytest.mark.parametrize("shown", ["Less(j, i)", "Greater(j, i)"])
def test_a_hidden_key_beside_a_finite_mask_that_hides_whole_rows(steps, shown):
    model = graph(f"{POSITIONS} shown = {shown} {PRODUCT} {steps} {WEIGHTED}", f"{QKV}, bool[T] keep")
    keeps_out(model, "Attention", "k", np.s_[..., -1, 0], np.nan, tolerance=1e-3)


@pytest.mark.parametrize("fill", FILLS[:2])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_hidden_score_of_a_softmax(fill, poison):
    model = graph(f"z = Where(keep, x, {fill}) y = Softmax<axis=-1>(z)", "float[B,2,S,40] x, bool[40] keep")
    keeps_out(model, "SoftmaxDropout", "x", np.s_[..., -1], poison)
