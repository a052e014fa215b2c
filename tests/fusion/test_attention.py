"""The core of attention: its spellings, layouts and near misses."""

import numpy as np
import pytest

import ortops
from tests.fusion.graphs import (
    PRODUCT,
    QKV,
    SIZES,
    WEIGHTED,
    feeds_for,
    fires,
    fuse,
    graph,
    is_left_alone,
    session,
)

SOFTMAX = "p = Softmax<axis=-1>(s)"
PLAIN = f"{PRODUCT} {SOFTMAX} y = MatMul(p, v)"
COPIES = {"Transpose", "Expand", "Tile", "Mul", "Div", "MatMul", "Einsum", "Softmax"}


@pytest.mark.parametrize(
    ("scores", "scale"),
    [
        (f"{PRODUCT} masked = Identity(s)", 1),
        (f"{PRODUCT} masked = Div(s, half)", 2),
        (f"{PRODUCT} masked = Mul(half, s)", 0.5),
        ("kt = Transpose<perm=[0,1,3,2]>(k) a = Mul(q, half) b = Mul(kt, half) masked = MatMul(a, b)", 0.25),
        ('masked = Einsum<equation="bhid,bhjd->bhij">(q, k)', 1),
        ('masked = Einsum<equation="...jd, ...id -> ...ij">(k, q)', 1),
        ("qt = Transpose<perm=[0,1,3,2]>(q) s = MatMul(k, qt) masked = Transpose<perm=[0,1,3,2]>(s)", 1),
        (f"{PRODUCT} top = ReduceMax(s, v3) masked = Sub(s, top)", 1),
        (f"{PRODUCT} n = Shape<start=3>(q) w = Cast<to=1>(n) r = Sqrt(w) masked = Div(s, r)", 8**-0.5),
    ],
)
def test_spellings_of_the_scores(scores, scale):
    result = fires(graph(f"{scores} {WEIGHTED}"))
    assert set(result.operators) == {"Constant", "Attention"}
    assert result.attributes["scale"] == pytest.approx(scale)


def test_softcap():
    result = fires(graph(f"{PRODUCT} a = Div(s, cap) b = Tanh(a) masked = Mul(b, cap) {WEIGHTED}", cap=np.float32(3)))
    assert (result.attributes["softcap"], result.attributes["scale"]) == (3, pytest.approx(1))


def test_a_scale_for_each_head_moves_to_the_query():
    fires(graph(f"{PRODUCT} masked = Mul(s, gain) {WEIGHTED}", f"{QKV}, float[2,1,1] gain"))


def test_a_scale_that_can_be_overridden_is_no_constant():
    model = graph(f"{PRODUCT} masked = Mul(s, gain) {WEIGHTED}", f"{QKV}, float gain", gain=np.float32(7))
    assert fires(model).attributes["scale"] == 1


def test_heads_are_split_and_merged_in_place():
    body = """
        scaled = Mul(x, half) q4 = Reshape(scaled, split) k4 = Reshape(m, split)
        q = Transpose<perm=[0,2,1,3]>(q4) v = Transpose<perm=[0,2,1,3]>(k4) kt = Transpose<perm=[0,2,3,1]>(k4)
        s = MatMul(q, kt) p = Softmax<axis=-1>(s) o = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(o)
        front = Shape<end=1>(s) rows = Shape<start=2, end=3>(q) shape = Concat<axis=0>(front, rows, rest)
        y = Reshape(t, shape)
    """
    model = graph(body, "float[B,S,16] x, float[B,T,16] m", "float[?,?,?] y", split=[0, 0, 2, 8], rest=[-1])
    result = fires(model)
    assert not COPIES & set(result.operators)
    assert result.attributes["query_perm"] == result.attributes["output_perm"] == [0, 2, 1, 3]


def test_heads_that_are_folded_into_the_batch():
    def fold(name, length):
        return f"""{name}t = Transpose<perm=[0,2,1,3]>({name}4) {name}n = Shape<start=1, end=2>({length})
            {name}s = Concat<axis=0>(any, {name}n, width) {name} = Reshape({name}t, {name}s)"""

    body = f"""{fold("q", "q4")} {fold("k", "k4")} kx = Transpose<perm=[0,2,1]>(k) s = MatMul(q, kx) {SOFTMAX}
        o = MatMul(p, k) shape = Shape(qt) o4 = Reshape(o, shape) y = Transpose<perm=[0,2,1,3]>(o4)"""
    result = fires(graph(body, "float[B,S,2,8] q4, float[B,T,2,8] k4", any=[-1], width=[8]))
    assert not COPIES & set(result.operators)


@pytest.mark.parametrize(
    ("query", "key"),
    [
        ("S,8", "T,8"),
        ("B,S,8", "B,T,8"),
        ("B,3,2,S,8", "B,3,2,T,8"),
        ("B,2,3,S,8", "B,2,1,T,8"),
        ("B,2,S,8", "T,8"),
        ("B,2,S,8", "B,1,T,8"),
        ("1,2,S,8", "B,2,T,8"),
        ("B,1,S,8", "B,2,T,8"),
        ("B,2,3,S,8", "1,2,1,T,8"),
        ("B,2,3,S,8", "B,1,3,T,8"),
        ("B,1,1,8", "B,1,T,8"),
        ("B,2,S,1", "B,2,T,1"),
        ("B,2,S,8", "B,2,1,8"),
    ],
)
def test_ranks_and_broadcasts(query, key):
    body = f's = Einsum<equation="...id,...jd->...ij">(q, k) {SOFTMAX} y = MatMul(p, v)'
    if query.count(",") != key.count(","):
        body = f"kt = Transpose(k) s = MatMul(q, kt) {SOFTMAX} y = MatMul(p, v)"
    output = ",".join("?" * (query.count(",") + 1))
    fires(graph(body, f"float[{query}] q, float[{key}] k, float[{key[:-1]}5] v", f"float[{output}] y"))


