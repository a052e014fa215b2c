"""Feeds for the layer nodes, which PyTorch has no functions for."""

import numpy as np
import torch

from ortops._operators.weights import pack


def stored(weight, precision, prefix="", panel=16):
    """The inputs that stand for a weight [K, N]."""
    packed, scale = pack(weight.numpy(), precision, panel)
    is_bfloat16 = precision == "bfloat16"
    tensor = torch.from_numpy(packed.view(np.uint16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(packed)
    return {f"{prefix}weight": tensor, f"{prefix}scale": torch.from_numpy(scale.copy())}


def layer(generator, depth, width, precision, prefix=""):
    weight = torch.randn(depth, width, generator=generator) / depth**0.5
    return {**stored(weight, precision, prefix), f"{prefix}bias": torch.randn(width, generator=generator)}


def layer_examples():
    """(operator, feeds, attributes) by label. No precision has to round their inputs, so all CPUs agree on them."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).bfloat16().float()

    def layers(precision, **sizes):
        parts = (layer(generator, *size, precision, f"{name}_") for name, size in sizes.items())
        return {name: tensor for part in parts for name, tensor in part.items()}

    def table(precision, panel):
        weight, scale = stored(normal(70, 19), precision, panel=panel).values()
        return {"indices": torch.tensor([[0, 18, -2], [5, 5, 17]]), "table": weight, "scale": scale}

    rows, norm = normal(2, 3, 21), {"gain": normal(21), "shift": normal(21)}
    # A lone channel rotates to one magnitude throughout.
    lone_channels = torch.eye(70)[[0, 9, 27, 46, 63, 69]].reshape(2, 3, 70) * normal(2, 3, 1)
    block = {"depth": 21, "hidden": 37, "width": 21}
    return {
        "Linear-heads": (
            "Linear",
            {"input": rows.reshape(2, 3, 3, 7), **layer(generator, 21, 20, "bfloat16"), "residual": normal(3, 4, 5)},
            {"depth": 21, "input_axes": 2, "shape": (4, 5), "activation": 1},
        ),
        "Linear-int8": (
            "Linear",
            {"input": lone_channels, **layer(generator, 70, 21, "int8"), **norm},
            {"depth": 70, "shape": (21,), "norm": 1},
        ),
        "QueryKeyValue-grouped": (
            "QueryKeyValue",
            {"input": rows, **layers("float32", query=(21, 20), key=(21, 10), value=(21, 14)), "gain": normal(21)},
            {"depth": 21, "query_shape": (4, 5), "key_shape": (2, 5), "value_shape": (2, 7), "norm": 2},
        ),
        "FeedForward-gelu": (
            "FeedForward",
            {"input": rows, **layers("float32", up=(21, 37), down=(37, 21)), "residual": rows, **norm},
            {**block, "activation": 2, "norm": 1},
        ),
        "GatedFeedForward-silu": (
            "GatedFeedForward",
            {"input": rows, **layers("float32", gate=(21, 37), up=(21, 37), down=(37, 21)), "gain": normal(21)},
            {**block, "activation": 4, "norm": 2, "norm_first": 1},
        ),
        "Norm-sum": ("Norm", {"input": rows, "residual": normal(3, 21), **norm}, {"wanted": 3}),
        "Rotary-halves": ("Rotary", {"input": normal(2, 3, 5, 11), "cos": normal(3, 1, 8), "sin": normal(3, 1, 8)}, {}),
        "Rotary-neighbours": (
            "Rotary",
            {"input": normal(2, 3, 5, 8), "cos": normal(5, 4), "sin": normal(5, 4)},
            {"interleaved": 1, "half_tables": 1},
        ),
        "Embedding-rows": ("Embedding", {**table("int8", 1), "residual": normal(3, 70)}, {"count": 19, "width": 70}),
        "Embedding-tied": ("Embedding", table("bfloat16", 16), {"count": 19, "width": 70}),
    }
