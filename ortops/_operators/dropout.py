"""`Dropout` and `DropoutMask`: signatures and the standard form. docs/onnx.md describes each field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ortops._operators.signature import SEED_PLACEHOLDER, Signature

if TYPE_CHECKING:
    from onnx_ir import Value

    from ortops._operators.builder import Builder


def _standard(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    """Dropout by the caller's packed mask, which is the only form that draws nothing."""
    data = g.float32(inputs["input"])  # ONNX Runtime has no `Size` for bfloat16
    mask = g.value(DROPOUT.neutral["mask"]) if inputs["mask"] is None else inputs["mask"]
    bits = g.Mod(g.Div(g.Unsqueeze(g.int64(mask), [1]), [1 << bit for bit in range(8)]), 2)
    bits = g.Slice(g.Reshape(bits, [-1]), [0], g.Unsqueeze(g.Size(data), [0]))
    keep = g.Reshape(g.Greater(bits, 0), g.Shape(data), allowzero=1)
    share = g.Sub(1.0, attributes["dropout_p"])
    output = g.Where(g.And(keep, g.Greater(share, 0.0)), g.Div(data, share), 0.0)
    return [g.round_like(output, inputs["input"])]


# The backward pass is this operator again, on the gradient.
DROPOUT = Signature(
    "Dropout",
    inputs=("input", "seed", "mask"),
    outputs=("output",),
    attributes={"dropout_p": 0.5, "offset": 0, "use_mask": 0},
    neutral={"seed": SEED_PLACEHOLDER, "mask": np.array([0], np.uint8)},
    standard=_standard,
    is_random=lambda attributes: not attributes["use_mask"],
)

DROPOUT_MASK = Signature(
    "DropoutMask",
    inputs=("shape", "seed"),
    outputs=("mask",),
    attributes={"dropout_p": 0.5, "offset": 0},
    is_random=lambda _: True,
)
