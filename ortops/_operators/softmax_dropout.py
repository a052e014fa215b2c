"""`SoftmaxDropout` and its gradient: signatures and the standard form. docs/onnx.md describes each field."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ortops._operators.signature import ALL_VISIBLE, NO_BIAS, SEED_PLACEHOLDER, Signature, has_dropout

if TYPE_CHECKING:
    from onnx_ir import Value

    from ortops._operators.builder import Builder

# Adding this or less leaves nothing of a score in float32, so it is the same as filling it in.
SWALLOWS = -1e15


def _standard(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    logits = g.Mul(g.float32(inputs["scores"]), attributes["scale"])
    if inputs["bias"] is not None:
        # As in the kernel, a bias that swallows every finite score also hides a NaN, so that it can stand for a fill.
        bias = g.float32(inputs["bias"])
        is_filled = g.And(g.LessOrEqual(bias, SWALLOWS), g.Not(g.Less(logits, math.inf)))
        logits = g.Where(is_filled, bias, g.Add(logits, bias))
    if inputs["mask"] is not None:
        logits = g.Where(inputs["mask"], logits, -math.inf)
    visible = g.ReduceSum(g.float32(g.Not(g.Equal(logits, -math.inf))), g.Unsqueeze(attributes["axis"], [0]))
    output = g.Where(g.Greater(visible, 0.0), g.Softmax(logits, axis=attributes["axis"]), 0.0)
    return [g.round_like(output, inputs["scores"])]


SOFTMAX_DROPOUT = Signature(
    "SoftmaxDropout",
    inputs=("scores", "mask", "bias", "seed"),
    outputs=("output",),
    attributes={"scale": 1.0, "axis": -1, "dropout_p": 0.0, "offset": 0},
    neutral={"mask": ALL_VISIBLE, "bias": NO_BIAS, "seed": SEED_PLACEHOLDER},
    standard=_standard,
    is_random=has_dropout,
)

SOFTMAX_DROPOUT_GRAD = Signature(
    "SoftmaxDropoutGrad",
    inputs=("grad", *SOFTMAX_DROPOUT.inputs),
    outputs=("grad_scores", "grad_bias"),
    attributes={**SOFTMAX_DROPOUT.attributes, "wanted": 0b1},
    neutral=SOFTMAX_DROPOUT.neutral,
)
