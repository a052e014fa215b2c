"""`Norm`: signature and standard form, which the linear layers share. docs/onnx.md describes each field."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from ortops._operators.builder import Builder, is_reference
from ortops._operators.signature import NO_BIAS, Signature

if TYPE_CHECKING:
    from onnx_ir import Value

NO_SCALE = np.array(1, np.float32)
NORM_NEUTRAL = {"gain": NO_SCALE, "shift": NO_BIAS}
EPSILON = float(np.float32(1e-5))  # as a file holds it


class NormKind(IntEnum):
    NONE = 0
    LAYER = 1
    RMS = 2


def standard_norm(
    g: Builder, x: Value, gain: Value | None, shift: Value | None, attributes: Mapping[str, Any]
) -> Value:
    """A layer or RMS norm over the last axis."""
    kind, epsilon = attributes["norm"], attributes["epsilon"]
    if not is_reference(kind) and kind == NormKind.LAYER and gain is not None:
        return g.LayerNormalization(x, gain, *([] if shift is None else [shift]), axis=-1, epsilon=float(epsilon))
    centred = g.choose(g.equals(kind, NormKind.LAYER), lambda: g.Sub(x, g.ReduceMean(x, [-1])), lambda: x)
    result = g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), [-1]), epsilon)))
    return plus(g, result if gain is None else g.Mul(result, gain), shift)


def plus(g: Builder, x: Value, addend: Value | None) -> Value:
    return x if addend is None else g.Add(x, addend)


def _standard(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    total = plus(g, inputs["input"], inputs["residual"])
    output = g.choose(
        attributes["norm"], lambda: standard_norm(g, total, inputs["gain"], inputs["shift"], attributes), lambda: total
    )
    return [output, total]


NORM = Signature(
    "Norm",
    inputs=("input", "residual", "gain", "shift"),
    outputs=("output", "sum"),
    attributes={"norm": int(NormKind.LAYER), "epsilon": EPSILON, "wanted": 0b1},
    neutral={"residual": NO_BIAS, **NORM_NEUTRAL},
    standard=_standard,
)
