"""What reads padded positions keeps its answer: it needs nothing, gets the tokens it reads, or stops the packing."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.fusion.graphs import assert_same_results, fuse, session
from tests.unpadding.encoders import (
    FILLED,
    SIZES,
    WIDTH,
    added,
    encoder,
    feeds,
    layer,
    model_of,
    obstacles,
    rows_of_products,
    sessions,
    unpads,
)

POOLED = "float[?,?] y"
LONG = [feeds(4, 9), feeds(3, 5)]
KEPT = "kept = Cast<to=9>(weights)"
PENALTY = "off = Sub(one, weights) low = Mul(off, minus_1e9)"
CHANNELS_FIRST = "t = Transpose<perm=[0,2,1]>({})"


def test_products_run_on_the_real_tokens_only():
    result, given = unpads(encoder()), feeds(4, 9)
    assert rows_of_products(result.model, given) == [given["mask"].sum()] * 8
    assert not {"Shape", "Range"} & set(result.operators)
    assert "Unpadded 26 nodes by mask, from e to y." in str(result.report)
    assert "Padded positions of y are now zeros." in str(result.report)


def test_dynamic_quantization_sees_the_real_tokens_only(tmp_path):
    """So one sequence gives what the original gives with its padding cut off."""
    quantize_dynamic(encoder(mask=added("minus_1e4")), tmp_path / "model.onnx")
    model, given = onnx.load(tmp_path / "model.onnx"), feeds(1, 9)
    result, count = fuse(model, unpad=True), given["mask"].sum()
    assert "DynamicQuantizeLinear no longer sees the padding" in str(result.report)
    assert rows_of_products(result.model, given) == [count] * 8
    (expected,) = session(model).run(None, {name: array[:, :count] for name, array in given.items()})
    for candidate in sessions(result.model):
        np.testing.assert_allclose(candidate.run(None, given)[0][:, :count], expected, atol=1e-5)


@pytest.mark.parametrize(
    "head",
    [
        "z = Mul(h, weights) s = ReduceSum<keepdims=0>(z, v1) n = ReduceSum<keepdims=0>(weights, v1) y = Div(s, n)",
        "z = Mul(weights, h) s = ReduceSum(z, v1) y = Squeeze(s, v1)",
        "z = Mul(h, weights) t = Transpose<perm=[2,0,1]>(z) s = ReduceSum<keepdims=0>(t, v2) y = Transpose(s)",
        "n = ReduceSum(weights, v1) share = Div(weights, n) z = Mul(h, share) y = ReduceSum<keepdims=0>(z, v1)",
        "z = Mul(h, weights) y = ReduceMean<keepdims=0>(z, v1)",
        "w = Unsqueeze(real, v1) s = MatMul(w, h) y = Squeeze(s, v1)",
        'y = Einsum<equation="bsc,bs->bc">(h, real)',
        f"{KEPT} z = Where(kept, h, minus_1e9) y = ReduceMax<keepdims=0>(z, v1)",
        f"{KEPT} dropped = Not(kept) z = Where(dropped, minus_2, h) y = ReduceMax<keepdims=0>(z, v1)",
        f"{PENALTY} z = Add(h, low) y = ReduceMax<keepdims=0>(z, v1)",
        f"{PENALTY} a = MatMul(h, wq) z = Add(a, low) p = Softmax<axis=1>(z) w = Mul(p, h) "
        "y = ReduceSum<keepdims=0>(w, v1)",
        f"z = Mul(h, weights) {CHANNELS_FIRST.format('z')} c = Conv<pads=[1,1]>(t, kernel) "
        "y = ReduceMax<keepdims=0>(c, v2)",
    ],
)
def test_masked_pooling_needs_no_padded_token(head):
    result, given = unpads(encoder(head, outputs=POOLED)), feeds(4, 9)
    assert set(rows_of_products(result.model, given)) == {given["mask"].sum()}


ROWS = "count = Gather(ids_shape, i0) rows = Range(i0, count, i1)"
# Often a padded position.
PLACE = "place = ArgMin<axis=1, keepdims=0>(ids)"


@pytest.mark.parametrize(
    ("head", "count"),
    [
        ("y = Gather<axis=1>(h, i0)", 1),
        ("y = Gather<axis=1>(h, last)", 1),
        ("place = Sub(length, i1) y = Gather<axis=1>(h, place)", 1),
        ("y = Gather<axis=1>(h, i2)", 3),
        ("s = Slice(h, v0, v2, v1) y = ReduceSum<keepdims=0>(s, v1)", 2),
        ("s = Slice(h, back, end, v1) y = Squeeze(s, v1)", 1),
        ("a = Gather<axis=1>(h, i0) b = Gather<axis=1>(h, last) y = Sub(a, b)", 2),
        (f"{PLACE} at = Unsqueeze(place, v1) y = GatherND<batch_dims=1>(h, at)", 1),
        (
            f"{PLACE} {ROWS} r = Unsqueeze(rows, v1) c = Unsqueeze(place, v1) at = Concat<axis=1>(r, c) "
            "y = GatherND(h, at)",
            1,
        ),
        (f"{PLACE} {ROWS} r = Mul(rows, length) at = Add(r, place) all = Flatten<axis=2>(h) y = Gather(all, at)", 1),
        (
            f"{PLACE} c = Unsqueeze(place, v12) at = Expand(c, width) s = GatherElements<axis=1>(h, at) "
            "y = Squeeze(s, v1)",
            1,
        ),
    ],
)
@pytest.mark.parametrize("mask", [FILLED, added("minus_1e4")], ids=["filled", "added"])
def test_a_position_that_is_read_is_computed_even_if_padded(head, count, mask):
    """And in the last layer, the other tokens give only their keys and values."""
    result = unpads(encoder(head, mask, outputs=POOLED, width=[WIDTH]), LONG)
    assert sorted(rows_of_products(result.model, feeds(4, 9)))[:2] == [4 * count] * 2


def test_a_padded_first_token_is_zero_among_the_tokens_and_not_for_what_picks_it():
    head = (
        "y = Identity(h) first = Gather<axis=1>(y, i0) at = ArgMin<axis=1>(ids) picked = GatherND<batch_dims=1>(y, at)"
    )
    unpads(encoder(head, outputs="float[?,?,?] y, float[?,?] first, float[?,?] picked"))


WINDOW = "apart = Sub(row, column) far = Abs(apart) band = LessOrEqual(far, i1)"
CAUSAL = "band = LessOrEqual(column, row)"


@pytest.mark.parametrize(
    ("band", "place", "is_whole"), [(WINDOW, "i0", True), (CAUSAL, "i0", True), (CAUSAL, "last", False)]
)
@pytest.mark.parametrize(("is_added", "is_fused_earlier"), [(False, False), (False, True), (True, False)])
def test_a_query_that_sees_no_key_still_reads_all_values(band, place, is_whole, is_added, is_fused_earlier):
    mask = (f"{FILLED[0]} {band} both = And(shown, band)", "masked@ = Where(both, scores@, lowest)")
    if is_added:
        once = f"{added('minus_1e4')[0]} {band} outside = Where(band, zero, minus_1e4) both = Add(penalty, outside)"
        mask = (once, "masked@ = Add(scores@, both)")
    model = encoder(f"y = Gather<axis=1>(h, {place})", mask, outputs=POOLED)
    # Scores near -1e4 have steps of 1e-3.
    result = unpads(fuse(model).model if is_fused_earlier else model, tolerance=2e-3 if is_added else 2e-5)
    assert ("computed whole" in str(result.report)) == is_whole


@pytest.mark.parametrize(
    ("head", "blamed"),
    [
        ("y = ReduceMean<keepdims=0>(h, v1)", "y"),
        ("y = ReduceSum<keepdims=0>(h, v1)", "y"),
        ("y = ReduceMax<keepdims=0>(h, v1)", "y"),
        ("y = ReduceMean<keepdims=0>(h, v0)", "y"),
        ("off = Sub(one, weights) z = Mul(h, off) y = ReduceSum<keepdims=0>(z, v1)", "y"),
        ("soft = Add(weights, half) z = Mul(h, soft) y = ReduceSum<keepdims=0>(z, v1)", "y"),
        ("off = Sub(one, weights) low = Mul(off, minus_2) z = Add(h, low) y = ReduceMax<keepdims=0>(z, v1)", "y"),
        (f"{PENALTY} z = Add(h, low) y = ReduceMin<keepdims=0>(z, v1)", "y"),
        (f"{KEPT} z = Where(kept, zero, h) y = ReduceSum<keepdims=0>(z, v1)", "y"),
        (
            "other = Slice(weights, back, lowest_index, v1, back) z = Mul(h, other) y = ReduceSum<keepdims=0>(z, v1)",
            "y",
        ),
        (f"{CHANNELS_FIRST.format('h')} c = Conv<pads=[1,1]>(t, kernel) y = Gather<axis=2>(c, i0)", "c"),
        ("c = CumSum(h, i1) y = Gather<axis=1>(c, last)", "c"),
        ("c = Softmax<axis=1>(h) y = Gather<axis=1>(c, i0)", "c"),
        ("c = LayerNormalization<axis=1>(h, gain) y = Gather<axis=1>(c, i0)", "c"),
        ("c = Slice(h, v1, end, v1) y = ReduceSum<keepdims=0>(c, v1)", "c"),
        ("c = Concat<axis=1>(h, h) y = Gather<axis=1>(c, last)", "c"),
        (f"{CHANNELS_FIRST.format('h')} c = MatMul(t, h) y = Gather<axis=1>(c, i0)", "c"),
        ("s = ReduceSum<keepdims=0>(h, v2) at = ArgMax<axis=1>(s) y = GatherND<batch_dims=1>(h, at)", "at"),
        (
            "many = Greater(length, i0) y = If(many) <then_branch = a () => (float[?,?] r) "
            "{ r = ReduceMean<keepdims=0>(h, v1) }, else_branch = b () => (float[?,?] s) { s = Identity(real) }>",
            "y",
        ),
    ],
)
def test_what_reads_padded_positions_stops_it_and_is_named(head, blamed):
    model = encoder(head, outputs=POOLED, lowest_index=[-(2**62)])
    result = fuse(model, unpad=True)
    assert "Unpad" not in result.operators
    assert blamed in obstacles(result)
    assert "Nothing was unpadded." in result.report.notes
    assert_same_results(model, result.model, LONG)


CONVOLUTION = CHANNELS_FIRST + " c = Conv<pads=[1,1]>(t, kernel) {} = Transpose<perm=[0,2,1]>(c)"


@pytest.mark.parametrize(
    ("parts", "attentions", "blamed"),
    [
        ({"before": CONVOLUTION.format("e", "x")}, 2, ["c"]),
        ({"between": CONVOLUTION.format("l", "m")}, 1, ["c"]),
        ({"between": "mean = ReduceMean(l, v1) m = Sub(l, mean)"}, 1, ["mean"]),
        ({"between": "z = Mul(l, weights) " + CONVOLUTION.format("z", "m")}, 2, ["c"]),
        ({"between": "z = Mul(l, weights) total = ReduceSum(z, v1) m = Add(l, total)"}, 2, []),
        ({"between": "first = Slice(l, v0, v1, v1) m = Mul(l, first)"}, 2, []),
    ],
)
def test_the_rest_is_packed_around_a_node_that_mixes_tokens(parts, attentions, blamed):
    assert obstacles(unpads(encoder(**parts), attentions=attentions)) == blamed


def test_a_layer_without_the_mask_stops_it():
    body = f"{FILLED[0]} x = Gather(table, ids) {layer('a', 'x', 'l', FILLED[1])}"
    model = model_of(body + layer("b", "l", "y", "masked@ = Identity(scores@)"))
    result = fuse(model, unpad=True)
    assert "Unpad" not in result.operators
    assert len(obstacles(result)) == 1


def test_a_decoder_as_long_as_its_encoder_keeps_all_its_positions():
    body = f"{FILLED[0]} x = Gather(table, ids) {layer('a', 'x', 'l', FILLED[1])} d = Gather(table, target)"
    model = model_of(body + layer("b", "d", "y", FILLED[1], "l"), "int64[3,9] ids, int64[3,9] mask, int64[3,9] target")
    given = {**feeds(3, 9), "target": np.arange(27).reshape(3, 9)}
    assert_same_results(model, unpads(model, [given]).model, [given])


def test_each_tower_is_packed_by_its_own_mask():
    def tower(n):
        once = f"flag{n} = Cast<to=9>(mask{n}) shown{n} = Unsqueeze(flag{n}, v12) x{n} = Gather(table, ids{n})"
        return once + layer(n, f"x{n}", f"y{n}", f"masked@ = Where(shown{n}, scores@, lowest)")

    inputs = "int64[B,S] ids1, int64[B,S] mask1, int64[B,T] ids2, int64[B,T] mask2"
    given = {f"{name}{n}": array for n, length in ((1, 9), (2, 6)) for name, array in feeds(4, length).items()}
    result = unpads(model_of(tower(1) + tower(2), inputs, "float[?,?,?] y1, float[?,?,?] y2"), [given])
    assert set(rows_of_products(result.model, given)) == {given["mask1"].sum(), given["mask2"].sum()}


def test_an_output_that_only_restates_the_mask_is_kept():
    model = encoder("y = Identity(h) padded = Not(flag)", outputs="float[?,?,?] y, bool[?,?] padded")
    result = unpads(model)
    assert "Padded positions of y are now zeros." in result.report.notes


@pytest.mark.parametrize(
    "between",
    [
        "f = Reshape(l, flat) g = Gemm(f, wq, shift) s = Shape(l) m = Reshape(g, s)",
        "t = Transpose<perm=[1,0,2]>(l) f = Reshape(t, flat) g = Relu(f) s = Shape(t) r = Reshape(g, s) "
        "m = Transpose<perm=[1,0,2]>(r)",
        "t = Transpose<perm=[0,2,1]>(l) u = MatMul(wq, t) c = Conv(u, point) m = Transpose<perm=[0,2,1]>(c)",
        "a, b = Split<axis=-1, num_outputs=2>(l) n = Neg(b) m = Concat<axis=-1>(n, a)",
        "s = Shape(l) width = Slice(s, v2, v3) middle = Div(width, v2) a = Slice(l, v0, middle, v2) m = Tile(a, twice)",
        "r = ReduceL2(l, v2) s = Shape(l) wide = Expand(r, s) m = Div(l, wide)",
        "p = Gather(table, column) m = Add(l, p)",
        "seen = CumSum(mask, i1) p = Gather(table, seen) c = CastLike(p, l) m = Add(l, c)",
        "parts = SplitToSequence<axis=-1>(l, eight) a = SequenceAt(parts, i0) b = SequenceAt(parts, i1) "
        "m = Concat<axis=-1>(b, a)",
    ],
)
def test_tokenwise_operators_in_any_layout_are_packed(between):
    arrays = {"flat": [-1, WIDTH], "twice": [1, 1, 2], "eight": 8, "point": np.eye(WIDTH, dtype=np.float32)[..., None]}
    result = unpads(encoder(between=between, **arrays))
    assert result.operators.count("Repad") == 1
    assert not obstacles(result)


@pytest.mark.parametrize(("batch", "length"), [(1, "S"), ("B", 9), (1, 9), (4, 9), (WIDTH, WIDTH), (2, 2)])
@pytest.mark.parametrize(
    ("head", "outputs"),
    [
        ("y = Identity(h)", "float[?,?,?] y"),
        ("y = Gather<axis=1>(h, last)", POOLED),
        ("z = Mul(h, weights) y = ReduceSum<keepdims=0>(z, v1)", POOLED),
    ],
    ids=["tokens", "last", "sum"],
)
def test_static_shapes(batch, length, head, outputs):
    inputs = f"int64[{batch},{length}] ids, int64[{batch},{length}] mask"
    model = encoder(head, before="p = Gather(table, column) x = Add(e, p)", inputs=inputs, outputs=outputs)
    sizes = [n if isinstance(n, int) else free for n, free in zip((batch, length), SIZES[0], strict=True)]
    unpads(model, [feeds(*sizes)])
