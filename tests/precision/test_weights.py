"""Which weights are taken, in which precision, and what the file then holds."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import ortops
from ortops._cli import main
from tests.fusion.graphs import assert_close, feeds_for, fuse, session
from tests.precision.layers import (
    ROWS,
    SIZES,
    TOLERANCES,
    WIDTH,
    becomes,
    graph,
    in_float16,
    matrix,
    normal,
    run,
    stored_types,
    stored_weights,
)

IDS = "int64[B,S] ids"
TOKENS = [{"ids": np.arange(-40, 100).reshape(4, 35)}]
BLOCK = """
    n = LayerNormalization(x, gain, shift) p = MatMul(n, up) d = Div(p, root) e = Erf(d) f = Add(e, one)
    g = Mul(p, f) a = Mul(g, half) o = MatMul(a, down) z = Add(o, b) y = Add(z, x)
"""


@pytest.mark.parametrize("name", ["up", "down", "b", "gain", "shift", "root", "half"])
def test_what_the_caller_may_override_is_no_constant(name):
    model = graph(BLOCK, root=2**0.5)
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    feeds = feeds_for(model, SIZES[0])
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    changed = np.asarray(onnx.numpy_helper.to_array(tensor) * np.float32(-1.5))
    result = becomes(model, None, all_feeds=[feeds, {**feeds, name: changed}])
    assert result.report.fused
    assert ["override" in miss.reason for miss in result.report.near_misses] == [True] * (name in ("up", "down"))


def test_a_table_that_the_caller_may_override_stays():
    model = graph("y = Gather(table, ids)", f"{IDS}, float[100,{WIDTH}] table")
    result = becomes(model, ["Gather"], "int8", [{**TOKENS[0], "table": normal(100, WIDTH, seed=1)}], 1e-9)
    assert ["override" in miss.reason for miss in result.report.near_misses] == [True]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    "head",
    [
        "t = Transpose(table) y = MatMul(x, t)",
        "y = MatMul(x, copy)",
        "f = Flatten<axis=2>(x) g = Gemm<transB=1>(f, table) y = Unsqueeze(g, v0)",
        "t = Transpose(table) p = MatMul(x, t) y = Mul(p, half)",
    ],
)
def test_tied_weights_stay_one_tensor(head, precision):
    model = graph(f"e = Gather(table, ids) x = Mul(e, three) {head}", IDS, copy=normal(100, WIDTH).T)
    result = becomes(model, None, precision, TOKENS)
    assert result.report.counts == {"Embedding": 1, "Linear": 1}
    assert len([tensor for tensor in result.model.graph.initializer if len(tensor.dims) > 1]) == 1


def test_layers_that_share_a_weight_still_do():
    result = becomes(graph("p = MatMul(x, w) a = Softplus(p) q = MatMul(a, w) y = Mul(q, gain)"), None, "int8")
    assert (result.report.counts, stored_types(result.model)) == ({"Linear": 2}, ["INT8"])


def test_a_weight_that_something_else_reads_is_kept_for_it():
    model = graph("y = MatMul(x, w) z = Abs(w)", outputs="float[?,?,?] y, float[?,?] z")
    becomes(model, ["Linear", "Abs"], "int8")


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("keep_io_types", [False, True])
def test_float16_files(keep_io_types, precision):
    model = in_float16(graph(BLOCK, root=2**0.5), keep_io_types)
    operators = ["FeedForward"] if keep_io_types else ["Cast", "FeedForward", "Cast"]
    becomes(model, operators, precision, tolerance=max(TOLERANCES[precision], 2e-3))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_quantized_file_stays_in_8_bits(precision, per_channel, tmp_path):
    model = graph(f"x = Gather(table, ids) {BLOCK}", IDS, root=2**0.5)
    # Scaled per channel, 8-bit weights are large enough to saturate the reference's sums on a CPU without VNNI.
    quantize_dynamic(model, tmp_path / "model.onnx", per_channel=per_channel, reduce_range=per_channel)
    quantized = onnx.load(tmp_path / "model.onnx")
    result = becomes(quantized, ["Embedding", "FeedForward"], precision, TOKENS, TOLERANCES["int8"])
    assert stored_types(result.model) == ["INT8"] * 3
    assert any("quantized already" in note for note in result.report.notes) == (precision != "int8")


def with_entries(rows, value):
    weight = matrix(256, 64)
    weight[rows] *= value
    return weight


@pytest.mark.parametrize(
    ("weight", "stored", "reason"),
    [
        (matrix(256, 2), "FLOAT", "too small"),
        (matrix(4, 64), "FLOAT", "too small"),
        (with_entries(5, 1e4), "BFLOAT16", "int8 would lose"),
        (with_entries((5, 7), np.inf), "FLOAT", "infinity"),
    ],
)
def test_the_report_says_why_a_layer_stays_in_higher_precision(weight, stored, reason):
    model = graph("y = MatMul(x, odd)", f"float[B,S,{len(weight)}] x", odd=weight)
    model.graph.node[0].name = "odd one"
    result, feeds = fuse(model, precision="int8"), feeds_for(model, SIZES[0])
    (note,) = result.report.notes
    assert (stored_types(result.model), reason in note, "odd one" in note) == ([stored], True, True)
    (actual,), (expected,) = run(result.model, feeds), session(model).run(None, feeds)
    finite = np.isfinite(expected)
    assert np.array_equal(finite, np.isfinite(actual))
    assert_close(actual[finite], expected[finite], 1e-2 if stored == "BFLOAT16" else 1e-5)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (graph("y = MatMul(x, d)", f"double[S,{WIDTH}] x", "double[?,?] y", d=np.ones((WIDTH, 20))), "DOUBLE"),
        (graph("y = MatMul(x, d)", f"float[3,S,{WIDTH}] x", d=normal(3, WIDTH, 20)), "shape"),
        (graph("y = MatMul(w, x)", f"float[B,{WIDTH},S] x"), "left"),
    ],
)
def test_the_report_says_why_a_product_stays(model, reason):
    result = becomes(model, ["MatMul"], "int8", tolerance=1e-9)
    assert [reason in miss.reason for miss in result.report.near_misses] == [True]


@pytest.mark.parametrize("precision", TOLERANCES)
def test_columns_of_any_range_and_of_zeros(precision):
    ranges = np.logspace(-30, 30, 61, dtype=np.float32)
    weight = matrix(67, 61) * ranges
    weight[:, 9] = 0
    model = graph("y = MatMul(x, odd)", "float[B,S,67] x", odd=weight)
    feeds = feeds_for(model, SIZES[0])
    (actual,) = run(fuse(model, precision=precision).model, feeds)
    assert not actual[..., 9].any()
    assert_close(actual / ranges, session(model).run(None, feeds)[0] / ranges, TOLERANCES[precision])


def test_a_file_fused_earlier_gets_coarser_but_never_finer():
    model = graph(f"x = Gather(table, ids) {BLOCK}", IDS, root=2**0.5)
    direct = fuse(model, precision="int8").model
    stepwise = fuse(fuse(fuse(model).model, precision="float32").model, precision="int8").model
    assert [t.raw_data for t in stored_weights(stepwise)] == [t.raw_data for t in stored_weights(direct)]
    np.testing.assert_array_equal(run(stepwise, TOKENS[0]), run(direct, TOKENS[0]))
    again = fuse(direct, precision="float32")
    assert again.model == direct
    assert ["int8" in note for note in again.report.notes] == [True]


def test_tied_weights_stay_one_tensor_in_a_second_fusion():
    model = graph("x = Gather(table, ids) t = Transpose(table) y = MatMul(x, t)", IDS)
    assert stored_types(fuse(fuse(model, precision="bfloat16").model, precision="int8").model) == ["INT8"]


def test_layers_in_branches_and_functions():
    body = """
        z = local.Dense(x, w)
        y = If(flag)<then_branch = a () => (float[?,?,?] p) { p = MatMul(z, wq) },
                     else_branch = c () => (float[?,?,?] q) { r = MatMul(z, wk) q = Relu(r) }>
    """
    dense = '<domain: "local", opset_import: ["": 18]> Dense (i, m) => (o) { o = MatMul(i, m) }'
    model = graph(body, f"{ROWS}, bool flag", functions=dense)
    all_feeds = [{"x": normal(2, 3, WIDTH), "flag": np.array(flag)} for flag in (False, True)]
    assert becomes(model, ["Linear", "If"], "int8", all_feeds).report.counts == {"Linear": 3}


def test_a_weight_that_does_not_fit_its_input_is_left_to_the_engine():
    _, report = ortops.fuse(graph("y = MatMul(x, down)"), precision="int8")
    assert (report.fused, [f"{WIDTH} channels" in miss.reason for miss in report.near_misses]) == ((), [True])


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_weight_with_too_few_bytes_is_named_and_nothing_is_written(precision, tmp_path):
    model = graph("y = MatMul(x, up)")
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-4]
    with pytest.raises(ValueError, match="'up'"):
        ortops.fuse(model, tmp_path / "fused.onnx", precision=precision)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_stored_layout_is_the_documented_one(precision):
    weight = matrix(70, 20)
    model = fuse(graph("y = MatMul(x, odd)", "float[B,S,70] x", odd=weight), precision=precision).model
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    stored, scale = (tensors[name].astype(np.float64) for name in model.graph.node[0].input[1:3])
    assert stored.shape == {"float32": (2, 80, 16, 1), "bfloat16": (2, 48, 16, 2), "int8": (2, 32, 16, 4)}[precision]
    columns = stored.transpose(0, 2, 1, 3).reshape(32, -1)
    if precision == "int8":
        signs = [[(-1) ** ((i & i >> 3 & 7).bit_count() + (i & j).bit_count()) for j in range(64)] for i in range(64)]
        columns = (columns.reshape(-1, 64) @ np.transpose(signs) / 8).reshape(32, -1)
    assert_close(columns[:20, :70].T * scale, weight.astype(np.float64), TOLERANCES[precision] / 2)


def test_verify_finds_doubled_scales_that_the_noise_would_hide(tmp_path, capsys):
    body = "p = MatMul(x, w) q = MatMul(x, faint) y = Add(p, q)"
    original, fused = tmp_path / "model.onnx", tmp_path / "fused.onnx"
    faint = matrix(WIDTH, WIDTH, 1) / 1000
    onnx.save(graph(body, faint=faint), original)
    for changes, status in [({}, 0), ({"faint": 2 * faint}, 1), ({"w": 2 * matrix(WIDTH, WIDTH)}, 1)]:
        ortops.fuse(graph(body, **({"faint": faint} | changes)), fused, precision="int8")
        assert main(["verify", str(original), str(fused)]) == status
        assert ("other scales than A gives for q.int8" in capsys.readouterr().out) == ("faint" in changes)
    # Another export may have the same name for another layer.
    ortops.fuse(graph("q = MatMul(x, w) p = MatMul(x, faint) y = Add(p, q)", faint=faint), fused, precision="int8")
    assert main(["verify", str(original), str(fused)]) == 0


def write_deep_model(path, layers, side):
    """Each weight is written as it is made, so that the model may exceed the memory."""
    body = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(p{n})" for n in range(layers))
    model = graph(body, f"float[S,{side}] x0", f"float[S,{side}] x{layers}")
    weight = matrix(side, side)
    with path.with_name("weights").open("wb") as data:
        for layer in range(layers):
            tensor = model.graph.initializer.add(name=f"w{layer}", dims=weight.shape, data_type=1, data_location=1)
            for key, value in {"location": "weights", "offset": data.tell(), "length": weight.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            np.roll(weight, layer, 0).tofile(data)
    onnx.save(model, path)
    return weight


@pytest.mark.parametrize(
    ("layers", "side", "precision"),
    [*((16, 1024, p) for p in TOLERANCES), pytest.param(34, 4096, "int8", marks=pytest.mark.large)],
)
def test_weights_are_converted_as_they_stream(layers, side, precision, tmp_path):
    weight = write_deep_model(tmp_path / "model.onnx", layers, side)
    tracemalloc.start()
    try:
        ortops.fuse(tmp_path / "model.onnx", tmp_path / "fused.onnx", precision=precision)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * weight.nbytes
    share = {"float32": 1.01, "bfloat16": 0.51, "int8": 0.26}[precision]
    assert sum(path.stat().st_size for path in tmp_path.glob("fused*")) < share * layers * weight.nbytes
    x = expected = normal(2, side)
    for layer in range(layers):
        expected = np.tanh(np.roll(expected, -layer, 1) @ weight)
    (actual,) = ortops.InferenceSession(tmp_path / "fused.onnx").run(None, {"x0": x})
    assert_close(actual, expected, TOLERANCES[precision] * layers**0.5)
