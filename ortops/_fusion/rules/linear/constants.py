"""Tensors that are the same in every run, however the graph derives them from stored ones. They are read on demand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._files.tensors import bytes_of
from ortops._fusion.graph import folding, views
from ortops._fusion.graph.dims import static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import FLOATS, RESHAPES, attribute, op_of, operand, operands, stored_tensor
from ortops._fusion.graph.shape_rules import permutation
from ortops._fusion.rules.linear.channels import CUTS, cuts_of, source_of

BYTES = frozenset({ir.DataType.INT8, ir.DataType.UINT8})
_READABLE = FLOATS | BYTES | {ir.DataType.INT32, ir.DataType.DOUBLE}
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Cast", "CastLike"})
_LONGEST_CHAIN = 8


@dataclass(frozen=True, eq=False)
class Constant:
    read: Callable[[], NDArray[Any]]
    shape: tuple[int, ...]
    # Equal origins have equal numbers, once one of them is transposed if only it `is_flipped`.
    origin: Hashable
    is_flipped: bool = False
    # Whether the file keeps it in 8 bits.
    is_quantized: bool = False

    def transposed(self) -> Constant:
        return replace(self, read=lambda: self.read().T, shape=self.shape[::-1], is_flipped=not self.is_flipped)

    def reshaped(self, shape: tuple[int, ...]) -> Constant:
        return replace(self, read=lambda: self.read().reshape(shape), shape=shape, origin=(self.origin, shape))


def constant(facts: Facts, value: ir.Value | None, steps: int = _LONGEST_CHAIN) -> Constant | None:
    if value is None or not steps:
        return None
    shape, dtype, node = static(facts.shape(value)), facts.dtype(value), value.producer()
    if shape is None or dtype not in _READABLE:
        return None
    if (tensor := stored_tensor(value)) is not None:
        return Constant(functools.partial(read_tensor, tensor), shape, value, is_quantized=dtype in BYTES)
    if (small := facts.constant(value)) is not None:
        return Constant(lambda: small, shape, value)
    op = op_of(node)
    if node is None or op not in {*_ARITHMETIC, *RESHAPES, *CUTS, "Transpose", "Concat", "DequantizeLinear"}:
        return None
    is_unary = op not in ("Add", "Sub", "Mul", "Div", "Concat", "DequantizeLinear")
    parts = []
    for given in [source_of(value)] if is_unary else operands(node):
        if (part := constant(facts, given, steps - 1)) is None:
            return None
        parts.append(part)
    if op == "Identity" or (views.is_float_cast(facts, node) and dtype == ir.DataType.FLOAT):
        return parts[0]
    if op == "Transpose" and permutation(node, len(shape)) == (1, 0):
        return parts[0].transposed()
    compute = _computation(facts, node, value, shape, dtype)
    if compute is None:
        return None
    is_quantized = any(part.is_quantized for part in parts)
    return Constant(lambda: compute(*(part.read() for part in parts)), shape, value, is_quantized=is_quantized)


def _computation(
    facts: Facts, node: ir.Node, value: ir.Value, shape: tuple[int, ...], dtype: ir.DataType
) -> Callable[..., NDArray[Any]] | None:
    op = op_of(node)
    if op in RESHAPES:
        return lambda array: array.reshape(shape)
    if op == "Transpose":
        return functools.partial(np.transpose, axes=permutation(node, len(shape)))
    if op == "Concat":
        axis = attribute(node, "axis")
        return lambda *arrays: np.concatenate(arrays, axis)
    if op == "DequantizeLinear":
        return None if attribute(node, "block_size") else functools.partial(dequantized, attribute(node, "axis", 1))
    if op in _ARITHMETIC:
        return lambda *arrays: folding.evaluate(
            op.removesuffix("Like"), [a.astype(dtype.numpy()) for a in arrays], dtype
        )
    picks = cuts_of(facts, value)
    return None if picks is None else lambda array: functools.reduce(lambda a, i: a.take(picks[i], i), picks, array)


def dequantized(axis: int, array: NDArray[Any], scale: NDArray[Any], zero: Any = 0) -> NDArray[np.float32]:
    """The scale and the zero point are one number, or one for each index along `axis`."""
    along = [-1 if np.size(scale) + np.size(zero) > 2 and i == axis % array.ndim else 1 for i in range(array.ndim)]
    result = array.astype(np.float32)
    result -= np.reshape(zero, along)
    result *= scale.astype(np.float32).reshape(along)
    return result


def read_tensor(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """Without a memory map, which would stay open and count as used memory."""
    stored = np.frombuffer(bytes_of(tensor), tensor.dtype.numpy().newbyteorder("<"))
    return stored.reshape(tensor.shape.numpy())


def vector(facts: Facts, value: ir.Value | None, width: int, rank: int) -> NDArray[np.float32] | None:
    """A constant that varies at most along the last axis of a tensor of this rank, with one number per channel."""
    found = constant(facts, value)
    if found is None or len(found.shape) > rank or found.shape[-1:] not in ((), (1,), (width,)):
        return None
    if any(size != 1 for size in found.shape[:-1]):
        return None
    return np.broadcast_to(found.read().astype(np.float32).reshape(-1), (width,)).copy()


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def fixed_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on no input. An engine computes them once, when it loads the model."""
    fixed = {value for one in (graph, *graph.subgraphs()) for value in one.initializers.values()}
    fixed = {value for value in fixed if not value.is_graph_input()}
    for node in graph.all_nodes():
        is_plain = not node.domain and not any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if is_plain and fixed.issuperset(operands(node)):
            fixed.update(node.outputs)
    return fixed
