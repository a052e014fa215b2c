"""Finds tensors whose elements are a linear function of their position: `Range`, and what is made of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortops._fusion.graph import folding, views
from ortops._fusion.graph.dims import Dim, Shape, at_most, is_never_one, is_plausible, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import COMPARISONS, attribute, op_of, operand, operands, stored_tensor
from ortops._fusion.graph.shape_rules import slice_bounds

# Masks are built in few steps. A longer trail leads into the network itself.
MAX_DEPTH = 96
# These hold every position that a sequence can have.
_EXACT = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_LARGEST_POSITION = 2**24
_LARGEST_STORED = 2**20


class Ramp(NamedTuple):
    """The element at `index` is `start + sum(step * index)`. A bool counts as 0 or 1, and only if it is uniform."""

    start: Dim
    steps: tuple[Dim, ...]

    @property
    def is_uniform(self) -> bool:
        return all(step == 0 for step in self.steps)

    def plus(self, other: Ramp, times: Dim = 1) -> Ramp:
        steps = tuple(a + b * times for a, b in zip(self.steps, other.steps, strict=True))
        return Ramp(self.start + other.start * times, steps)

    def extent(self, shape: Shape) -> tuple[Dim, Dim] | None:
        """The smallest and the largest element."""
        low = high = self.start
        for step, size in zip(self.steps, shape, strict=True):
            if at_most(0, step):
                high = high + step * (size - 1)
            elif at_most(step, 0):
                low = low + step * (size - 1)
            else:
                return None
        return low, high


def _uniform(value: Dim, rank: int) -> Ramp:
    return Ramp(value, (0,) * rank)


class Ramps:
    """The ramps of one model, worked out on demand."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[ir.Value, Ramp | None] = {}

    def of(self, value: ir.Value, depth: int = 0) -> Ramp | None:
        shape = self._facts.shape(value)
        if shape is None or depth > MAX_DEPTH or self._facts.dtype(value) not in (*_EXACT, ir.DataType.BOOL):
            return None
        if value not in self._known:
            ramp = self._stored(value, shape) or self._computed(value.producer(), shape, depth + 1)
            if ramp is not None and all(map(is_plausible, (ramp.start, *ramp.steps))):
                steps = tuple(0 if n == 1 else s for s, n in zip(ramp.steps, shape, strict=True))
                self._known[value] = Ramp(ramp.start, steps)
            else:
                self._known[value] = None
        return self._known[value]

    def overwrites_all(self, scatter: ir.Node) -> bool:
        """Whether a `ScatterND` just gives its updates, as `x[:, :n] = updates` does where `n` is the whole length."""
        indices = operand(scatter, 1)
        shape, data, joined = self._facts.shape(indices), self._facts.shape(operand(scatter)), indices.producer()
        if not shape or data is None or attribute(scatter, "reduction", "none") != "none":
            return False
        rank = len(shape) - 1
        is_joined = joined is not None and op_of(joined) == "Concat" and attribute(joined, "axis") in (-1, rank)
        pieces = operands(joined) if joined is not None and is_joined else [indices]
        if shape != (*data[:rank], rank) or any(self._facts.shape(piece) != (*data[:rank], 1) for piece in pieces):
            return False
        counters = [Ramp(0, tuple(int(i == axis and n != 1) for i, n in enumerate(shape))) for axis in range(rank)]
        return [self.of(piece) for piece in pieces] == counters

    def _stored(self, value: ir.Value, shape: Shape) -> Ramp | None:
        sizes, array = static(shape), self._facts.content(value)
        if sizes is None or not 0 < math.prod(sizes) <= _LARGEST_STORED:
            return None
        if array is not None and array.dtype == object and array.size == 1:
            return None if array.item() is None else _uniform(array.item(), len(shape))
        if array is None and (tensor := stored_tensor(value)) is not None:
            array = tensor.numpy()
        if array is None or array.dtype == object or not abs(float(array.flat[0])) <= _LARGEST_POSITION:
            return None
        start = int(array.flat[0])
        seconds = [float(array.take(min(1, size - 1), axis).flat[0]) for axis, size in enumerate(sizes)]
        steps = [int(second) - start if abs(second) <= _LARGEST_POSITION else 0 for second in seconds]
        if array.dtype == bool and any(steps):
            return None
        expected = start + sum(step * index for step, index in zip(steps, np.indices(sizes, sparse=True), strict=True))
        return Ramp(start, tuple(steps)) if np.all(array == expected) else None

    def _computed(self, node: ir.Node | None, shape: Shape, depth: int) -> Ramp | None:
        op, rank = op_of(node), len(shape)
        if node is None or not node.inputs or node.domain:
            return None
        if op == "ConstantOfShape":
            fill = float(attribute(node, "value").numpy().item()) if "value" in node.attributes else 0.0
            return _uniform(int(fill), rank) if fill.is_integer() and abs(fill) <= _LARGEST_POSITION else None
        if op == "Range":
            start, step = self.of(operand(node, 0), depth), self.of(operand(node, 2), depth)
            return start and step and Ramp(start.start, (step.start,))
        if op in ("Add", "Sub", "Mul", "Neg", "Not", "And", "Cast", "Expand", *COMPARISONS):
            values = operands(node)[: 1 if op == "Expand" else 2]
            ramps = self._broadcast(values, rank, depth)
            if ramps is not None and not all(self._keeps_length(value, shape) for value in values):
                return None
            return None if ramps is None else self._elementwise(node, ramps, shape)
        if op == "Concat":
            return self._joined(node, rank, depth)
        if op not in ("Slice", "CumSum", "Gather", "GatherND", "Tile") and not views.moves_elements(self._facts, node):
            return None
        data, before = self.of(operand(node), depth), self._facts.shape(operand(node))
        if data is None or before is None:
            return None
        if data.is_uniform:
            return _uniform(data.start, rank) if op != "CumSum" or data.start == 0 else None
        if op == "Tile":
            return data if all(s == 0 or a == b for s, a, b in zip(data.steps, before, shape, strict=True)) else None
        if op == "Slice":
            return self._sliced(node, data)
        if op == "GatherND":
            return self._gathered(node, data, rank, depth)
        view = views.forward(self._facts, node, views.named(map(str, range(len(before))), before))
        if view is None or any(len(parts) > 1 for parts in view):
            return None
        return Ramp(data.start, tuple(data.steps[int(p[0].role)] * p[0].stride if p else 0 for p in view))

    def _keeps_length(self, value: ir.Value, shape: Shape) -> bool:
        """Whether no axis along which a ramp rises could be 1 long, and be levelled by a broadcast to `shape`."""
        ramp, own = self._known[value], self._facts.shape(value) or ()
        assert ramp is not None
        axes = zip(ramp.steps, own, shape[len(shape) - len(own) :], strict=True)
        return all(step == 0 or size == whole or is_never_one(size) for step, size, whole in axes)

    def _broadcast(self, values: Sequence[ir.Value], rank: int, depth: int) -> list[Ramp] | None:
        ramps = []
        for value in values:
            if (ramp := self.of(value, depth)) is None:
                return None
            ramps.append(Ramp(ramp.start, (0,) * (rank - len(ramp.steps)) + ramp.steps))
        return ramps

    def _elementwise(self, node: ir.Node, ramps: list[Ramp], shape: Shape) -> Ramp | None:
        op, a, b, zero = op_of(node), ramps[0], ramps[-1], _uniform(0, len(shape))
        if op == "Cast" and attribute(node, "to") == ir.DataType.BOOL:
            return _uniform(int(a.start != 0), len(shape)) if a.is_uniform and isinstance(a.start, int) else None
        if op in COMPARISONS:
            extent = a.plus(b, -1).extent(shape)
            result = None if extent is None else folding.compare(op, *extent)
            return None if result is None else _uniform(int(result), len(shape))
        if op in ("Mul", "And"):
            return zero.plus(a, b.start) if b.is_uniform else zero.plus(b, a.start) if a.is_uniform else None
        if op in ("Neg", "Not"):
            return _uniform(int(op == "Not"), len(shape)).plus(a, -1)
        return a.plus(b, 1 if op == "Add" else -1) if op in ("Add", "Sub") else a

    def _sliced(self, node: ir.Node, data: Ramp) -> Ramp | None:
        start, cuts = data.start, slice_bounds(self._facts, node)
        if cuts is None:
            return None
        for axis, bounds in cuts.items():
            if data.steps[axis] != 0:
                if bounds is None or not at_most(-1, bounds[0]):
                    return None
                start = start + data.steps[axis] * bounds[0]
        return Ramp(start, data.steps)

    def _joined(self, node: ir.Node, rank: int, depth: int) -> Ramp | None:
        """A `Concat` of pieces that continue each other."""
        pieces, axis = self._broadcast(operands(node), rank, depth), attribute(node, "axis")
        if pieces is None:
            return None
        step = next((piece.steps[axis] for piece in pieces if piece.steps[axis] != 0), 0)
        whole = list(pieces[0].steps)
        whole[axis] = step
        start = pieces[0].start
        for piece, value in zip(pieces, operands(node), strict=True):
            shape = self._facts.shape(value) or ()
            if len(shape) != rank or piece.start != start:
                return None
            if any(a != b and size != 1 for a, b, size in zip(piece.steps, whole, shape, strict=True)):
                return None
            start = start + step * shape[axis]
        return Ramp(pieces[0].start, tuple(whole))

    def _gathered(self, node: ir.Node, data: Ramp, rank: int, depth: int) -> Ramp | None:
        """`data[a, b]`, which is exported as a `GatherND` by the two indices side by side."""
        joined = operand(node, 1).producer()
        if joined is None or op_of(joined) != "Concat" or attribute(joined, "axis") not in (-1, rank):
            return None
        indices = self._broadcast(operands(joined), rank + 1, depth)
        if indices is None or attribute(node, "batch_dims", 0) or len(indices) != len(data.steps):
            return None
        result = _uniform(data.start, rank + 1)
        for index, step, value in zip(indices, data.steps, operands(joined), strict=True):
            if (self._facts.shape(value) or ())[-1:] != (1,) or not all(
                at_most(0, n) for n in (index.start, *index.steps)
            ):
                return None
            result = result.plus(index, step)
        return Ramp(result.start, result.steps[:-1])
