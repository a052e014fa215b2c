"""Vendor nodes are spelled out as their kernels compute them, and come back unless our nodes take them over."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortops
from ortops._fusion.passes.finishing import add_bodies
from ortops._fusion.passes.normalising import fold_back, normalise, normalise_layers
from ortops._options import Options
from tests.fusion.graphs import QKV, SIZES, assert_close, assert_same_results, feeds_for, is_left_alone, session
from tests.fusion.vendor_graphs import LENGTHS, RAW, TOKENS, encoder, levels, vendor_graph, vendor_operators

PADDED = f"{TOKENS}, int64[B,S] real"
VECTORS = dict.fromkeys(("gain", "shift", "bias"), (32,))
TABLES = {"words": (3, 32), "places": (9, 32), "kinds": (2, 32)}
IDS = "kind = Cast<to=6>(real) ids = Add(kind, kind)"
QUANTIZED = {"w": levels(32, 32), "ws": np.float32(0.01), "wz": np.int8(3), "each": (32,), **VECTORS}
TWO = "float[?,?,?] y, float[?,?,?] total"
COUNTED = "float[?,?,?] y, int32[?] count"


def _quantized_embedding():
    names = ("words", "places", "kinds", "gain", "shift")
    arrays = {name: levels(*(TABLES | VECTORS)[name], dtype=np.uint8) for name in names}
    arrays |= {f"{name}_scale": np.float32(0.01 * n) for n, name in enumerate(names, 1)}
    arrays |= {f"{name}_zero": np.uint8(20 * n) for n, name in enumerate(names, 1)}
    inputs = [*names, "kind", *(f"{name}_{part}" for part in ("scale", "zero") for name in names)]
    body = f"{IDS} y, count = ms.QEmbedLayerNormalization(ids, kind, {', '.join(inputs)})"
    return vendor_graph(body, PADDED, COUNTED, **arrays)


FOLDING = {
    "Gelu": lambda: vendor_graph("y = ms.Gelu(x)"),
    "BiasGelu": lambda: vendor_graph("y = ms.BiasGelu(x, bias)", **VECTORS),
    "FastGelu": lambda: vendor_graph("y = ms.FastGelu(x)"),
    "FastGelu with a bias": lambda: vendor_graph("y = ms.FastGelu(x, bias)", **VECTORS),
    "QuickGelu": lambda: vendor_graph("y = ms.QuickGelu(x)"),
    "SiLU": lambda: vendor_graph("y = ms.QuickGelu<alpha=1.0>(x)"),
    "FusedGemm": lambda: vendor_graph(
        'y = ms.FusedGemm<activation="Tanh", transB=1, beta=2.0>(x, w, b)',
        "float[B,8] x",
        "float[?,?] y",
        w=(5, 8),
        b=(5,),
    ),
    "skip": lambda: vendor_graph(
        "y = ms.SkipLayerNormalization(x, skip, gain)", f"{TOKENS}, float[S,32] skip", **VECTORS
    ),
    "skip with everything": lambda: vendor_graph(
        "r = Relu(x) y, , , total = ms.SkipLayerNormalization<epsilon=0.5>(x, r, gain, shift, bias)",
        outputs=TWO,
        **VECTORS,
    ),
    "RMS skip": lambda: vendor_graph(
        "r = Relu(x) y, , , total = ms.SkipSimplifiedLayerNormalization<epsilon=0.5>(x, r, gain, bias)",
        outputs=TWO,
        **VECTORS,
    ),
    "RMS of small numbers": lambda: vendor_graph(
        """s = Mul(x, small) a = SimplifiedLayerNormalization(s, gain)
        b = ms.SkipSimplifiedLayerNormalization(s, s, gain) y = Add(a, b)""",
        small=np.float32(1e-4),
        **VECTORS,
    ),
    "embedding": lambda: vendor_graph(
        f"{IDS} y, count = ms.EmbedLayerNormalization(ids, kind, words, places, kinds, gain, shift, kind)",
        PADDED,
        COUNTED,
        **TABLES,
        **VECTORS,
    ),
    "embedding with positions": lambda: vendor_graph(
        f"{IDS} y, count, total = ms.EmbedLayerNormalization<epsilon=0.5>(kind, , words, places, , gain, shift, , ids)",
        PADDED,
        f"{TWO}, int32[?] count",
        **TABLES,
        **VECTORS,
    ),
    "quantized embedding": _quantized_embedding,
    "dynamic product": lambda: vendor_graph("y = ms.DynamicQuantizeMatMul(x, w, each, , bias)", **QUANTIZED),
    "integer product": lambda: vendor_graph(
        "q, s, z = DynamicQuantizeLinear(x) y = ms.MatMulIntegerToFloat(q, w, s, ws, z, wz, bias)", **QUANTIZED
    ),
}


def _after(model, *passes):
    editable = ir.from_proto(onnx.load_from_string(model.SerializeToString()))
    for run in (*passes, add_bodies):
        assert not run(editable, Options(precision="float32")).near_misses
    return ir.to_proto(editable)


def _assert_alike(model, other, all_feeds=None):
    sessions = session(model), session(other, ortops.InferenceSession)
    for feeds in all_feeds or [feeds_for(model, sizes) for sizes in SIZES]:
        for wanted, actual in zip(*(each.run(None, feeds) for each in sessions), strict=True):
            assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize("name", FOLDING)
def test_a_spelling_computes_the_same_and_folds_back(name):
    model = FOLDING[name]()
    spelled, folded = _after(model, normalise, normalise_layers), _after(model, normalise, normalise_layers, fold_back)
    onnx.checker.check_model(spelled)
    assert not vendor_operators(spelled)
    assert vendor_operators(folded) == vendor_operators(model)
    _assert_alike(model, spelled)
    _assert_alike(model, folded)


@pytest.mark.parametrize("name", FOLDING)
def test_plain_fuse_keeps_them(name):
    model = FOLDING[name]()
    assert ortops.fuse(model)[0].graph.node == ir.to_proto(ir.from_proto(model)).graph.node


@pytest.mark.parametrize("attributes", ["alpha=0.25", "transB=1", "alpha=-2.0, transB=1"])
def test_a_scaled_layer_becomes_a_plain_one(attributes):
    model = vendor_graph(f"y = ms.FusedMatMul<{attributes}>(x, w)", w=(32, 32))
    spelled = _after(model, normalise_layers, fold_back)
    assert not vendor_operators(spelled)
    _assert_alike(model, spelled)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", ["B,S,32", "B,2,S,16"])
@pytest.mark.parametrize(("attributes", "pairs"), [("", 8), (", num_heads=2, rotary_embedding_dim=12", 6)])
@pytest.mark.parametrize(("declared", "given"), [("P,Q", (3, 5)), ("1", (1,))])
def test_rotary_positions(interleaved, shape, attributes, pairs, declared, given):
    body = f"y = ms.RotaryEmbedding<interleaved={interleaved}{attributes}>(x, at, cos, sin)"
    inputs, tables = f"float[{shape}] x, int64[{declared}] at", {"cos": (20, pairs), "sin": (20, pairs)}
    model = vendor_graph(body, inputs, f"float[{shape}] y", **tables)
    spelled = _after(model, normalise, fold_back)
    assert not vendor_operators(spelled)
    feeds = feeds_for(model, {"B": 3, "S": 5, "P": 1, "Q": 1})
    _assert_alike(model, spelled, [feeds | {"at": np.random.default_rng(0).integers(1, 15, given)}])


@pytest.mark.parametrize(
    ("body", "attribute"),
    [
        ("y = ms.SkipLayerNormalization<later=1>(x, x, gain)", "later"),
        ("y = ms.FastGelu<later=1>(x)", "later"),
        ("y = ms.RotaryEmbedding<is_packed_batching=1>(x, v1, w, w)", "is_packed_batching"),
        ("y = ms.RotaryEmbedding<scale=2.0>(x, v1, w, w)", "scale"),
    ],
)
def test_an_attribute_that_is_not_modelled_keeps_its_node(body, attribute):
    model = vendor_graph(body, w=(16, 8), **VECTORS)
    fused, report = ortops.fuse(model, precision="float32")
    assert vendor_operators(fused) == vendor_operators(model)
    assert any(f"does not model the attribute {attribute} of" in miss.reason for miss in report.near_misses)


LEFT, RIGHT = "{y}a, {y}as, {y}az = DynamicQuantizeLinear({a}) ", "{y}b, {y}bs, {y}bz = DynamicQuantizeLinear({b}) "
SCALED = " {y}f = Cast<to=1>({y}i) {y}s = Mul({y}as, {y}bs) {y} = Mul({y}f, {y}s)"
INTEGER_PRODUCTS = {
    "MatMulInteger": LEFT + RIGHT + "{y}i = MatMulInteger({y}a, {y}b, {y}az, {y}bz)" + SCALED,
    "MatMulIntegerToFloat": LEFT + RIGHT + "{y} = ms.MatMulIntegerToFloat({y}a, {y}b, {y}as, {y}bs, {y}az, {y}bz)",
    "DynamicQuantizeMatMul": RIGHT + "{y} = ms.DynamicQuantizeMatMul({a}, {y}b, {y}bs, {y}bz)",
}


def _attention(product, between="Identity"):
    first, second = product.format(y="s", a="q", b="kt"), product.format(y="y", a="p", b="v")
    body = f"kt = Transpose<perm=[0,1,3,2]>(k) {first} t = {between}(s) p = Softmax<axis=-1>(t) {second}"
    return vendor_graph(body, QKV, "float[?,?,?,?] y")


@pytest.mark.parametrize("name", INTEGER_PRODUCTS)
def test_integer_attention_is_taken_in_float_only_with_an_option(name):
    model = _attention(INTEGER_PRODUCTS[name])
    (reason,) = is_left_alone(model)
    assert reason.startswith(f"its products are quantized ({name}); either of the options")
    fused, report = ortops.fuse(model, precision="float32")
    assert report.counts == {"Attention": 1}
    assert any("within the file's own noise" in note for note in report.notes)
    assert_same_results(_attention("{y} = MatMul({a}, {b})"), fused, [feeds_for(model, SIZES[0])])


@pytest.mark.parametrize("name", INTEGER_PRODUCTS)
def test_integer_products_stay_where_attention_does_not_fuse(name):
    model = _attention(INTEGER_PRODUCTS[name], between="Relu")
    fused, report = ortops.fuse(model, precision="float32")
    assert [node.op_type for node in fused.graph.node].count("MatMulInteger") == 2
    assert not any("noise" in note for note in report.notes)
    _assert_alike(model, fused)


@pytest.mark.parametrize("mask", [RAW, LENGTHS], ids=["raw", "lengths"])
@pytest.mark.parametrize(
    "options", [{}, {"unpad": True}, {"precision": "float32"}, {"unpad": True, "precision": "float32"}]
)
def test_the_options_reach_an_optimised_encoder(mask, options):
    model = encoder(mask)
    fused, report = ortops.fuse(model, **options)
    onnx.checker.check_model(fused)
    assert ("UnpaddedAttention" in report.counts) == ("unpad" in options)
    assert ({"QueryKeyValue", "FeedForward"} <= report.counts.keys()) == ("precision" in options)
    kept = [] if "precision" in options else ["BiasGelu"] + ["EmbedLayerNormalization"] * (not options)
    assert vendor_operators(fused) == kept
    # Padding on the right, on the left and with holes.
    feeds = feeds_for(model, {"B": 3, "S": 7})
    (expected,), (actual,) = session(model).run(None, feeds), session(fused, ortops.InferenceSession).run(None, feeds)
    assert_close(
        actual, expected * feeds["real"][..., None].astype(np.float32) if "unpad" in options else expected, 1e-5
    )


def test_a_decoder_keeps_its_own_attention():
    body = """h, , , total = ms.SkipSimplifiedLayerNormalization(x, x, gain) packed = MatMul(h, w)
        mixed, all_k, all_v = ms.GroupQueryAttention<num_heads=2, kv_num_heads=1>(packed, , , k, v, last, length)
        merged = MatMul(mixed, out) y = ms.SkipSimplifiedLayerNormalization(merged, total, gain)"""
    inputs = f"{TOKENS}, float[B,1,T,16] k, float[B,1,T,16] v"
    outputs = "float[?,?,?] y, float[?,?,?,?] all_k, float[?,?,?,?] all_v"
    counts = {"last": np.array([4], np.int32), "length": np.int32(5)}
    model = vendor_graph(body, inputs, outputs, w=(32, 64), out=(32, 32), **VECTORS, **counts)
    fused, report = ortops.fuse(model, precision="float32")
    assert vendor_operators(fused) == ["GroupQueryAttention"]
    assert report.counts["Linear"] == 2
    _assert_alike(model, fused, [feeds_for(model, {"B": 1, "S": 1, "T": 4})])


def test_a_gelu_that_no_layer_takes_stays_one_node_at_an_old_opset():
    model = vendor_graph("y = ms.FastGelu(x, bias)", opset=11, **VECTORS)
    fused, _ = ortops.fuse(model, precision="int8")
    assert [node.op_type for node in fused.graph.node] == ["FastGelu"]
    _assert_alike(model, fused)


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_in_blocks_stay_and_the_report_says_so(bits):
    body = f"y = ms.MatMulNBits<K=32, N=32, bits={bits}, block_size=32>(x, w, scales)"
    model = vendor_graph(body, w=levels(32, 1, 4 * bits, dtype=np.uint8), scales=(32,))
    fused, report = ortops.fuse(model, precision="int8")
    assert vendor_operators(fused) == ["MatMulNBits"]
    assert any(note.startswith("Kept 1 x MatMulNBits, because") for note in report.notes)
    _assert_alike(model, fused)


def test_an_optimised_file_whose_opset_is_older_than_its_norm():
    """ONNX Runtime has had `LayerNormalization` in the standard domain since before opset 17."""
    body = """normal = LayerNormalization<axis=-1, epsilon=0.1>(x, gain, shift)
        y = ms.Attention<num_heads=2>(normal, w, b)"""
    model = vendor_graph(body, opset=14, w=(32, 96), b=(96,), **VECTORS)
    fused, report = ortops.fuse(model, precision="float32")
    onnx.checker.check_model(fused)
    assert [node.op_type for node in fused.graph.node if node.domain == "ortops"] == ["QueryKeyValue", "Attention"]
    assert "LayerNormalization" not in {node.op_type for node in fused.graph.node}, str(report)
    _assert_alike(model, fused)
