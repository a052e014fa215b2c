import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortops
from ortops._operators import SIGNATURES
from ortops._operators.bodies import attach_bodies
from ortops._operators.builder import Builder
from tests.files.models import assert_close, contents, count, encoder, parse, run, save, tokens

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def one_node(operator, feeds, constants=None, **attributes):
    """A model of one node of ours, with no types beyond those of its inputs and outputs."""
    g = Builder(18)
    inputs = {name: ir.val(name, ir.tensor(array).dtype, array.shape) for name, array in feeds.items()}
    fixed = {name: g.constant(np.asarray(array)) for name, array in (constants or {}).items()}
    outputs = SIGNATURES[operator].emit(g, inputs | fixed, **attributes)
    g.nodes[-1].name = "the_node"
    for index, output in enumerate(outputs):
        output.name, output.dtype = f"y{index}", next(iter(inputs.values())).dtype
    graph = ir.Graph(inputs.values(), outputs, nodes=g.nodes, opset_imports={"": 18, "ortops": 1}, name="g")
    model = ir.Model(graph, ir_version=10)
    attach_bodies(model)
    return ir.to_proto(model)


def assert_lowers(model, feeds, capfd, share=1e-5):
    before = model.SerializeToString()
    lowered = ortops.lower(model)
    assert model.SerializeToString() == before
    assert b"ortops" not in lowered.SerializeToString()
    onnx.shape_inference.infer_shapes(lowered, check_type=True, strict_mode=True)
    expected = run(model, feeds, ortops.InferenceSession)
    capfd.readouterr()
    assert_close(run(lowered, feeds), expected, share)
    assert capfd.readouterr().err == "", "ONNX Runtime warned"
    return lowered


QKV = {"query": normal(2, 4, 5, 8), "key": normal(2, 2, 7, 8), "value": normal(2, 2, 7, 6)}
LEVELS = {"spatial_shapes": np.array([[3, 4], [2, 2]]), "level_start_index": np.array([0, 12])}
LEVELS["level_of_point"] = np.array([0, 1, 1])
SAMPLING = {"value": normal(2, 16, 2, 4), "sampling_locations": 0.5 + normal(2, 5, 2, 3, 2) / 2}
SAMPLING["attention_weights"] = normal(2, 5, 2, 3)
AROUND = {"location_scale": normal(3, 2), "location_origin": normal(2, 5, 1, 1, 2) / 4}
CASES = {
    "attention": ("Attention", QKV, {}, {}),
    "cached window": ("Attention", QKV, {}, {"causal": 1, "bottom_right": 1, "window_left": 2}),
    "mask and bias": ("Attention", {**QKV, "mask": normal(2, 1, 5, 7) > 1, "bias": normal(4, 5, 7)}, {}, {}),
    "sinks": ("Attention", {**QKV, "sinks": normal(4), "alibi_slopes": normal(4)}, {}, {"softcap": 3.0}),
    "fixed levels": ("DeformableAttention", SAMPLING, LEVELS, {}),
    "open levels": ("DeformableAttention", SAMPLING | LEVELS, {}, {}),
    "discrete": ("DeformableAttention", SAMPLING, LEVELS, {"discrete": 1}),
    "offsets": ("DeformableAttention", SAMPLING | AROUND, LEVELS, {"softmax_weights": 1}),
    "softmax": ("SoftmaxDropout", {"scores": normal(3, 9), "mask": normal(9) > 0}, {}, {"scale": 0.5}),
    "given mask": ("Dropout", {"input": normal(3, 5), "mask": np.uint8([173, 54])}, {}, {"use_mask": 1}),
    "kl": ("KLDiv", {"input": normal(3, 5), "target": np.abs(normal(3, 5))}, {}, {}),
    "distillation": ("KLDivLogits", {"student": normal(3, 5), "teacher": normal(3, 5)}, {}, {"temperature": 2.0}),
}


@pytest.mark.parametrize(("dtype", "share"), [(np.float32, 1e-5), (np.float16, 2e-3)])
@pytest.mark.parametrize("case", CASES)
def test_each_operator_lowers_to_what_its_kernel_computes(case, dtype, share, capfd):
    operator, feeds, constants, attributes = CASES[case]
    feeds = {name: array.astype(dtype) if array.dtype == np.float32 else array for name, array in feeds.items()}
    lowered = assert_lowers(one_node(operator, feeds, constants, **attributes), feeds, capfd, share)
    assert count(lowered, "If") == 0
    assert count(lowered, "GridSample") == (2 if case in ("fixed levels", "offsets") else 0)


def test_lowering_undoes_fusing(capfd):
    lowered = assert_lowers(ortops.fuse(encoder())[0], tokens(), capfd)
    onnx.checker.check_model(lowered, full_check=True)
    assert (lowered.graph.input, lowered.graph.output) == (encoder().graph.input, encoder().graph.output)
    assert_close(run(lowered, tokens((3, 11))), run(encoder(), tokens((3, 11))))


def test_nodes_in_branches_and_functions_are_lowered(capfd):
    model = parse(
        """g (float[3, 5] x, float[3, 5] t, bool c) => (float y) {
            y = If(c) <then_branch = a () => (float r) { r = local.loss<heat = 3.0>(x, t) },
                       else_branch = b () => (float r) {
                           r = ortops.KLDivLogits<revision = 1, temperature = 0.5, reduction = 2>(t, x)
                       }>
        }
        <domain: "local", opset_import: ["": 18, "ortops": 1]> loss <heat> (x, t) => (y) {
            y = ortops.KLDivLogits<revision = 1, temperature: float = @heat, reduction = 3>(x, t)
        }""",
        domains=', "local": 1, "ortops": 1',
    )
    for condition in (True, False):
        assert_lowers(model, {"x": normal(3, 5), "t": normal(3, 5), "c": np.array(condition)}, capfd)


@pytest.mark.parametrize(
    ("operator", "feeds", "attributes", "reason"),
    [
        ("Attention", QKV, {"dropout_p": 0.1}, "dropout"),
        ("Dropout", {"input": normal(3)}, {}, "dropout"),
        ("KLDivGrad", {name: normal(3) for name in ("grad", "input", "target")}, {}, "backward"),
    ],
)
def test_what_needs_the_library_is_refused_by_name(tmp_path, operator, feeds, attributes, reason):
    path = save(one_node(operator, feeds, **attributes), tmp_path / "m.onnx")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{operator} node 'the_node'.*{reason}"):
        ortops.lower(path, path)
    assert contents(tmp_path) == before


def test_a_node_from_a_newer_release_is_refused():
    model = one_node("Attention", QKV)
    next(attribute for attribute in model.graph.node[-1].attribute if attribute.name == "revision").i = 99
    with pytest.raises(ValueError, match="upgrade"):
        ortops.lower(model)


def test_a_malformed_node_of_ours_is_named():
    model = one_node("Attention", QKV)
    model.graph.node[-1].input[1] = ""
    with pytest.raises(ValueError, match="node 'the_node'"):
        ortops.lower(model)
