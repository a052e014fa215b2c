"""Graphs that are valid but unlike any export, and the errors for those that are not valid."""

import numpy as np
import onnx
import pytest

import ortops
from tests.fusion.graphs import (
    POSITIONS,
    PRODUCT,
    QKV,
    SIZES,
    WEIGHTED,
    assert_same_results,
    feeds_for,
    fires,
    fuse,
    graph,
    is_left_alone,
)

PLAIN = f"{PRODUCT} masked = Identity(s) {WEIGHTED}"
SQUARE = "float[1,2,6,8] q, float[1,2,6,8] k, float[1,2,6,8] v"


@pytest.mark.parametrize(
    "other",
    [
        'a = Constant<value_strings=["1"]>() b = Cast<to=8>(v1) z = Equal(a, b)',
        'a = Constant<value=string[1] {"1"}>() b = Cast<to=8>(v1) z = Equal(a, b)',
        'a = Constant<value_string="é">() z = Equal(a, a)',
    ],
)
def test_text_is_not_taken_for_sizes(other):
    model = graph(f"{PLAIN} {other}", opset=20)
    assert ortops.fuse(model)[1].counts == {"Attention": 1}


def test_a_range_that_is_too_long_to_count():
    assert fuse(graph(f"{PLAIN} z = Range(low, high, i1)", low=-(2**63), high=2**63 - 1)).report.fused


@pytest.mark.parametrize("whole", [np.arange(12), np.arange(12) % 5], ids=["positions", "table"])
def test_a_mask_that_is_sliced_by_a_step_from_outside(whole):
    body = f"part = Slice(whole, v0, end, v0, step) bias = Cast<to=1>(part) {PRODUCT} masked = Add(s, bias) {WEIGHTED}"
    model = graph(body, f"{SQUARE}, int64[1] step", whole=whole, end=[12])
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("part", onnx.TensorProto.INT64, [6]))
    result = fuse(model)
    assert result.report.fused
    assert_same_results(model, result.model, [{**feeds_for(model, {}), "step": np.array([2])}])


def _doubled(name, operator, times=45):
    """`name`0 to `name`45, each of which uses the one before it twice."""
    return " ".join(f"{name}{n + 1} = {operator}({name}{n}, {name}{n})" for n in range(times))


@pytest.mark.parametrize(
    "body",
    [
        f"b0 = Mul(bias, tiny) {_doubled('b', 'Add')} masked = Add(s, b45) {WEIGHTED}",
        f"""{POSITIONS} n0 = Sub(keys, queries) {_doubled("n", "Mul")} at = Add(i, n45) shown = LessOrEqual(j, at)
            masked = Where(shown, s, lowest) {WEIGHTED}""",
        f"""a0 = Greater(bias, zero) b0 = Greater(bias, zero) {_doubled("a", "And")} {_doubled("b", "And")}
            m = Where(a45, s, lowest) p = Softmax<axis=-1>(m) kept = Where(b45, p, zero) y = MatMul(kept, v)""",
    ],
    ids=["sum", "size", "equal flags"],
)
def test_values_that_are_each_used_twice_take_no_exponential_time(body, deadline):
    deadline(10)
    model = graph(f"{PRODUCT} {body}", f"{QKV}, float[T] bias", tiny=np.float32(2**-45))
    fires(model, sizes=SIZES[2:3])


def _nested(kinds):
    """Each loop makes what it carries longer, so that no size in it is what it first seems."""
    inner = "{0} = Identity({1})"
    for n, kind in enumerate(kinds):
        within = f"x{n} = Concat<axis=0>(in{n}, x) {inner.format(f'out{n}', f'x{n}')}".replace("{", "{{").replace(
            "}", "}}"
        )
        if kind == "Loop":
            signature = f"(int64 turn{n}, bool on{n}, float[?] in{n}) => (bool more{n}, float[?] out{n})"
            inner = f"{{0}} = Loop(i1, , {{1}}) <body = b{n} {signature} {{{{ more{n} = Identity(on{n}) {within} }}}}>"
        else:
            inner = f"""{{0}} = If(taken) <
                then_branch = a{n} () => (float[?] out{n}) {{{{ in{n} = Identity({{1}}) {within} }}}},
                else_branch = b{n} () => (float[?] other{n}) {{{{ other{n} = Neg({{1}}) }}}}>"""
    return inner.format("z", "x")


@pytest.mark.parametrize("kinds", [["Loop"] * 24, ["Loop", "If"] * 12], ids=["loops", "loops and branches"])
def test_deep_nesting_takes_no_exponential_time(kinds, deadline):
    deadline(20)
    model = graph(f"{PLAIN} {_nested(kinds)}", f"{QKV}, float[1] x, bool taken", "float[?,?,?,?] y, float[?] z")
    assert ortops.fuse(model)[1].counts == {"Attention": 1}


@pytest.mark.parametrize("attribute", ["is_causal=2", "scale=nan"])
def test_attributes_that_runtimes_read_differently_are_a_near_miss(attribute):
    (reason,) = is_left_alone(graph(f"y = Attention<{attribute}>(q, k, v)", opset=23))
    assert attribute.partition("=")[0] in reason


def test_our_node_with_an_attribute_from_a_later_release_is_kept():
    model = ortops.fuse(graph(PLAIN))[0]
    model.graph.node[-1].attribute.append(onnx.helper.make_attribute("hint", 1))
    assert ortops.fuse(model)[0].graph == model.graph


@pytest.mark.parametrize("body", ["z = Concat(q, k)", "z = Cast(q)", "z = Mul(half)"])
def test_a_malformed_node_is_named(body):
    model = graph(f"{PLAIN} {body}")
    model.graph.node[-1].name = "mine\x1b"
    with pytest.raises(ValueError, match=r"^node 'mine\\x1b' "):
        ortops.fuse(model)
