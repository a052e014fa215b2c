"""The operators with stored weights: signatures and standard forms. docs/onnx.md describes each field.

The standard forms multiply in float32 by what the stored weight stands for. They do not round the activations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops._operators.builder import Builder, constant_of, is_reference
from ortops._operators.norm import EPSILON, NO_SCALE, NORM_NEUTRAL, plus, standard_norm
from ortops._operators.signature import NO_BIAS, Signature
from ortops._operators.weights import standard_rows, unpack

_Named = Mapping[str, Any]
_ALL = 2**62


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    SILU = 4
    QUICK_GELU = 5
    TANH = 6


QUICK_GELU_SLOPE, GELU_CUBIC = 1.702, 0.044715


def _gelu_tanh(g: Builder, x: ir.Value) -> ir.Value:
    inner = g.Mul(g.Add(x, g.Mul(g.Mul(g.Mul(x, x), x), GELU_CUBIC)), math.sqrt(2 / math.pi))
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


_ACTIVATIONS: dict[Activation, Callable[[Builder, ir.Value], ir.Value]] = {
    Activation.GELU: lambda g, x: g.Mul(g.Mul(x, 0.5), g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)),
    Activation.SILU: lambda g, x: g.Mul(x, g.Sigmoid(x)),
    Activation.RELU: lambda g, x: g.Relu(x),
    Activation.GELU_TANH: _gelu_tanh,
    Activation.QUICK_GELU: lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, QUICK_GELU_SLOPE))),
    Activation.TANH: lambda g, x: g.Tanh(x),
}


def _activate(g: Builder, x: ir.Value, activation: Any) -> ir.Value:
    def one_of(first: Activation, *rest: Activation) -> ir.Value:
        if not rest:
            return _ACTIVATIONS[first](g, x)
        return g.choose(g.equals(activation, first), lambda: one_of(first), lambda: one_of(*rest))

    if not is_reference(activation) and activation not in list(Activation):
        raise ValueError(f"activation must be 0 to {max(Activation):d}, got {activation}")
    return g.choose(activation, lambda: one_of(*_ACTIVATIONS), lambda: x)


def _weight(g: Builder, stored: ir.Value, scale: ir.Value | None, depth: Any, columns: Any, rows: bool) -> ir.Value:
    """The float32 weight [K, N], or [N, K] for `rows`: a plain constant if it can be, unpacked when it is written."""
    tensor = None if stored.is_graph_input() else ir.convenience.get_const_tensor(stored)
    factors = NO_SCALE if scale is None else constant_of(scale)
    if tensor is None or factors is None or is_reference(depth):
        weight = standard_rows(g, stored, scale, depth, columns)
        return weight if rows else g.Transpose(weight, perm=(1, 0))
    panels, groups, panel, group = tensor.shape.numpy()
    if not (0 <= depth <= groups * group and 0 <= columns <= panels * panel and factors.size in (1, columns)):
        raise ValueError(f"a stored weight {tensor.shape} with {factors.size} scales is not {depth} by {columns}")

    def read() -> ir.TensorProtocol:
        weight = unpack(tensor.numpy(), factors, depth, columns)
        return ir.tensor(np.ascontiguousarray(weight.T if rows else weight))

    shape = ir.Shape((columns, depth) if rows else (depth, columns))
    return g.Constant(value=ir.LazyTensor(read, ir.DataType.FLOAT, shape))


def _product(g: Builder, x: ir.Value, inputs: _Named, prefix: str, depth: Any, columns: Any) -> ir.Value:
    weight = _weight(g, inputs[f"{prefix}weight"], inputs[f"{prefix}scale"], depth, columns, rows=False)
    return plus(g, g.MatMul(x, weight), inputs[f"{prefix}bias"])


def _count(g: Builder, shape: Any) -> Any:
    return g.ReduceProd(shape, keepdims=0) if is_reference(shape) else math.prod(shape)


def _with_last_axes(g: Builder, x: ir.Value, old_axes: Any, shape: Any) -> ir.Value:
    """`x` with its last `old_axes` axes reshaped."""
    if isinstance(old_axes, int) and not is_reference(shape) and old_axes == len(shape) == 1:
        return x
    leading = g.Slice(g.Shape(x), [0], g.Reshape(g.Neg(old_axes), [1]))
    return g.Reshape(x, g.Concat(leading, shape, axis=0), allowzero=1)


def _flattened(g: Builder, x: ir.Value, axes: Any, count: Any) -> ir.Value:
    if isinstance(axes, int):
        return _with_last_axes(g, x, axes, [count])
    return _with_last_axes(g, x, g.value(axes), g.Reshape(count, [1]))


def _norm_if(g: Builder, first: bool, attributes: _Named, inputs: _Named, x: ir.Value) -> ir.Value:
    """The node's norm, if it stands on this side of the products."""
    kind, side = attributes["norm"], attributes.get("norm_first", 1)
    gain, shift = inputs["gain"], inputs["shift"]
    if not is_reference(kind):
        return standard_norm(g, x, gain, shift, attributes) if kind and bool(side) == first else x
    is_here = g.And(g.Cast(kind, to=ir.DataType.BOOL), g.Equal(g.Cast(side, to=ir.DataType.BOOL), first))
    # Shapes are checked in a branch that is not taken, where the gain may have the other side's width.
    gain, shift = (g.Slice(g.Reshape(value, [-1]), [0], g.Where(is_here, [_ALL], [1])) for value in (gain, shift))
    return g.choose(is_here, lambda: standard_norm(g, x, gain, shift, attributes), lambda: x)


