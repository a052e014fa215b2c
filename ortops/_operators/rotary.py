"""`Rotary`: signature and standard form. docs/onnx.md describes each field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ortops._operators.signature import Signature

if TYPE_CHECKING:
    from onnx_ir import Value

    from ortops._operators.builder import Builder

_END = 2**62


def _joined(g: Builder, first: Value, second: Value, interleaved: Any) -> Value:
    """The channels of pairs whose members are given apart."""

    def alternating() -> Value:
        pairs = g.Concat(g.Unsqueeze(first, [-1]), g.Unsqueeze(second, [-1]), axis=-1)
        shape = g.Concat(g.Shape(first, end=-1), g.Mul(g.Shape(first, start=-1), 2), axis=0)
        return g.Reshape(pairs, shape, allowzero=1)

    return g.choose(interleaved, alternating, lambda: g.Concat(first, second, axis=-1))


def _standard(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    x, interleaved = inputs["input"], attributes["interleaved"]

    def per_channel(table: Value) -> Value:
        return g.choose(attributes["half_tables"], lambda: _joined(g, table, table, interleaved), lambda: table)

    cos, sin = per_channel(inputs["cos"]), per_channel(inputs["sin"])
    end = g.Shape(cos, start=-1)
    half = g.Div(end, 2)
    first = g.choose(interleaved, lambda: g.Slice(x, [0], end, [3], [2]), lambda: g.Slice(x, [0], half, [3]))
    second = g.choose(interleaved, lambda: g.Slice(x, [1], end, [3], [2]), lambda: g.Slice(x, half, end, [3]))
    turned = g.Add(g.Mul(g.Slice(x, [0], end, [3]), cos), g.Mul(_joined(g, g.Neg(second), first, interleaved), sin))
    return [g.Concat(turned, g.Slice(x, end, [_END], [3]), axis=3)]


ROTARY = Signature(
    "Rotary",
    inputs=("input", "cos", "sin"),
    outputs=("output",),
    attributes={"interleaved": 0, "half_tables": 0},
    standard=_standard,
)
