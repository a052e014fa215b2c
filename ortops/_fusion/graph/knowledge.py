"""Holds what is known about the values of a model, and answers questions about it. `facts` fills it in."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.graph.assumptions import Equality
from ortops._fusion.graph.dims import Dim, Shape, static, symbols_of
from ortops._fusion.graph.nodes import attribute, optional_input, stored_tensor
from ortops._fusion.graph.symbols import Symbols

# Elements are followed only in tensors of at most this many: shapes, axes and scales.
_SMALL = 64
_MOST_DESCRIBED = 6
# Some converters give one of these names to every size that they do not know.
_PLACEHOLDERS = (None, "", "?", "-1", "None")


@dataclass(frozen=True, slots=True)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # Of the value's own type if every element is a number. Otherwise of `Dim`s, with None for an unknown element.
    content: NDArray[Any] | None = None


class Place(NamedTuple):
    """Where a run can read a size: from the shape of `value`, or with `is_element` from `value` itself."""

    value: ir.Value
    position: int
    is_element: bool = False


class Knowledge:
    """The facts that have been found so far. A value without one is what the model declares."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._known: dict[ir.Value, Fact] = {}
        self.symbols = Symbols()
        self._calls: list[ir.Node] = []
        self._places: dict[Dim, dict[object, Place]] = {}
        self._held: dict[ir.Value, list[Dim]] = {}
        self._assumed: dict[ir.Value, frozenset[Equality]] = {}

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
        """A size that is no polynomial in others. The same key gives the same symbol, and no key gives a new one."""
        return self.symbols.get(key)

    def element(self, value: ir.Value, index: int) -> Dim:
        """The size that one element of `value` asks for. It is another in each call of a function."""
        size = self.unknown("element", *self._calls, value, index)
        self._note_place(size, Place(value, index, is_element=True))
        return size

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(map(self.symbols.broadcast, columns))

    def likely(self, size: Dim) -> Dim:
        """The size in a run where all sizes that meet are equal. To rely on that, a rule must `require` it."""
        return self.symbols.likely(size)

    def are_likely_equal(self, a: Sequence[Dim] | None, b: Sequence[Dim] | None) -> bool:
        return a is not None and b is not None and list(map(self.likely, a)) == list(map(self.likely, b))

    def share_a_name(self, a: Dim, b: Dim) -> bool:
        """Whether two sizes are axes of inputs that the model's author has called the same."""
        places = [self.place_of(size, self._model.graph) for size in (a, b)]
        shapes = [(p.value.shape, p.position) for p in places if p and p.value.is_graph_input() and not p.is_element]
        names = [getattr(shape[axis], "value", None) for shape, axis in shapes if shape is not None]
        return len(names) == 2 and names[0] == names[1] not in _PLACEHOLDERS

    def assume(self, value: ir.Value, equality: Equality) -> None:
        """Note that the facts of `value`, and of all that follows from it, hold only with this equality."""
        self._assumed[value] = self.assumptions(value) | {equality}

    def assumptions(self, value: ir.Value) -> frozenset[Equality]:
        return self._assumed.get(value, frozenset())

    def place_of(self, symbol: Dim, graph: object) -> Place | None:
        """The first tensor that tells a symbol's value, among those that the nodes of `graph` can read."""
        places = self._places.get(symbol, {})
        return places.get(self._model.graph) or places.get(graph)

    def is_measurable(self, size: Dim, graph: object, given: Container[Dim] = ()) -> bool:
        """Whether nodes in `graph` can compute a size, if they have those that are `given`."""
        return all(self.place_of(symbol, graph) for symbol in self._roots([size], given))

    def describe(self, sizes: Iterable[Dim], graph: object) -> str:
        """The first few axes on which some sizes depend, for a person."""
        places = (self.place_of(symbol, graph) for symbol in self._roots(sizes))
        words = [f"{'element' if p.is_element else 'axis'} {p.position} of {p.value.name}" for p in places if p]
        return ", ".join(words[:_MOST_DESCRIBED])

    def _roots(self, sizes: Iterable[Dim], given: Container[Dim] = ()) -> list[Dim]:
        """The symbols without a formula that some sizes come down to."""
        waiting, seen = list(sizes), {}
        for size in waiting:
            for symbol in () if size in given else symbols_of(size):
                if symbol not in seen and symbol not in given:
                    formula = seen[symbol] = self.symbols.formula(symbol)
                    waiting += formula.args if formula else ()
        return [symbol for symbol, formula in seen.items() if formula is None]

    def _note_place(self, size: Dim, place: Place) -> None:
        graph = place.value.graph
        if graph is not None and self._places.setdefault(size, {}).setdefault(graph, place) is place:
            self._held.setdefault(place.value, []).append(size)

    def _set(self, value: ir.Value, fact: Fact) -> None:
        self._known[value] = fact
        for axis, size in enumerate(fact.shape or ()):
            if not isinstance(size, int):
                self._note_place(size, Place(value, axis))

    def opset(self, node: ir.Node) -> int:
        return node.version or self._model.opset_imports.get(node.domain, 1)

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Note that `new` holds what `old` does."""
        self._known[new], self._assumed[new] = self._fact(old), self.assumptions(old)
        # Reading a size from `old` would keep it alive.
        for size in self._held.pop(old, ()):
            self._note_place(size, self._places[size].pop(old.graph)._replace(value=new))

    def declare(self, value: ir.Value) -> None:
        """Write what is known of the type and shape of `value` into the model, where it has none."""
        shape, dtype = self.shape(value), self.dtype(value)
        if value.type is None and dtype is not None:
            value.dtype = dtype
        if value.shape is None and value.type is not None and shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])

    def _fact(self, value: ir.Value) -> Fact:
        if value not in self._known:
            self._set(value, self._declared(value))
        return self._known[value]

    def _declared(self, value: ir.Value) -> Fact:
        if (tensor := stored_tensor(value)) is not None:
            return Fact(tensor.dtype, tuple(tensor.shape.numpy()))
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return Fact(value.dtype)
        sizes = (
            size if isinstance(size, int) and size >= 0 else self.unknown("axis", *self._calls, value, axis)
            for axis, size in enumerate(value.shape)
        )
        return Fact(value.dtype, tuple(sizes))


def is_followed(shape: tuple[int, ...] | None, dtype: ir.DataType | None) -> TypeGuard[tuple[int, ...]]:
    """Text is not: NumPy holds it as objects, which here are sizes."""
    return shape is not None and math.prod(shape) <= _SMALL and dtype != ir.DataType.STRING
