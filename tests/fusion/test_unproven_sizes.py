"""Sizes that only a name, or habit, makes equal: a run gives the original's answer, or an error with the cause."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ortops
from tests.files.test_conversions import dynamic, float16, preprocessed
from tests.fusion.graphs import (
    POSITIONS,
    PRODUCT,
    WEIGHTED,
    assert_close,
    assert_same_results,
    feeds_for,
    fuse,
    graph,
    session,
)

HIDE = f"{PRODUCT} masked = Where(shown, s, lowest) {WEIGHTED}"
LONGER_MASK = "check: a causal or window mask must be as long as its queries and its keys"


def with_one_name(model):
    """The model with all its open axes called the same."""
    model = onnx.load_from_string(model.SerializeToString())
    for axis in (axis for value in model.graph.input for axis in value.type.tensor_type.shape.dim):
        if axis.dim_param:
            axis.dim_param = "n"
    return model


def keeps_the_answer(model, *sizes, operator="Attention"):
    """Without the library only true names are run: ONNX Runtime sizes the buffers of its own nodes by them."""
    result, all_feeds = fuse(with_one_name(model)), [feeds_for(model, each) for each in sizes]
    assert result.report.counts == {operator: 1}, str(result.report)
    original, fused = session(model), session(result.model, ortops.InferenceSession)
    for feeds in all_feeds:
        assert_close(fused.run(None, feeds)[0], original.run(None, feeds)[0], 1e-5)
    assert_same_results(model, fuse(model).model, all_feeds)
    return result


def is_refused(model, fused, sizes, cause):
    """The original runs at these sizes. The fused model does not: with the library, without it, or lowered."""
    feeds = feeds_for(model, sizes)
    session(model).run(None, feeds)
    for candidate in (session(fused, ortops.InferenceSession), session(fused), session(ortops.lower(fused))):
        with pytest.raises(Exception, match=cause):
            candidate.run(None, feeds)


def decoder(shown):
    """Queries count on from the cache, and keys are counted along the mask, as `transformers` 4.46 does."""
    body = f"""
        k = Concat<axis=2>(past, q) v = Neg(k)
        past_shape = Shape(past) cached = Gather(past_shape, i2) k_shape = Shape(k) keys = Gather(k_shape, i2)
        real_shape = Shape(real) length = Gather(real_shape, i1)
        rows = Range(cached, keys, i1) i = Unsqueeze(rows, v1) j = Range(i0, length, i1) {shown} {HIDE}
    """
    return graph(body, "float[B,2,S,8] q, float[B,2,P,8] past, int64[B,T] real")


CAUSAL = "shown = LessOrEqual(j, i)"
WINDOW = "d = Sub(i, j) near = Less(d, i3) before = GreaterOrEqual(d, i0) shown = And(near, before)"
PADDED = "r = Unsqueeze(real, v12) flags = Cast<to=9>(r) before = LessOrEqual(j, i) shown = And(flags, before)"


@pytest.mark.parametrize(("shown", "feature"), [(CAUSAL, "causal"), (WINDOW, "window"), (PADDED, "padding")])
def test_a_cache_and_a_longer_mask_under_one_name(shown, feature):
    lengths = [(3, 4), (1, 6), (5, 0), (1, 0)]
    result = keeps_the_answer(decoder(shown), *({"B": 4, "S": s, "P": p, "T": s + p} for s, p in lengths))
    assert feature in result.absorbed


@pytest.mark.parametrize("shown", [CAUSAL, WINDOW])
def test_a_mask_that_is_broadcast_over_the_keys_is_refused(shown):
    model = decoder(shown)
    is_refused(model, fuse(model).model, {"B": 2, "S": 3, "P": 4, "T": 1}, f"{LONGER_MASK}.*axis 1 of real")


def optimised(source, target, _):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    ortops.InferenceSession(source, options)


def fused_again(source, target, _):
    ortops.fuse(ortops.lower(source), target, unpad=True, precision="int8")


@pytest.mark.parametrize("convert", [dynamic, preprocessed, float16, optimised, fused_again])
def test_a_check_outlives_a_conversion(convert, tmp_path):
    model, path = decoder(CAUSAL), tmp_path / "converted.onnx"
    ortops.fuse(model, tmp_path / "fused.onnx")
    convert(tmp_path / "fused.onnx", path, None)
    run = session(onnx.load(path), ortops.InferenceSession).run
    run(None, feeds_for(model, {"B": 2, "S": 3, "P": 4, "T": 7}))
    with pytest.raises(Exception, match=LONGER_MASK):
        run(None, feeds_for(model, {"B": 2, "S": 3, "P": 4, "T": 1}))


def test_a_check_does_not_run_in_a_branch_that_is_not_taken():
    inner = onnx.printer.to_text(decoder(CAUSAL).graph).partition("{\n")[2].rpartition("}")[0]
    body = f"""
        out = If(taken) <then_branch = a () => (float[?,?,?,?] y) {{ {inner} }},
                         else_branch = b () => (float[?,?,?,?] z) {{ z = Neg(q) }}>
    """
    inputs = "float[B,2,S,8] q, float[B,2,P,8] past, int64[B,T] real, bool taken"
    model = graph(body, inputs, "float[?,?,?,?] out")
    result, feeds = fuse(model), feeds_for(model, {"B": 2, "S": 3, "P": 4, "T": 1})
    assert "causal" in result.absorbed
    assert_same_results(model, result.model, [feeds | {"taken": np.array(False)}])
    for candidate in (result.model, ortops.lower(result.model)):
        with pytest.raises(Exception, match=LONGER_MASK):
            session(candidate, ortops.InferenceSession).run(None, feeds | {"taken": np.array(True)})


@pytest.mark.parametrize(
    ("shown", "is_bottom_right"),
    [
        ("shown = LessOrEqual(j, i)", False),
        ("more = Sub(keys, queries) at = Add(i, more) shown = LessOrEqual(j, at)", True),
        (
            """a = Unsqueeze(queries, v0) b = Unsqueeze(keys, v0) size = Concat<axis=0>(a, b) more = Sub(keys, queries)
            all = ConstantOfShape<value=bool[1] {1}>(size) shown = Trilu<upper=0>(all, more)""",
            True,
        ),
    ],
)
def test_queries_and_keys_under_one_name_keep_their_alignment(shown, is_bottom_right):
    sizes = [{"B": 2, "S": s, "T": t} for s, t in [(2, 5), (5, 2), (1, 4), (4, 1), (3, 3)]]
    result = keeps_the_answer(graph(f"{POSITIONS} {shown} {HIDE}"), *sizes)
    assert (result.attributes["causal"], result.attributes["bottom_right"]) == (1, is_bottom_right)


BATCHES = "float[A,2,S,8] q, float[B,2,T,8] k, float[B,2,T,8] v, float[C,1,1,T] bias"


@pytest.mark.parametrize("measured", ["s", "masked", "p", "y"])
def test_any_operand_may_have_the_whole_batch(measured):
    body = f"""{PRODUCT} masked = Add(s, bias) {WEIGHTED}
        batch = Shape<end=1>({measured}) shape = Concat<axis=0>(batch, rest) out = Reshape(y, shape)"""
    model = graph(body, BATCHES, "float[?,?] out", rest=[-1])
    batches = [(3, 3, 3), (1, 3, 3), (3, 1, 3), (1, 1, 3), (3, 1, 1), (1, 3, 1)]
    keeps_the_answer(model, *({"A": a, "B": b, "C": c, "S": 4, "T": 5} for a, b, c in batches))


def test_a_bias_may_have_a_larger_batch_than_the_scores_of_a_softmax():
    model = graph("z = Add(x, bias) y = Softmax<axis=-1>(z)", "float[A,2,S,40] x, float[B,1,T,40] bias")
    sizes = [{"A": 1, "B": 3, "S": 4, "T": 1}, {"A": 3, "B": 1, "S": 1, "T": 4}]
    keeps_the_answer(model, *sizes, operator="SoftmaxDropout")


@pytest.mark.parametrize(("start", "end"), [(1, 2**62), (0, -1), (-2, 2**62), (2, 4), (0, 1)])
@pytest.mark.parametrize("counted", ["past", "kept"])
def test_a_slice_of_a_cache_may_be_shorter_than_its_bounds(start, end, counted):
    body = f"""
        kept = Slice(past, start, end, v2) k = Concat<axis=2>(kept, q) v = Neg(k) {POSITIONS}
        shape = Shape({counted}) cached = Gather(shape, i2) at = Add(i, cached) shown = LessOrEqual(j, at) {HIDE}
    """
    model = graph(body, "float[B,2,S,8] q, float[B,2,P,8] past", start=[start], end=[end])
    keeps_the_answer(model, *({"B": 2, "S": 3, "P": cached} for cached in (0, 1, 3, 6)))