def _repeated(name, axis):
    repeats = "by_head" if axis == "v2" else "by_block"
    return f"{name}u = Unsqueeze({name}0, {axis}) {name}e = Expand({name}u, {repeats}) {name} = Reshape({name}e, all)"


@pytest.mark.parametrize(("key", "value", "is_undone"), [("v2", "v2", True), ("v1", "v1", False), ("v2", "v1", False)])
def test_only_repeats_of_neighbouring_heads_are_grouped_heads(key, value, is_undone):
    shapes = {"by_head": [1, 1, 3, 1, 1], "by_block": [1, 3, 1, 1, 1], "all": [0, 6, -1, 8]}
    inputs = "float[B,6,S,8] q, float[B,2,T,8] k0, float[B,2,T,8] v0x"
    body = f"{_repeated('k', key)} {_repeated('v', value).replace('v0,', 'v0x,')} {PLAIN}"
    result = fires(graph(body, inputs, **shapes))
    assert ("repeated heads" in result.absorbed) == ("Expand" not in result.operators) == is_undone


@pytest.mark.parametrize(
    ("body", "extra", "reason"),
    [
        (PLAIN, ", float[?,?,?,?] p", "probabilities are also used"),
        (PLAIN, ", float[?,?,?,?] s", "scores are also used"),
        (f"{PLAIN} z = Neg(p)", ", float[?,?,?,?] z", "probabilities are also used"),
        (f"{PRODUCT} p = Softmax<axis=2>(s) y = MatMul(p, v)", "", "another axis"),
        (f"{PRODUCT} {SOFTMAX} t = Transpose<perm=[0,1,3,2]>(p) y = MatMul(t, q)", "", "not over the axis"),
        (f"{PRODUCT} {SOFTMAX} t = Mul(p, half) y = MatMul(t, v)", "", "pass through Mul"),
        (f"{PRODUCT} masked = Clip(s, zero, one) {WEIGHTED}", "", "pass through Clip"),
        (f"{PRODUCT} masked = Mul(s, gain) {WEIGHTED}", "", "from key to key"),
        (f"{PRODUCT} masked = Where(keep, s, minus_2) {WEIGHTED}", "", "fills scores with -2"),
        (f"{PRODUCT} {SOFTMAX} n = IsNaN(p) t = Where(n, one, p) y = MatMul(t, v)", "", "also used"),
    ],
)
def test_near_misses(body, extra, reason):
    inputs = "float[B,2,6,8] q, float[B,2,6,8] k, float[B,2,6,8] v, float[6] gain, bool[6] keep"
    (found,) = is_left_alone(graph(body, inputs, f"float[?,?,?,?] y{extra}"))
    assert reason in found


def test_a_mask_with_a_larger_batch_is_a_near_miss():
    inputs = "float[1,2,6,8] q, float[1,2,6,8] k, float[1,2,6,8] v, float[3,1,6,6] bias"
    assert "larger" in is_left_alone(graph(f"{PRODUCT} masked = Add(s, bias) {WEIGHTED}", inputs))[0]


def test_float64_is_a_near_miss():
    assert "DOUBLE" in is_left_alone(graph(PLAIN, QKV.replace("float", "double"), "double[?,?,?,?] y"))[0]


def test_a_classifier_is_not_even_a_near_miss():
    model = graph(f"s = MatMul(q, w) {SOFTMAX} y = MatMul(p, w)", w=np.eye(8, dtype=np.float32))
    assert is_left_alone(model) == []


def test_float16_with_a_float32_softmax():
    body = f"{PRODUCT} wide = Cast<to=1>(s) p32 = Softmax<axis=-1>(wide) p = Cast<to=10>(p32) y = MatMul(p, v)"
    result = fires(graph(body, QKV.replace("float", "float16"), "float16[?,?,?,?] y"), tolerance=1e-2)
    assert "Cast" not in result.operators


def test_inactive_dropout_is_dropped():
    assert fires(graph(f"{PRODUCT} {SOFTMAX} d = Dropout(p, half) y = MatMul(d, v)")).attributes["dropout_p"] == 0


def test_active_dropout_stays_active():
    model = graph(f"{PRODUCT} {SOFTMAX} d = Dropout(p, half, on) y = MatMul(d, v)", on=True)
    result = fuse(model)
    assert result.attributes["dropout_p"] == 0.5
    run, feeds = session(result.model, ortops.InferenceSession).run, feeds_for(model, SIZES[0])
    assert not np.array_equal(run(None, feeds), run(None, feeds))


def test_dropout_that_an_input_switches_is_a_near_miss():
    inputs = "float[B,2,6,8] q, float[B,2,6,8] k, float[B,2,6,8] v, bool on"
    model = graph(f"{PRODUCT} {SOFTMAX} d = Dropout(p, half, on) y = MatMul(d, v)", inputs)
    assert is_left_alone(model) == ["its probabilities pass through Dropout"]
