"""Deformable attention that is one node already: a vendor's, or ours as an export writes it."""

import numpy as np
import onnx
import pytest

import ortops
from tests.files.models import assert_close, count, parse, run

SHAPES, STARTS = np.array([[3, 5], [2, 2]]), np.array([0, 15])
PLUGIN = "MultiscaleDeformableAttnPlugin_TRT"
VENDORS = ["npu.MultiScaleDeformableAttn", "mmdeploy.MMCVMultiScaleDeformableAttention", PLUGIN, f"nvidia.{PLUGIN}"]


def by_the_formula(value, locations, weights, shapes=SHAPES, starts=STARTS):
    output = np.zeros((*weights.shape[:3], value.shape[3]))
    for b, q, h, level, p in np.ndindex(weights.shape):
        (height, width), start = shapes[level], starts[level]
        x, y = locations[b, q, h, level, p] * (width, height) - 0.5
        for row, column in np.ndindex(height, width):
            share = max(0, 1 - abs(x - column)) * max(0, 1 - abs(y - row))
            output[b, q, h] += weights[b, q, h, level, p] * share * value[b, start + row * width + column, h]
    return output.astype(np.float32)


def arrays(**shapes):
    random = np.random.default_rng(0)
    return {name: random.uniform(-0.2, 1.2, shape).astype(np.float32) for name, shape in shapes.items()}


def vendor_model(vendor, sizes, level_type, opset=13):
    domain = vendor.rpartition(".")[0]
    return parse(
        f"""g (float[b, k, h, c] value, {level_type}[l, 2] shapes, {level_type}[l] starts,
               float[b, q, h, {sizes}, 2] locations, float[b, q, h, {sizes}] weights)
            => (float[{"b, q, h, c" if PLUGIN in vendor else "b, q, w"}] y) {{
            sampled = {vendor}<im2col_step = 64>(value, shapes, starts, locations, weights)
            y = Neg(sampled)
        }}""",
        opset,
        f', "{domain}": 1' if domain else "",
    )


@pytest.mark.parametrize(("sizes", "level_type"), [("2, 3", "int64"), ("l, p", "int32")])
@pytest.mark.parametrize("vendor", VENDORS)
def test_vendor_nodes_come_to_run_on_the_cpu(vendor, sizes, level_type):
    model = vendor_model(vendor, sizes, level_type)
    model.graph.value_info.append(onnx.helper.make_value_info("sampled", model.graph.input[0].type))  # as Ascend does
    fused, report = ortops.fuse(model)
    assert report.counts == {"DeformableAttention": 1}
    assert {opset.domain for opset in fused.opset_import} == {"", "ortops"}
    onnx.checker.check_model(fused, full_check=True)
    assert ortops.fuse(fused)[0] == fused
    feeds = arrays(value=(2, 19, 2, 4), locations=(2, 3, 2, 2, 3, 2), weights=(2, 3, 2, 2, 3))
    expected = -by_the_formula(**feeds).reshape((2, 3, 2, 4) if PLUGIN in vendor else (2, 3, 8))
    feeds |= {"shapes": SHAPES.astype(level_type), "starts": STARTS.astype(level_type)}
    assert_close(run(fused, feeds, ortops.InferenceSession), [expected])
    assert_close(run(ortops.lower(fused), feeds), [expected])


def test_a_plugin_with_other_inputs_is_left_alone():
    model = vendor_model(PLUGIN, "2, 3", "int64")
    model.graph.node[0].input[2] = "weights"
    fused, report = ortops.fuse(model)
    assert count(fused, PLUGIN) == 1
    assert "its inputs are not" in report.near_misses[0].reason


def exported(locations, more="", outputs=""):
    return parse(
        f"""g (float[b, 19, 2, 4] value, float[b, q, 2, 2, 3, 2] offsets, float[b, q, 1, 2, 1, 2] centres,
               float[b, q, 2, 6] logits) => (float[b, q, 8] y{outputs})
        <int64[5] flat = {{0, 0, 0, 6, 2}}, float one = {{1}}, float zero = {{0}}, float[2] sizes = {{5, 3}}> {{
            {locations}
            locations = Reshape(placed, flat)
            weights = Softmax(logits)
            y = ortops.DeformableAttention<revision = 1, discrete = 0, softmax_weights = 0>(
                value, shapes, starts, levels, locations, weights, one, zero)
            {more}
        }}""",
        domains=', "ortops": 1',
        shapes=SHAPES,
        starts=STARTS,
        levels=np.repeat([0, 1], 3),
    )


@pytest.mark.parametrize(
    ("locations", "absorbed"),
    [
        ("a = Div(offsets, sizes)  placed = Add(centres, a)", ("softmax", "offsets")),
        ("a = Add(offsets, centres)  placed = Div(a, sizes)", ("softmax", "offsets")),
        ("a = Mul(centres, offsets)  b = Sub(a, centres)  placed = Add(one, b)", ("softmax", "offsets")),
        ("placed = Sub(centres, offsets)", ("softmax",)),
        ("placed = Div(centres, offsets)", ("softmax",)),
        ("placed = Mul(offsets, offsets)", ("softmax",)),
    ],
)
def test_an_exported_node_takes_in_the_arithmetic_before_it(locations, absorbed):
    model = exported(locations)
    fused, report = ortops.fuse(model)
    assert [item.absorbed for item in report.fused] == [absorbed]
    assert not ortops.fuse(fused)[1].fused
    feeds = arrays(value=(2, 19, 2, 4), offsets=(2, 3, 2, 2, 3, 2), centres=(2, 3, 1, 2, 1, 2), logits=(2, 3, 2, 6))
    assert_close(run(fused, feeds, ortops.InferenceSession), run(ortops.lower(model), feeds))


def test_a_node_that_shares_its_inputs_with_a_backward_pass_is_left_alone():
    backward = "dv = ortops.DeformableAttentionGrad<revision = 1>(y, value, shapes, starts, levels, locations, weights)"
    model = exported("placed = Add(offsets, centres)", backward, ", float[b, 19, 2, 4] dv")
    assert not ortops.fuse(model)[1].fused
