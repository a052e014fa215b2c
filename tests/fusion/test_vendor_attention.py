"""ONNX Runtime's own attention nodes become ours, with the answers of their kernels."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.fusion.graphs import (
    PRODUCT,
    SIZES,
    WEIGHTED,
    assert_same_results,
    feeds_for,
    fires,
    fuse,
    graph,
    is_left_alone,
)
from tests.fusion.vendor_graphs import LENGTHS, RAW, TOKENS, levels, vendor_graph, vendor_operators

# Sums near 1e4 round in steps of 1e-3, which shows in a fully hidden row.
NEAR_1E4 = 3e-3
PADDED = f"{TOKENS}, int64[B,S] real"
CROSS = "float[B,S,32] q, float[B,T,32] k, float[B,T,12] v"
PROJECTION = {"w": (32, 96), "b": (96,)}


@pytest.mark.parametrize("causal", ["", ", unidirectional=1"])
@pytest.mark.parametrize("level", ["", ", mask_filter_value=LOWEST", ", mask_filter_value=-2.0"])
@pytest.mark.parametrize("mask", [RAW, LENGTHS], ids=["raw", "lengths"])
def test_padding_and_the_future(mask, level, causal):
    model = vendor_graph(f"{mask} y = ms.Attention<num_heads=2{level}{causal}>(x, w, b, mask)", PADDED, **PROJECTION)
    result = fires(model, tolerance=1e-5 if level else NEAR_1E4)
    assert ("causal" in result.absorbed) == bool(causal)
    assert not result.absorbed & {"dense mask", "dense bias"}
    assert "com.microsoft" not in {opset.domain for opset in result.model.opset_import}


@pytest.mark.parametrize("numbers", [[5, 2], [5, 4, 1, 3], [3, 9, 0, 3, 12, 0, 3, 12], [0, 1]])
def test_a_vector_of_ends_and_perhaps_starts(numbers):
    body = "y = ms.Attention<num_heads=2, mask_filter_value=LOWEST>(x, w, b, mask)"
    model = vendor_graph(body, f"{TOKENS}, int32[N] mask", **PROJECTION)
    feeds = feeds_for(model, {"B": 2, "S": 6, "N": 1}) | {"mask": np.array(numbers, np.int32)}
    assert_same_results(model, fuse(model).model, [feeds])


@pytest.mark.parametrize("mask", ["int32[B,S,S]", "int32[B,1]"])
def test_other_masks(mask):
    body = "y = ms.Attention<num_heads=2, mask_filter_value=LOWEST, unidirectional=1>(x, w, b, mask)"
    fires(vendor_graph(body, f"{TOKENS}, {mask} mask", **PROJECTION))


@pytest.mark.parametrize("shape", ["B,2,S,S", "1,2,S,S", "B,1,S,S"])
@pytest.mark.parametrize("causal", [0, 1])
def test_a_bias_that_hides_whole_rows(shape, causal):
    body = f"y = ms.Attention<num_heads=2, unidirectional={causal}>(x, w, b, , , bias)"
    model = vendor_graph(body, f"{TOKENS}, float[{shape}] bias", **PROJECTION)
    feeds = feeds_for(model, SIZES[0])
    feeds["bias"][..., :2] = np.finfo(np.float32).min
    assert_same_results(model, fires(model).model, [feeds])


def test_narrower_values_and_a_scale():
    body = "y = ms.Attention<num_heads=4, scale=0.7, qkv_hidden_sizes=[32, 32, 12]>(x, w, b)"
    result = fires(vendor_graph(body, w=(32, 76), b=(76,)))
    # As initializers, so that the result can still be quantized.
    weights = {tensor.name: list(tensor.dims) for tensor in result.model.graph.initializer}
    products = [node for node in result.model.graph.node if node.op_type == "MatMul"]
    assert [weights[node.input[1]] for node in products] == [[32, 32], [32, 32], [32, 12]]
    assert "w" not in weights


def test_a_weight_that_is_an_input():
    fires(vendor_graph("y = ms.Attention<num_heads=2, scale=0.01>(x, w, b)", f"{TOKENS}, float[32,96] w", b=(96,)))


def test_layers_go_on_sharing_a_weight():
    model = vendor_graph("h = ms.Attention<num_heads=2>(x, w, b) y = ms.Attention<num_heads=2>(h, w, b)", **PROJECTION)
    assert sum(len(tensor.dims) == 2 for tensor in fires(model, count=2).model.graph.initializer) == 3


@pytest.mark.parametrize(("dtype", "columns"), [(np.int8, ()), (np.uint8, ()), (np.int8, (96,))])
def test_quantized_projections_stay_quantized(dtype, columns):
    body = f"""{RAW} xq, xs, xz = DynamicQuantizeLinear(x)
        y = ms.QAttention<num_heads=2, mask_filter_value=LOWEST>(xq, w, b, xs, ws, mask, xz, wz)"""
    scales = np.random.default_rng(0).uniform(1e-3, 4e-3, columns).astype(np.float32)
    weights = {"w": levels(32, 96, dtype=dtype), "ws": scales, "wz": levels(*columns, dtype=dtype)}
    assert fires(vendor_graph(body, PADDED, b=(96,), **weights)).operators.count("MatMulIntegerToFloat") == 3


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", [RAW, LENGTHS], ids=["raw", "lengths"])
def test_cross_attention(mask, causal):
    attributes = f"num_heads=2, unidirectional={causal}, mask_filter_value=LOWEST"
    body = f"{mask} y = ms.MultiHeadAttention<{attributes}>(q, k, v, b, mask)"
    fires(vendor_graph(body, f"{CROSS}, int64[B,T] real", b=(76,)))


def test_keys_with_split_heads_take_no_bias():
    inputs = "float[B,S,32] q, float[B,2,T,16] k, float[B,2,T,16] v"
    fires(vendor_graph("y = ms.MultiHeadAttention<num_heads=2>(q, k, v, b)", inputs, b=(96,)))


@pytest.mark.parametrize("keys", ["x", "m"])
def test_a_cache(keys):
    body = f"y, all_k, all_v = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, {keys}, {keys}, b, , , k, v)"
    inputs = f"{TOKENS}, float[B,3,32] m, float[B,2,T,16] k, float[B,2,T,16] v"
    outputs = "float[?,?,?] y, float[?,?,?,?] all_k, float[?,?,?,?] all_v"
    assert ("causal" in fires(vendor_graph(body, inputs, outputs, b=(96,))).absorbed) == (keys == "x")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = ms.Attention<num_heads=2, do_rotary=1>(x, w, b)", "does not model the attribute do_rotary"),
        ("y = ms.Attention<num_heads=2, later=0>(x, w, b)", "does not model the attribute later"),
        ("y = ms.Attention<num_heads=5>(x, w, b)", "not a multiple of its num_heads"),
        ("y = ms.Attention<num_heads=2, qkv_hidden_sizes=[2, 2, 2]>(x, w, b)", "does not part into"),
        ("y, present = ms.Attention<num_heads=2>(x, w, b, , x)", "keys and values in one tensor"),
        ("y = ms.MultiHeadAttention<num_heads=2, later=0>(x, x, x)", "does not model the attribute later"),
        ("y = ms.MultiHeadAttention<num_heads=2>(x)", "packed into one input"),
        ("y = ms.MultiHeadAttention<num_heads=2>(x, x, x, , , , x, x)", "only a part of a cache"),
        ("y = ms.MultiHeadAttention<num_heads=2>(x, x, x, , , , , , i1)", "does not model input 8"),
        ("o, , , y = ms.MultiHeadAttention<num_heads=2>(x, x, x)", "does not model output 3"),
        ("y = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1>(x)", "extend a shared cache in place"),
        ("y = ms.LongformerAttention(x)", "com.microsoft::LongformerAttention, which ortops does not model"),
    ],
)
def test_a_node_that_stays_has_its_reason(body, reason):
    (given,) = is_left_alone(vendor_graph(body, **PROJECTION))
    assert reason in given


def test_a_file_that_a_session_has_optimised(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(graph(f"{PRODUCT} masked = Mul(s, half) {WEIGHTED}").SerializeToString(), options)
    saved = onnx.load(tmp_path / "saved.onnx")
    assert vendor_operators(saved) == ["FusedMatMul"]
    assert not vendor_operators(fires(saved).model)
