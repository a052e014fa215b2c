"""Deformable attention as the two PyTorch exporters write it."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import ortops
from tests.files.models import assert_close, count, parse, run
from tests.fusion.deformable_modules import Spelling, example, export

LEVELS = Spelling()
FLAT = Spelling(flat=True, points=(1, 3, 2))
DISCRETE = replace(FLAT, discrete=True)
EVERY_AXIS = ("batch", "queries", "height", "width")
OTHER_SIZES = {"batch": 3, "queries": 4, "height": 9, "width": 6}


def fuse_and_compare(model, feeds):
    """Fuse, and check all that must hold whatever was or was not fused."""
    feeds = {value.name: feeds[value.name] for value in model.graph.input}
    fused, report = ortops.fuse(model)
    onnx.checker.check_model(fused, full_check=True)
    assert ortops.fuse(fused)[0] == fused
    expected = run(model, feeds)
    assert_close(run(fused, feeds, ortops.InferenceSession), expected)
    assert_close(run(fused, feeds), expected)
    lowered = ortops.lower(fused)
    assert b"ortops" not in lowered.SerializeToString()
    assert_close(run(lowered, feeds), expected)
    return fused, report


def assert_all_is_absorbed(spelling, dynamo, dynamic=()):
    feeds = example(spelling, **{axis: OTHER_SIZES[axis] for axis in dynamic})
    fused, report = fuse_and_compare(export(spelling, dynamo, dynamic), feeds)
    has_offsets = not (spelling.discrete or spelling.constant_locations)
    assert [item.absorbed for item in report.fused] == [("softmax", "offsets") if has_offsets else ("softmax",)]
    assert not any(count(fused, op) for op in ("GridSample", "GatherND", "ReduceSum", "Softmax"))
    if not spelling.constant_locations:
        assert count(fused, "Transpose") == len(spelling.points), "only those that flatten the feature maps"


@pytest.mark.parametrize("dynamic", [(), EVERY_AXIS], ids=["static", "dynamic"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize("spelling", [LEVELS, FLAT, DISCRETE], ids=["levels", "flat", "discrete"])
def test_each_family_from_each_exporter(spelling, dynamo, dynamic):
    assert_all_is_absorbed(spelling, dynamo, dynamic[:2] if spelling.discrete else dynamic)


VARIANTS = {
    "one level": Spelling(points=(3,)),
    "one flat level": replace(FLAT, points=(3,)),
    "one point": Spelling(points=(1, 1)),
    "down to one pixel": Spelling(points=(2,) * 5),
    "discrete, down to one pixel": replace(DISCRETE, points=(2,) * 5),
    "slices": Spelling(split=False),
    "flat slices": replace(FLAT, split=False),
    "boxes": Spelling(boxes=True),
    "direct grid": Spelling(direct_grid=True),
    "constant locations": Spelling(constant_locations=True),
    "constant flat locations": replace(FLAT, constant_locations=True),
}


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.large)], ids=["script", "dynamo"])
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, dynamo):
    assert_all_is_absorbed(VARIANTS[name], dynamo)


def test_slices_of_a_size_that_changes():
    assert_all_is_absorbed(Spelling(split=False), False, EVERY_AXIS)


@pytest.mark.parametrize("opset", [16, 20])
def test_other_opsets(opset):
    fused, _ = fuse_and_compare(export(LEVELS, opset=opset), example(LEVELS))
    assert count(fused, "DeformableAttention") == 1


@pytest.mark.parametrize("dynamic", [(), EVERY_AXIS], ids=["static", "dynamic"])
@pytest.mark.parametrize("twist", ["value", "levels", "heads", "weights", "stack", "output"])
def test_an_unusual_layout_keeps_its_own_meaning(twist, dynamic):
    spelling = Spelling(twist=twist)
    feeds = example(spelling, **{axis: OTHER_SIZES[axis] for axis in dynamic})
    fused, _ = fuse_and_compare(export(spelling, dynamic=dynamic), feeds)
    assert (count(fused, "DeformableAttention"), count(fused, "GridSample")) == (1, 0)


def test_levels_that_are_summed_one_by_one():
    fused, _ = fuse_and_compare(export(replace(FLAT, accumulate=True)), example(FLAT))
    assert (count(fused, "DeformableAttention"), count(fused, "GridSample")) == (3, 0)


def test_layers_share_one_expansion_of_the_reference_points():
    fused, _ = fuse_and_compare(export(LEVELS, layers=3), example(LEVELS))
    assert count(fused, "DeformableAttention") == 3
    assert count(fused, "Expand") == 1


@pytest.mark.parametrize(
    ("spelling", "reason"),
    [
        (Spelling(sampling=(("align_corners", True),)), "align_corners"),
        (Spelling(sampling=(("padding_mode", "border"),)), "padding mode 'border'"),
        (Spelling(sampling=(("mode", "nearest"),)), "mode 'nearest'"),
        (Spelling(leak="samples"), "used elsewhere"),
        (replace(DISCRETE, twist="floor"), "location * size + 0.5"),
        (replace(DISCRETE, twist="clamp"), "clamped to the level"),
        (replace(DISCRETE, twist="rows"), "the image that they belong to"),
    ],
)
def test_near_misses_are_left_alone_with_their_reason(spelling, reason):
    model = export(spelling)
    fused, report = ortops.fuse(model)
    assert [node.op_type for node in fused.graph.node] == [node.op_type for node in model.graph.node]
    assert [reason in miss.reason for miss in report.near_misses if miss.operator == "DeformableAttention"] == [True]


def test_a_maximum_over_the_points_is_not_fused():
    assert not ortops.fuse(export(Spelling(twist="max")))[1].fused


@pytest.mark.parametrize(
    ("spelling", "absorbed"),
    [
        (Spelling(leak="weights"), ("offsets",)),
        (Spelling(softmax_axis=2), ("offsets",)),
        (Spelling(leak="locations"), ("softmax",)),
        (Spelling(leak="offsets"), ("softmax", "offsets")),
    ],
)
def test_arithmetic_stays_outside_when_it_must(spelling, absorbed):
    _, report = fuse_and_compare(export(spelling), example(spelling))
    assert [item.absorbed for item in report.fused] == [absorbed]


def test_points_far_outside_the_image():
    feeds = example(LEVELS)
    feeds["reference"] = (feeds["reference"] * 3 - 1).astype(np.float32)
    fuse_and_compare(export(LEVELS), feeds)


def core(weights="b, 1, q, 4", axis=3, element="float", in_branch=False):
    """The least that is deformable attention: no heads, levels or layout."""
    body = "samples = GridSample(image, grid)  terms = Mul(weights, samples)  r = ReduceSum<keepdims = 0>(terms, axes)"
    if in_branch:
        branch = f"() => (float[b, 4, q] r) {{ {body} }}"
        body = f"r2 = If(flag) <then_branch = a {branch}, else_branch = b {branch.replace('(terms,', '(samples,')}>"
    return parse(
        f"""g ({element}[b, 4, h, w] image, {element}[b, q, 4, 2] grid, {element}[{weights}] weights, bool flag)
            => ({element}[b, ?, ?] y) <int64[1] axes = {{{axis}}}>
            {{ {body}  y = Neg({"r2" if in_branch else "r"}) }}"""
    )


@pytest.mark.parametrize("in_branch", [False, True])
def test_the_bare_core_is_fused(in_branch):
    random = np.random.default_rng(0)
    shapes = {"image": (2, 4, 5, 3), "grid": (2, 6, 4, 2), "weights": (2, 1, 6, 4)}
    feeds = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    _, report = fuse_and_compare(core(in_branch=in_branch), {**feeds, "flag": np.array(True)})
    assert report.counts == {"DeformableAttention": 1}


@pytest.mark.parametrize(("samples", "weights"), [((1, 6), (2, 6)), ((2, 1), (1, 2)), ((2, 6), (2, 1))])
def test_a_broadcast_that_the_axis_names_deny_is_an_error(samples, weights):
    shapes = {"image": (samples[0], 4, 5, 3), "grid": (*samples, 4, 2), "weights": (weights[0], 1, weights[1], 4)}
    feeds = {name: np.ones(shape, np.float32) for name, shape in shapes.items()} | {"flag": np.array(True)}
    with pytest.raises(Exception, match="weights"):
        run(ortops.fuse(core())[0], feeds, ortops.InferenceSession)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"axis": 1}, "another axis"),
        ({"weights": "b, 4, q, 4"}, "from channel to channel"),
        ({"weights": "1, 1, q, 4"}, "one weight for each"),
        ({"weights": "b, 1, q, 1"}, "one weight for each"),
        ({"element": "double"}, "values are double"),
    ],
)
def test_other_weighted_sums_are_near_misses(change, reason):
    fused, report = ortops.fuse(core(**change))
    assert [node.op_type for node in fused.graph.node] == ["GridSample", "Mul", "ReduceSum", "Neg"]
    assert reason in report.near_misses[0].reason
