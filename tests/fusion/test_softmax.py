"""A softmax that is not part of attention."""

import numpy as np
import pytest

import ortops
from tests.fusion.graphs import PRODUCT, QKV, SIZES, WEIGHTED, feeds_for, fires, fuse, graph, is_left_alone, session

INPUTS = "float[B,2,S,40] x, float[B,1,1,40] bias, bool[S,1] keep"
SOFTMAX = "y = Softmax<axis=-1>(z)"


@pytest.mark.parametrize(
    "before",
    [
        "z = Div(x, half)",
        "z = Add(bias, x)",
        "a = Mul(x, half) z = Add(a, bias)",
        "a = Mul(x, half) z = Where(keep, a, minus_infinity)",
        "z = Where(keep, lowest, x)",
    ],
)
def test_scale_and_mask_are_taken_in(before):
    assert fires(graph(f"{before} {SOFTMAX}", INPUTS), "SoftmaxDropout").node.input[0] == "x"


def test_attention_whose_probabilities_are_an_output():
    model = graph(f"{PRODUCT} masked = Mul(s, half) {WEIGHTED}", QKV, "float[?,?,?,?] y, float[?,?,?,?] p")
    assert [miss.operator for miss in fires(model, "SoftmaxDropout").report.near_misses] == ["Attention"]


def test_active_dropout():
    model = graph("p = Softmax<axis=-1>(x) y = Dropout(p, half, on)", INPUTS, on=True)
    feeds = feeds_for(model, SIZES[0])
    run = session(fuse(model).model, ortops.InferenceSession).run
    (first,), (second,) = run(None, feeds), run(None, feeds)
    probabilities = np.exp(feeds["x"]) / np.exp(feeds["x"]).sum(-1, keepdims=True)
    np.testing.assert_allclose(first[first != 0], 2 * probabilities[first != 0], rtol=1e-5)
    assert 0.4 < np.mean(first == 0) < 0.6
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("body", "inputs", "extra"),
    [
        ("y = Softmax<axis=-1>(x)", INPUTS, ""),
        ("z = Mul(x, half) y = Softmax<axis=1>(z)", INPUTS, ""),
        (f"z = Mul(x, half) {SOFTMAX}", INPUTS, ", float[?,?,?,?] z"),
        (f"z = Mul(x, half) {SOFTMAX}", INPUTS.replace("40", "16"), ""),
        (f"z = Where(keep, x, minus_2) {SOFTMAX}", INPUTS, ""),
        (f"a = Where(keep, lowest, x) b = Mul(a, half) z = Where(keep, lowest, b) {SOFTMAX}", INPUTS, ""),
        (f"a = Add(x, bias) z = Where(keep, a, lowest) {SOFTMAX}", INPUTS, ""),
        (f"a = MatMul(x, w) z = Add(a, b) {SOFTMAX}", f"{INPUTS}, float[40,40] w, float[40] b", ""),
    ],
)
def test_left_alone(body, inputs, extra):
    is_left_alone(graph(body, inputs, f"float[?,?,?,?] y{extra}"))
