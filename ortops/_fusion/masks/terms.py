"""A mask or a bias as a formula in batch, head, query and key, and how to write it at its smallest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.arranging import arrange
from ortops._fusion.editing.editor import Edit
from ortops._fusion.graph import folding, views
from ortops._fusion.graph.dims import Dim
from ortops._fusion.graph.nodes import COMPARISONS
from ortops._fusion.graph.views import View

# The roles of the axes of attention. The first four are those of the scores, in order.
BATCH, HEAD, QUERY, KEY, WIDTH = "BHQKD"
BOOL = ir.DataType.BOOL


class Limit(NamedTuple):
    """True where `key - query <= bound`."""

    bound: Dim
    # The mask's own lengths. Each is that of the scores, or else 1 and broadcast.
    queries: Dim
    keys: Dim
    # Pairs of sizes that must be equal for the mask to be this limit.
    needs: frozenset[tuple[Dim, Dim]] = frozenset()


class Line(NamedTuple):
    """Positions: `start + by_query * query + by_key * key`, with the length of each axis along which they change."""

    start: Dim
    by_query: Dim = 0
    by_key: Dim = 0
    lengths: frozenset[tuple[str, Dim]] = frozenset()


class Cut(NamedTuple):
    """A `Slice` along the queries or the keys."""

    role: str
    start: Dim
    # The length of the axis before and after.
    whole: Dim
    length: Dim
    # The node's own bounds, as one-element vectors are made of them: its `starts`, its `ends`, and where in those.
    edges: tuple[ir.Value, ir.Value, int]


@dataclass(frozen=True, eq=False)
class Term:
    """`op` is an elementwise ONNX operator or `Identity`, or else one of these, with `data`:

    "tensor" (nothing is known), "scalar" (an array), "array" (an array and its view), "ramp" (a `Line`),
    "limit" (a `Limit`) and "cut" (a `Cut` of the one argument).
    """

    op: str
    dtype: ir.DataType
    # The roles on which the value really depends.
    roles: frozenset[str] = frozenset()
    args: tuple[Term, ...] = ()
    data: Any = None
    # A value of the graph that holds this term, perhaps repeated along more roles.
    source: tuple[ir.Value, View] | None = None

    @cached_property
    def has_limit(self) -> bool:
        return self.op == "limit" or any(arg.has_limit for arg in self.args)

    @property
    def is_repeated(self) -> bool:
        """Whether the graph holds this term in a larger tensor than it needs."""
        return self.source is not None and self.roles != views.roles_of(self.source[1])

    @property
    def core(self) -> Term:
        return self.args[0].core if self.op == "Identity" else self

    @property
    def number(self) -> float | None:
        return float(self.core.data) if self.core.op == "scalar" else None


@cache
def scalar(value: float, dtype: ir.DataType) -> Term:
    with np.errstate(over="ignore"):
        return Term("scalar", dtype, data=np.array(value).astype(dtype.numpy()))


def limit(bound: Dim, queries: Dim, keys: Dim, needs: frozenset[tuple[Dim, Dim]] = frozenset()) -> Term:
    return Term("limit", BOOL, frozenset((QUERY, KEY)), data=Limit(bound, queries, keys, needs))


def apply(op: str, *args: Term, dtype: ir.DataType | None = None) -> Term:
    """An elementwise operator on terms, simplified."""
    dtype = dtype or (BOOL if op in COMPARISONS else args[-1].dtype)
    if all(arg.number is not None for arg in args):
        return Term("scalar", dtype, data=folding.evaluate(op, [arg.core.data for arg in args], dtype))
    if op == "Cast" and args[0].dtype == dtype:
        return args[0]
    if op == "Where" and args[0].number is not None:
        return args[1] if args[0].number else args[2]
    if op == "Not" and args[0].core.op == "Not":
        return args[0].core.args[0]
    for this, other in (args, args[::-1]) if len(args) == 2 else ():
        if (op, this.number) in (("And", 1), ("Or", 0), ("Mul", 1), ("Add", 0)):
            return other
        if (op, this.number) in (("And", 0), ("Or", 1)):
            return this
    return Term(op, dtype, frozenset().union(*(arg.roles for arg in args)), args)


def all_of(flags: Iterable[Term]) -> Term:
    return reduce(partial(apply, "And"), dict.fromkeys(flags), scalar(True, BOOL))


def is_same(a: Term, b: Term) -> bool:
    """Whether two terms are one formula, perhaps computed twice."""

    @cache
    def visit(a: Term, b: Term) -> bool:
        a, b = a.core, b.core
        if a is b or a.number is not None:
            return a is b or a.number == b.number
        is_operator = a.op in folding.ELEMENTWISE and (a.op, a.dtype, len(a.args)) == (b.op, b.dtype, len(b.args))
        return is_operator and all(map(visit, a.args, b.args))

    return visit(a, b)


def cut(term: Term, cuts: Sequence[Cut]) -> Term:
    for one in cuts:
        term = Term("cut", term.dtype, term.roles, (term,), one) if one.role in term.roles else term
    return term


def write(g: Edit, term: Term, sizes: Mapping[str, Dim], near: Sequence[ir.Value]) -> ir.Value:
    """`term` as a tensor of rank 4 or 0 that broadcasts to the scores, reusing what the graph already has."""

    def build() -> ir.Value:
        if term.source is not None and not term.is_repeated:
            return arrange(g, *term.source, sizes, near)
        if term.op == "scalar":
            return g.constant(term.data)
        if term.op == "array":
            return arrange(g, g.constant(term.data[0]), term.data[1], sizes, near)
        args = [write(g, arg, sizes, near) for arg in term.args]
        if term.op == "cut":
            *edges, index = term.data.edges
            start, end = (g.int64(g.Gather(edge, [index])) for edge in edges)
            return g.Slice(args[0], start, end, [list(sizes).index(term.data.role)])
        if term.op == "Where" and term.dtype == BOOL:
            # ONNX Runtime has no `Where` for bools.
            return g.Or(g.And(args[0], args[1]), g.And(g.Not(args[0]), args[2]))
        if term.op == "Cast":
            return g.cast(args[0], term.dtype)
        return args[0] if term.op == "Identity" else g.node(term.op, args, {})[0]

    return g.once((_identity(term), sizes[BATCH], sizes[HEAD]), build)


def _identity(term: Term) -> Any:
    """Equal for terms that each layer derives anew from the same tensors."""
    if term.source is not None:
        return term.source
    if term.op == "scalar":
        return term.dtype, term.data.tobytes()
    return (term.op, term.dtype, term.data, *map(_identity, term.args)) if term.args else term
