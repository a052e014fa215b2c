"""Each spelling of a layer becomes our node, and what only looks like one keeps its meaning."""

import math

import numpy as np
import pytest

from tests.fusion.graphs import fuse
from tests.precision.layers import HIDDEN, ROWS, WIDTH, becomes, graph, matrix, normal, run

FLAT = {"inputs": f"float[S,{WIDTH}] x", "outputs": "float[?,?] y"}
PRODUCTS = {
    "matmul": graph("y = MatMul(x, up)"),
    "bias first": graph("p = MatMul(x, w) y = Add(b, p)"),
    "transposed weight": graph("t = Transpose(down) y = MatMul(x, t)"),
    "weight in float16": graph("t = Cast<to=1>(h) y = MatMul(x, t)", h=matrix(WIDTH, WIDTH).astype(np.float16)),
    "joined weights": graph("t = Concat<axis=1>(w, up) y = MatMul(x, t)"),
    "weight with a batch of one": graph("y = MatMul(x, t)", t=matrix(WIDTH, HIDDEN)[None]),
    "scaled": graph("p = MatMul(x, w) q = Add(p, b) r = Mul(q, gain) s = Div(r, three) y = Sub(s, shift)"),
    "residual": graph("p = MatMul(x, w) y = Add(x, p)"),
    "gemm": graph("y = Gemm(x, w, b)", **FLAT),
    "gemm with all attributes": graph("y = Gemm<transB=1, alpha=-0.5, beta=3.0>(x, w, b)", **FLAT),
    "gemm with a residual": graph("y = Gemm(x, w, x)", **FLAT),
    "gemm between reshapes": graph(
        "s = Shape(x) f = Reshape(x, flat) g = Gemm(f, w, b) y = Reshape(g, s)", flat=[-1, WIDTH]
    ),
    "one row": graph("y = MatMul(x, w)", f"float[{WIDTH}] x", "float[?] y"),
    "einsum": graph('y = Einsum<equation="bsk,kn->bsn">(x, up)'),
    "einsum with rows": graph('y = Einsum<equation="nk,...k->...n">(down, x)'),
    "opset 11": graph("p = MatMul(x, w) y = Add(p, b)", opset=11),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    becomes(PRODUCTS[name], ["Linear"])


@pytest.mark.parametrize("equation", ["bsk,kn->sbn", "bsk,kn->bsk", "bsk,kn->bn", "bsk,kk->bsk"])
def test_other_equations_stay(equation):
    outputs = f"float[{','.join('?' * len(equation.split('->')[1]))}] y"
    assert becomes(graph(f'y = Einsum<equation="{equation}">(x, w)', outputs=outputs), ["Einsum"]).report.near_misses


NUMBERS = {
    "root": math.sqrt(2),
    "inverse": math.sqrt(0.5),
    "cubic": 0.044715,
    "slope": math.sqrt(2 / math.pi),
    "short": 0.79788456,
    "quick": 1.702,
    "wrong": 1.4,
}
ERF = "d = Div(p, root) e = Erf(d) f = Add(e, one)"
TANH = "t = Tanh(i) f = Add(one, t) h = Mul(half, p) a = Mul(h, f)"
ACTIVATIONS = [
    ("GELU", "a = Gelu(p)"),
    ("GELU", f"{ERF} g = Mul(p, f) a = Mul(g, half)"),
    ("GELU", f"{ERF} g = Mul(half, f) a = Mul(p, g)"),
    ("GELU", f"{ERF} g = Div(p, two) a = Mul(f, g)"),
    ("GELU", "d = Mul(p, inverse) e = Erf(d) h = Mul(p, half) g = Mul(h, e) a = Add(g, h)"),
    ("tanh GELU", 'a = Gelu<approximate="tanh">(p)'),
    ("tanh GELU", f"c = Pow(p, three) m = Mul(c, cubic) s = Add(p, m) i = Mul(slope, s) {TANH}"),
    ("tanh GELU", f"c = Mul(cubic, p) m = Mul(c, p) s = Add(one, m) l = Mul(p, short) i = Mul(l, s) {TANH}"),
    ("quick GELU", "m = Mul(p, quick) s = Sigmoid(m) a = Mul(p, s)"),
    ("SiLU", "s = Sigmoid(p) a = Mul(s, p)"),
    ("SiLU", "n = Neg(p) e = Exp(n) s = Add(e, one) a = Div(p, s)"),
    ("ReLU", "a = Relu(p)"),
    ("ReLU", "a = Max(p, zero)"),
    ("ReLU", "a = Max(zero, p)"),
    ("ReLU", "a = Clip(p, zero)"),
    ("tanh", "a = Tanh(p)"),
]


def block(activation, **more):
    return graph(f"p = MatMul(x, up) {activation} y = MatMul(a, down)", opset=20, **NUMBERS, **more)


@pytest.mark.parametrize(("name", "spelling"), ACTIVATIONS)
def test_activations(name, spelling):
    assert becomes(block(spelling), ["FeedForward"]).absorbed == {"float32", name}


@pytest.mark.parametrize(
    "spelling",
    [
        "d = Div(p, wrong) e = Erf(d) f = Add(e, one) g = Mul(p, f) a = Mul(g, half)",
        f"{ERF} a = Mul(p, f)",
        "m = Mul(p, wrong) s = Sigmoid(m) a = Mul(p, s)",
        "a = Max(p, half)",
        "a = Clip(p, zero, one)",
        "r = Relu(p) a = Mul(r, r)",
        "r = Relu(p) a = Add(r, p)",
        "a = Softplus(p)",
    ],
)
def test_other_curves_stay(spelling):
    result = becomes(block(spelling), None)
    assert result.report.counts == {"Linear": 2}


@pytest.mark.parametrize("seen", ["p", "e", "a"])
def test_what_the_caller_reads_is_still_computed(seen):
    spelling = f"{ERF} g = Mul(p, f) a = Mul(g, half)"
    result = becomes(block(spelling, outputs=f"float[?,?,?] y, float[?,?,?] {seen}"), None)
    assert result.report.counts == {"Linear": 2}


GATED = "s = Sigmoid(g) a = Mul(g, s) m = Mul(u, a) y = MatMul(m, down)"


@pytest.mark.parametrize(
    "halves",
    [
        "g = MatMul(x, gate) u = MatMul(x, up)",
        "p = MatMul(x, both) u, g = Split<axis=-1, num_outputs=2>(p)",
        "p = MatMul(x, both) g = Slice(p, v0, middle, last) u = Slice(p, middle, end, last)",
        "p = MatMul(x, both) g = Slice(p, v0, end, last, v2) u = Slice(p, v1, end, last, v2)",
    ],
)
def test_gated_pairs(halves):
    model = graph(f"{halves} {GATED}", both=matrix(WIDTH, 2 * HIDDEN), middle=[HIDDEN])
    becomes(model, ["GatedFeedForward"])


CENTRED = "m = ReduceMean(x, last) c = Sub(x, m)"
DIVIDED = "e = Add(v, epsilon) r = Sqrt(e) n = Div(c, r)"
AFFINE = "g = Mul(n, gain) y = Add(g, shift)"
SQUARES = "s = Pow(x, two) v = ReduceMean(s, last) e = Add(v, epsilon)"
NORMS = [
    ("layer norm", "y = LayerNormalization<epsilon=0.1>(x, gain, shift)"),
    ("layer norm", "y = LayerNormalization<axis=2>(x, gain)"),
    ("layer norm", f"{CENTRED} s = Pow(c, two) v = ReduceMean(s, last) {DIVIDED} {AFFINE}"),
    ("layer norm", f"{CENTRED} s = Mul(c, c) t = ReduceSum(s, v2) v = Div(t, width) {DIVIDED} y = Mul(gain, n)"),
    ("layer norm", f"{CENTRED} s = Mul(x, x) q = ReduceMean(s, last) k = Mul(m, m) v = Sub(q, k) {DIVIDED} {AFFINE}"),
    (
        "layer norm",
        f"{CENTRED} s = Pow(c, two) v = ReduceMean(s, last) e = Add(v, epsilon) r = Sqrt(e) "
        "g = Mul(gain, c) n = Div(g, r) y = Add(n, shift)",
    ),
    (  # as TensorFlow writes it
        "layer norm",
        f"{CENTRED} s = Mul(c, c) v = ReduceMean(s, last) e = Add(v, epsilon) r = Sqrt(e) i = Reciprocal(r) "
        "g = Mul(i, gain) a = Mul(x, g) k = Mul(m, g) o = Sub(shift, k) y = Add(a, o)",
    ),
    (  # as Flax does
        "layer norm",
        f"{CENTRED} s = Mul(x, x) q = ReduceMean(s, last) k = Mul(m, m) d = Sub(q, k) v = Max(zero, d) "
        "e = Add(v, epsilon) r = Sqrt(e) i = Reciprocal(r) g = Mul(i, gain) a = Mul(c, g) y = Add(a, shift)",
    ),
    ("RMS norm", "y = RMSNormalization<epsilon=0.1>(x, gain)"),
    ("RMS norm", f"{SQUARES} r = Sqrt(e) n = Div(x, r) y = Mul(gain, n)"),
    ("RMS norm", f"{SQUARES} r = Sqrt(e) i = Div(one, r) n = Mul(x, i) y = Mul(gain, n)"),
    ("RMS norm", f"{SQUARES} r = Sqrt(e) i = Reciprocal(r) n = Mul(i, x) g = Add(one, gain) y = Mul(n, g)"),
    ("RMS norm", f"{SQUARES} i = Pow(e, root) y = Mul(x, i)"),
    ("RMS norm", f"{SQUARES} i = Pow(e, root) g = Mul(x, gain) y = Mul(g, i)"),
    ("RMS norm", f"{SQUARES} i = Pow(e, root) g = Mul(i, gain) y = Mul(x, g)"),
]


@pytest.mark.parametrize(("name", "spelling"), NORMS)
def test_norms(name, spelling):
    assert becomes(graph(spelling, opset=23, width=float(WIDTH), root=-0.5), ["Norm"]).absorbed == {name}


@pytest.mark.parametrize(
    "spelling",
    [
        f"m = ReduceMean(x, v1) c = Sub(x, m) s = Pow(c, two) v = ReduceMean(s, v1) {DIVIDED} {AFFINE}",
        f"{CENTRED} s = Mul(c, c) t = ReduceSum(s, last) v = Div(t, fewer) {DIVIDED} {AFFINE}",
        f"{CENTRED} s = Mul(x, x) v = ReduceMean(s, last) {DIVIDED} {AFFINE}",
        f"{CENTRED} s = Mul(c, c) v = ReduceMean(s, last) r = Sqrt(v) e = Add(r, epsilon) n = Div(c, e) {AFFINE}",
        f"{CENTRED} s = Mul(c, c) v = ReduceMean(s, last) e = Add(v, epsilon) r = Sqrt(e) y = Div(x, r)",
        f"{SQUARES} r = Sqrt(e) y = Mul(x, r)",
        f"{SQUARES} r = Sqrt(e) g = Add(x, gain) y = Div(g, r)",
    ],
)
def test_other_statistics_stay(spelling):
    assert not becomes(graph(spelling, fewer=WIDTH - 1.0), None).report.fused


FEED = "p = MatMul(IN, up) a = Relu(p) d = MatMul(a, down) OUT = Add(d, x)"
NORM = "OUT = LayerNormalization(IN, gain, shift)"
THREE = "float[?,?,?] y, float[?,?,?] k, float[?,?,?] v"


def chain(first, second):
    return first.replace("IN", "x").replace("OUT", "z") + " " + second.replace("IN", "z").replace("OUT", "y")


@pytest.mark.parametrize(
    ("operator", "model"),
    [
        ("FeedForward", graph(chain(NORM, FEED))),
        ("FeedForward", graph(chain(FEED, NORM))),
        ("Linear", graph(chain("p = MatMul(IN, w) OUT = Add(p, IN)", NORM))),
        ("Norm", graph(chain("OUT = Add(IN, u)", NORM), f"{ROWS}, float[1,{WIDTH}] u")),
        ("Norm", graph(chain("OUT = Add(u, IN)", NORM), f"{ROWS}, float[1] u", "float[?,?,?] y, float[?,?,?] z")),
        ("QueryKeyValue", graph(chain(NORM, "y = MatMul(z, wq) k = MatMul(z, up) v = MatMul(z, wv)"), outputs=THREE)),
        (
            "QueryKeyValue",
            graph("p = MatMul(x, all) y, k, v = Split<axis=2, num_outputs=3>(p)", outputs=THREE, all=matrix(WIDTH, 96)),
        ),
    ],
)
def test_blocks(operator, model):
    becomes(model, [operator])


def test_an_addend_that_widens_the_result_is_no_residual():
    model = graph("p = MatMul(x, w) y = Add(p, u)", f"float[1,S,{WIDTH}] x, float[B,S,{WIDTH}] u")
    becomes(model, ["Linear", "Add"])


def test_a_table_by_position_is_no_bias():
    model = graph("p = MatMul(x, w) y = Add(p, places)", f"float[B,{WIDTH},{WIDTH}] x", places=normal(WIDTH, 1))
    becomes(model, ["Linear"])


HALVES = "a = Slice(x, v0, h, last) c = Slice(x, h, end, last)"
PAIRS = "a = Slice(x, v0, end, last, v2) c = Slice(x, v1, end, last, v2)"
TURNED = "p = Mul(x, cos) q = Mul(r, sin) y = Add(p, q)"
MEMBERS = "ac = Mul(a, cos) cs = Mul(c, sin) e = Sub(ac, cs) cc = Mul(c, cos) as = Mul(a, sin) o = Add(cc, as)"
WOVEN = "eu = Unsqueeze(e, last) ou = Unsqueeze(o, last) j = Concat<axis=-1>(eu, ou) OUT = Reshape(j, merged)"
ROTATIONS = {
    "halves": (16, f"{HALVES} n = Neg(c) r = Concat<axis=-1>(n, a) {TURNED}"),
    "split": (16, f"a, c = Split<axis=3, num_outputs=2>(x) n = Neg(c) r = Concat<axis=3>(n, a) {TURNED}"),
    "minus one": (16, f"{HALVES} n = Mul(c, minus) r = Concat<axis=-1>(n, a) {TURNED}"),
    "half tables": (8, f"{HALVES} {MEMBERS} y = Concat<axis=-1>(e, o)"),
    "interleaved": (16, f"{PAIRS} e = Neg(c) o = Identity(a) {WOVEN.replace('OUT', 'r')} {TURNED}"),
    "interleaved half tables": (8, f"{PAIRS} {MEMBERS} {WOVEN.replace('OUT', 'y')}"),
    "interleaved by reshape": (
        8,
        f"z = Reshape(x, paired) a = Gather<axis=4>(z, i0) c = Gather<axis=4>(z, i1) {MEMBERS} "
        + WOVEN.replace("OUT", "y"),
    ),
    "partial": (
        4,
        f"a = Slice(x, v0, four, last) c = Slice(x, four, h, last) rest = Slice(x, h, end, last) {MEMBERS} "
        "y = Concat<axis=-1>(e, o, rest)",
    ),
}


def rotation(entries, body):
    inputs = f"float[B,2,S,16] x, float[S,{entries}] cos, float[S,{entries}] sin"
    shapes = {"h": [8], "four": [4], "merged": [0, 0, 0, 16], "paired": [0, 0, 0, 8, 2]}
    return graph(body, inputs, "float[?,?,?,?] y", minus=-1.0, **shapes)


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotary_positions(name):
    result = becomes(rotation(*ROTATIONS[name]), None)
    assert result.attributes["interleaved"] == name.startswith("interleaved")
    assert not {"Mul", "Slice", "Split"} & set(result.operators)


def test_positions_that_would_widen_the_tokens_are_an_error():
    fused = fuse(rotation(*ROTATIONS["halves"]), precision="float32").model
    with pytest.raises(Exception, match=r"must fit the tokens|cos"):
        run(fused, {"x": normal(1, 2, 1, 16), "cos": normal(3, 16), "sin": normal(3, 16)})


@pytest.mark.parametrize("turn", ["n = Neg(a) r = Concat<axis=-1>(c, n)", "n = Neg(a) r = Concat<axis=-1>(n, c)"])
def test_other_turns_stay(turn):
    assert not becomes(rotation(16, f"{HALVES} {turn} {TURNED}"), None).report.fused


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "attributes"), [("B,2,S,16", ""), ("B,S,48", ", num_heads=2, rotary_embedding_dim=16")]
)
def test_the_standard_rotary_node(shape, attributes, interleaved):
    body = f"y = RotaryEmbedding<interleaved={interleaved}{attributes}>(x, cos, sin)"
    model = graph(body, f"float[{shape}] x, float[B,S,8] cos, float[B,S,8] sin", f"float[{shape}] y", opset=23)
    assert becomes(model, None).report.counts == {"Rotary": 1}
