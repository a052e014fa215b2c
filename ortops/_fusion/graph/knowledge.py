"""Holds what is known about the values of a model, and answers questions about it. `facts` fills it in."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.graph.dims import Dim, Shape, static, symbol
from ortops._fusion.graph.nodes import attribute, optional_input, stored_tensor

# Elements are followed only in tensors of at most this many: shapes, axes and scales.
_SMALL = 64


@dataclass(frozen=True, slots=True)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # Of the value's own type if every element is a number. Otherwise of `Dim`s, with None for an unknown element.
    content: NDArray[Any] | None = None


class Knowledge:
    """The facts that have been found so far. A value without one is what the model declares."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._known: dict[ir.Value, Fact] = {}
        self._symbols: dict[Hashable, Dim] = {}
        self._calls: list[ir.Node] = []

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._fact(value).dtype

    def shape(self, value: ir.Value) -> Shape | None:
        """None if not even the rank is known."""
        return self._fact(value).shape

    def content(self, value: ir.Value | None) -> NDArray[Any] | None:
        """The elements of a small tensor, as far as they are known."""
        if value is None:
            return None
        fact = self._fact(value)
        shape = static(fact.shape)
        if fact.content is not None or not is_followed(shape, fact.dtype):
            return fact.content
        if (tensor := stored_tensor(value)) is not None:
            self._known[value] = replace(fact, content=np.array(tensor.numpy()))
            return self._known[value].content
        return np.full(shape, None) if fact.dtype in (ir.DataType.INT64, ir.DataType.INT32) else None

    def constant(self, value: ir.Value | None) -> NDArray[Any] | None:
        """The elements of a small tensor that is the same in every run, whether stored or computed."""
        content = self.content(value)
        return None if content is None or content.dtype == object else content

    def scalar(self, value: ir.Value | None) -> float | None:
        """The one element of a constant."""
        array = self.constant(value)
        return float(array.item()) if array is not None and array.size == 1 else None

    def sizes(self, value: ir.Value | None) -> list[Dim | None] | None:
        """The elements of a small integer tensor, with None for those that are unknown."""
        content = self.content(value)
        return None if content is None else list(content.ravel().tolist())

    def integers(self, node: ir.Node, index: int, name: str = "") -> tuple[int, ...] | None:
        """A constant argument that older opsets pass as the attribute `name`. Empty if absent, None if unknown."""
        value = optional_input(node, index)
        return tuple(attribute(node, name, ())) if value is None else static(self.sizes(value))

    def unknown(self, *key: Hashable) -> Dim:
        """A size that has no formula. The same key gives the same symbol, and no key gives a new one."""
        return self._symbols.setdefault(key or object(), symbol(f"{len(self._symbols)}"))

    def local_unknown(self, *key: Hashable) -> Dim:
        """As `unknown`, for a key that means something else in each call of a function."""
        return self.unknown(*self._calls, *key)

    def opset(self, node: ir.Node) -> int:
        return node.version or self._model.opset_imports.get(node.domain, 1)

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Note that `new` holds what `old` does."""
        self._known[new] = self._fact(old)

    def declare(self, value: ir.Value) -> None:
        """Write what is known of the type and shape of `value` into the model, where it has none."""
        shape, dtype = self.shape(value), self.dtype(value)
        if value.type is None and dtype is not None:
            value.dtype = dtype
        if value.shape is None and value.type is not None and shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])

    def _fact(self, value: ir.Value) -> Fact:
        if value not in self._known:
            self._known[value] = self._declared(value)
        return self._known[value]

    def _declared(self, value: ir.Value) -> Fact:
        if (tensor := stored_tensor(value)) is not None:
            return Fact(tensor.dtype, tuple(tensor.shape.numpy()))
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return Fact(value.dtype)
        return Fact(value.dtype, tuple(self._declared_size(size) for size in value.shape))

    def _declared_size(self, size: int | ir.SymbolicDim) -> Dim:
        if isinstance(size, int):
            return size if size >= 0 else self.unknown()
        # Some converters write a placeholder for every size that they do not know.
        return self.unknown() if size.value in (None, "", "?", "-1", "None") else self.local_unknown(size.value)


def is_followed(shape: tuple[int, ...] | None, dtype: ir.DataType | None) -> TypeGuard[tuple[int, ...]]:
    """Text is not: NumPy holds it as objects, which here are sizes."""
    return shape is not None and math.prod(shape) <= _SMALL and dtype != ir.DataType.STRING
