"""Small graphs of ONNX Runtime's own operators, which its CPU kernels run for reference."""

import numpy as np
from onnx import helper

from tests.fusion.graphs import LOWEST, graph

WIDTH = 32
TOKENS = f"float[B,S,{WIDTH}] x"
# The masks of `Attention` that come from a tokenizer's.
RAW = "mask = Cast<to=6>(real)"
LENGTHS = "ones = Cast<to=6>(real) mask = ReduceSum<keepdims=0>(ones, v1)"


def vendor_graph(body, inputs=TOKENS, outputs="float[?,?,?] y", **arguments):
    """As `graph`, with `ms.` before a vendor's operator, and with tuples for the shapes of random weights."""
    random = np.random.default_rng(1)
    for name, shape in arguments.items():
        if isinstance(shape, tuple):
            arguments[name] = random.standard_normal(shape, np.float32) / np.float32(4)
    model = graph(body.replace("ms.", "com.microsoft.").replace("LOWEST", LOWEST), inputs, outputs, **arguments)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def levels(*shape, dtype=np.int8):
    """Of 7 bits, whose sums ONNX Runtime saturates on no CPU."""
    low = -64 if dtype == np.int8 else 0
    return np.random.default_rng(shape).integers(low, low + 128, shape).astype(dtype)


def vendor_operators(model):
    nodes = model.graph.node
    return sorted(n.op_type for n in nodes if n.domain == "com.microsoft" or n.op_type.startswith("Simplified"))


def encoder(mask=LENGTHS):
    """One layer of BERT, as `onnxruntime.transformers` leaves it."""
    body = f"""{mask} ids = Cast<to=6>(real)
        embedded, count = ms.EmbedLayerNormalization(ids, , words, places, , gain, shift)
        x2 = Add(embedded, x) mixed = ms.Attention<num_heads=2, mask_filter_value=LOWEST>(x2, w, b, mask)
        merged = MatMul(mixed, out) h = ms.SkipLayerNormalization(merged, x2, gain, shift, bias)
        wide = MatMul(h, up) bent = ms.BiasGelu(wide, up_bias) narrow = MatMul(bent, down)
        y = ms.SkipLayerNormalization<epsilon=1e-5>(narrow, h, gain, shift, bias)"""
    vectors = {"b": (3 * WIDTH,), "up_bias": (64,), **dict.fromkeys(("gain", "shift", "bias"), (WIDTH,))}
    matrices = {"w": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 64), "down": (64, WIDTH)}
    tables = {"words": (3, WIDTH), "places": (16, WIDTH)}
    return vendor_graph(body, f"{TOKENS}, int64[B,S] real", **vectors, **matrices, **tables)
