"""Attention that is one node already: ONNX's, and ours as an exporter writes it."""

import numpy as np
import onnx_ir as ir
import pytest

from ortops._operators.attention import ATTENTION
from ortops._operators.bodies import attach_bodies
from ortops._operators.builder import Builder
from tests.fusion.graphs import (
    POSITIONS,
    QKV,
    SIZES,
    assert_same_results,
    feeds_for,
    fires,
    fuse,
    graph,
    is_left_alone,
)

GROUPED = "float[B,4,S,8] q, float[B,2,T,8] k, float[B,2,T,5] v"


@pytest.mark.parametrize("attributes", ["", "<is_causal=1>", "<scale=0.3, softcap=1.5>"])
@pytest.mark.parametrize("mask", ["", "bool[S,T]", "float[B,1,S,T]"])
def test_the_standard_node(attributes, mask):
    body = f"y = Attention{attributes}(q, k, v{', mask' * bool(mask)})"
    fires(graph(body, GROUPED + f", {mask} mask" * bool(mask), opset=23))


@pytest.mark.parametrize(("shape", "heads"), [("B,2,S,8", ""), ("B,S,16", ", q_num_heads=2, kv_num_heads=2")])
def test_a_cache_stays_an_output(shape, heads):
    inputs = f"float[{shape}] q, float[{shape}] v, float[B,2,T,8] old_k, float[B,2,T,8] old_v"
    outputs = f"float[{shape}] y, float[?,?,?,?] all_k, float[?,?,?,?] all_v"
    body = f"k = Relu(q) y, all_k, all_v = Attention<is_causal=1{heads}>(q, k, v, , old_k, old_v)"
    assert fires(graph(body, inputs, outputs, opset=23)).attributes["bottom_right"] == 1


def test_the_transpose_after_the_standard_node_goes():
    model = graph("o = Attention(q, k, v) y = Transpose<perm=[0,2,1,3]>(o)", GROUPED, opset=23)
    assert "Transpose" not in fires(model).operators


def test_used_scores_are_a_near_miss():
    model = graph("y, , , s = Attention(q, k, v)", QKV, "float[?,?,?,?] y, float[?,?,?,?] s", opset=23)
    assert is_left_alone(model) == ["its scores are also used elsewhere"]


@pytest.mark.parametrize("attributes", ["", "<is_causal=1>"])
@pytest.mark.parametrize("opset", [24, 25])
def test_each_sequence_has_its_own_length(opset, attributes):
    model = graph(f"y = Attention{attributes}(q, k, v, , , , n)", f"{QKV}, int64[B] n", opset=opset)
    result = fuse(model)
    assert result.report.counts == {"Attention": 1}
    assert_same_results(model, result.model, [feeds_for(model, SIZES[0]) | {"n": np.array([9, 6, 2, 0])}])


def _ours(**attributes):
    """Our node between head transposes, with repeated key heads and a dense mask."""
    body = f"""q = Transpose<perm=[0,2,1,3]>(x) u = Unsqueeze(m, v2) e = Expand(u, thrice) k = Reshape(e, heads)
        {POSITIONS} causal = LessOrEqual(j, i) real4 = Unsqueeze(real, v12) shown = And(causal, real4)
        o = Identity(q) y = Transpose<perm=[0,2,1,3]>(o)"""
    inputs = "float[B,S,6,8] x, float[B,2,T,8] m, bool[B,T] real"
    model = ir.from_proto(graph(body, inputs, thrice=[1, 1, 3, 1, 1], heads=[0, 6, -1, 8]))
    values, g = ir.convenience.create_value_mapping(model.graph), Builder(18)
    inputs = {"query": values["q"], "key": values["k"], "value": values["k"], "mask": values["shown"]}
    output, *statistics = ATTENTION.emit(g, inputs, **attributes)
    model.graph.insert_before(values["o"].producer(), g.nodes)
    values["o"].producer().replace_input_with(0, output)
    for value in statistics:
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([None] * 3)
        model.graph.outputs.append(value)
    attach_bodies(model)
    return ir.to_proto(model)


@pytest.mark.parametrize("attributes", [{}, {"window_left": 2}, {"default_scale": 0, "scale": 0.2, "softcap": 2.0}])
def test_our_node_takes_in_what_is_around_it(attributes):
    result = fires(_ours(**attributes))
    assert result.absorbed >= {"transposes", "repeated heads", "causal", "padding"}
    assert not {"Transpose", "Expand", "Range"} & set(result.operators)


def test_a_mask_that_is_aligned_otherwise_than_the_node_stays():
    assert "dense mask" in fires(_ours(causal=1, bottom_right=1)).absorbed


def test_used_statistics_are_kept():
    assert fires(_ours(wanted=0b111), sizes=SIZES[3:]).attributes["wanted"] == 0b111


def test_dropout_is_kept():
    result = fuse(_ours(dropout_p=0.25, offset=7))
    assert "causal" in result.absorbed
    assert (result.attributes["dropout_p"], result.attributes["offset"]) == (0.25, 7)