def _linear(g: Builder, inputs: _Named, attributes: _Named) -> list[ir.Value]:
    depth, shape = attributes["depth"], attributes["shape"]
    columns = _count(g, shape)
    x = _norm_if(g, True, attributes, inputs, _flattened(g, inputs["input"], attributes["input_axes"], depth))
    y = _activate(g, _product(g, x, inputs, "", depth, columns), attributes["activation"])
    y = plus(g, _with_last_axes(g, y, 1, shape), inputs["residual"])
    if not is_reference(shape) and (not attributes["norm"] or attributes["norm_first"]):
        return [y]
    y = _flattened(g, y, g.Size(shape) if is_reference(shape) else len(shape), columns)
    return [_with_last_axes(g, _norm_if(g, False, attributes, inputs, y), 1, shape)]


def _query_key_value(g: Builder, inputs: _Named, attributes: _Named) -> list[ir.Value]:
    x = _norm_if(g, True, attributes, inputs, inputs["input"])
    shapes = {name: attributes[f"{name}_shape"] for name in QUERY_KEY_VALUE.outputs}
    return [
        _with_last_axes(g, _product(g, x, inputs, f"{name}_", attributes["depth"], _count(g, shape)), 1, shape)
        for name, shape in shapes.items()
    ]


def _feed_forward(g: Builder, inputs: _Named, attributes: _Named) -> list[ir.Value]:
    depth, hidden, width = (attributes[name] for name in ("depth", "hidden", "width"))
    x = _norm_if(g, True, attributes, inputs, inputs["input"])
    middle = _product(g, x, inputs, "up_", depth, hidden)
    if "gate_weight" in inputs:
        middle = g.Mul(_activate(g, _product(g, x, inputs, "gate_", depth, hidden), attributes["activation"]), middle)
    else:
        middle = _activate(g, middle, attributes["activation"])
    y = plus(g, _product(g, middle, inputs, "down_", hidden, width), inputs["residual"])
    return [_norm_if(g, False, attributes, inputs, y)]


def _embedding(g: Builder, inputs: _Named, attributes: _Named) -> list[ir.Value]:
    table = _weight(g, inputs["table"], inputs["scale"], attributes["width"], attributes["count"], rows=True)
    return [plus(g, g.Gather(table, inputs["indices"]), inputs["residual"])]


def _layer(
    name: str,
    prefixes: tuple[str, ...],
    attributes: _Named,
    standard: Callable[..., list[ir.Value]],
    outputs: tuple[str, ...] = ("output",),
) -> Signature:
    products = (f"{prefix}{part}" for prefix in prefixes for part in ("weight", "scale", "bias"))
    rest = {"residual": NO_BIAS, **NORM_NEUTRAL} if len(outputs) == 1 else NORM_NEUTRAL
    neutral = {f"{prefix}{n}": array for prefix in prefixes for n, array in (("scale", NO_SCALE), ("bias", NO_BIAS))}
    return Signature(name, ("input", *products, *rest), outputs, attributes, neutral | rest, standard)


_AROUND = {"activation": 0, "norm": 0, "norm_first": 0, "epsilon": EPSILON}
_BLOCK = {"depth": 0, "hidden": 0, "width": 0, **_AROUND}

LINEAR = _layer("Linear", ("",), {"depth": 0, "input_axes": 1, "shape": (0,), **_AROUND}, _linear)
QUERY_KEY_VALUE = _layer(
    "QueryKeyValue",
    ("query_", "key_", "value_"),
    {"depth": 0, "query_shape": (0,), "key_shape": (0,), "value_shape": (0,), "norm": 0, "epsilon": EPSILON},
    _query_key_value,
    outputs=("query", "key", "value"),
)
FEED_FORWARD = _layer("FeedForward", ("up_", "down_"), _BLOCK, _feed_forward)
GATED_FEED_FORWARD = _layer("GatedFeedForward", ("gate_", "up_", "down_"), _BLOCK, _feed_forward)
EMBEDDING = Signature(
    "Embedding",
    inputs=("indices", "table", "scale", "residual"),
    outputs=("output",),
    attributes={"count": 0, "width": 0},
    neutral={"scale": NO_SCALE, "residual": NO_BIAS},
    standard=_embedding,
)
