"""Writes the nodes that compute a symbolic size at run time, and those that check it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from ortops._fusion.graph import dims
from ortops._fusion.graph.assumptions import Equality
from ortops._fusion.graph.dims import Dim
from ortops._fusion.graph.knowledge import Knowledge
from ortops._fusion.graph.symbols import BROADCAST, FLOOR_DIVISION, SLICE, Formula
from ortops._operators.builder import Builder, constant_of
from ortops._operators.signature import DOMAIN

# How the name of a check begins. ONNX Runtime's error quotes the name, so the rest of it says what is wrong.
CHECK = f"{DOMAIN} check: "
# What `lower` writes for our domain in the names that `fuse` gave.
LOWERED = "lowered"


class Meter:
    """Sizes as vectors of one element, for one graph. Each is computed once."""

    def __init__(self, g: Builder, facts: Knowledge, graph: ir.Graph, near: Iterable[ir.Value] = ()) -> None:
        self._g, self._facts, self._graph = g, facts, graph
        self._values: dict[Dim, ir.Value] = {}
        self._near: dict[Dim, tuple[ir.Value, int]] = {}
        for value in near:
            for axis, size in enumerate(facts.shape(value) or ()):
                if not isinstance(size, int):
                    self._near.setdefault(size, (value, axis))

    def can_tell(self, size: Dim) -> bool:
        return self._near_multiple(size) is not None or self._facts.is_measurable(size, self._graph, self._near)

    def vector(self, sizes: Sequence[Dim]) -> ir.Value:
        return self._g.Concat(*map(self.size, sizes), axis=0) if len(sizes) > 1 else self.size(sizes[0])

    def size(self, size: Dim) -> ir.Value:
        if size not in self._values:
            self._values[size] = self._compute(size)
        return self._values[size]

    def _near_multiple(self, size: Dim) -> tuple[Dim, int] | None:
        pairs = ((known, dims.quotient(known, size)) for known in self._near)
        return next(((known, times) for known, times in pairs if isinstance(times, int) and times > 0), None)

    def _compute(self, size: Dim) -> ir.Value:
        g = self._g
        if isinstance(size, int):
            return g.value([size])
        if size in self._near:
            value, axis = self._near[size]
            return g.Shape(value, start=axis, end=axis + 1)
        if (multiple := self._near_multiple(size)) is not None:
            return g.Div(self.size(multiple[0]), multiple[1])
        summands = dims.summands(size)
        if len(summands) > 1:
            return functools.reduce(g.Add, map(self.size, summands))
        if len(factors := dims.factors(size)) > 1:
            return functools.reduce(g.Mul, map(self.size, factors))
        if (formula := self._facts.symbols.formula(size)) is not None:
            return self._evaluate(formula)
        place = self._facts.place_of(size, self._graph)
        assert place is not None
        value, axis, is_element = place
        return (
            g.int64(g.Gather(g.Reshape(value, [-1]), [axis]))
            if is_element
            else g.Shape(value, start=axis, end=axis + 1)
        )

    def _evaluate(self, formula: Formula) -> ir.Value:
        g, args = self._g, [self.size(arg) for arg in formula.args]
        if formula.op == BROADCAST:
            return functools.reduce(lambda a, b: g.Where(g.Equal(a, self.size(1)), b, a), args)
        if formula.op == SLICE:
            whole, start, end = args
            if formula.args[1] == 0 and dims.at_most(0, formula.args[2]):
                return g.Min(end, whole)
            return g.Max(g.Sub(g.Min(end, whole), g.Max(start, self.size(0))), self.size(0))
        if formula.op == FLOOR_DIVISION:
            # A `Reshape` with a -1 can be empty, and dividing by 0 would end the process.
            return g.Div(args[0], g.Max(args[1], self.size(1)))
        return g.node(formula.op, args, {})[0]


def write_checks(g: Builder, facts: Knowledge, graph: ir.Graph, equalities: Sequence[Equality]) -> dict[ir.Node, str]:
    """One node for each cause, which fails unless all its sizes are equal, with the name that it must be given."""
    meter, names = Meter(g, facts, graph), {}
    for cause in dict.fromkeys(equality.cause for equality in equalities):
        left, right, _ = zip(*(equality for equality in equalities if equality.cause == cause), strict=True)
        # The one valid index is 0.
        g.Gather([0], g.Abs(g.Sub(meter.vector(left), meter.vector(right))))
        axes = facts.describe((*left, *right), graph)
        names[g.nodes[-1]] = f"{CHECK}{cause}" + (f" (see {axes})" if axes else "")
    return names


def computes_the_same(a: ir.Value, b: ir.Value) -> bool:
    """Whether two values come from the same tensors by the same nodes."""

    @functools.cache
    def visit(a: ir.Value | None, b: ir.Value | None) -> bool:
        left, right = (None if value is None else value.producer() for value in (a, b))
        if a is b or left is None or right is None:
            return a is b
        outlines = [(node.op_type, len(node.inputs), str(dict(node.attributes))) for node in (left, right)]
        if left.op_type == right.op_type == "Constant":
            return bool(np.array_equal(constant_of(a), constant_of(b)))  # type: ignore[arg-type]
        if left.op_type == "Shape":
            return outlines[0] == outlines[1] and left.inputs == right.inputs
        return outlines[0] == outlines[1] and all(map(visit, left.inputs, right.inputs))

    return visit(a, b)


def is_check(node: ir.Node) -> bool:
    return (node.name or "").startswith((CHECK, CHECK.replace(DOMAIN, LOWERED)))
