"""Finds what tells real tokens from padding, and works out what other tensors then hold at each kind."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph import folding, views
from ortops._fusion.graph.dims import Dim
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, op_of, operand, operands
from ortops._fusion.graph.ramps import Ramp, Ramps
from ortops._fusion.graph.views import Part, View
from ortops._fusion.masks import terms
from ortops._fusion.masks.filters import HIDDEN, possible_values
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BATCH, BOOL, KEY, Term
from ortops._fusion.passes.unpadding.layouts import Layout, shape_of

PADDED, REAL = 0, 1


@dataclass(frozen=True, eq=False)
class Mask:
    """A guess at what marks the padding. The analysis shows whether a model ignores what it marks."""

    # A tensor over sequences and keys, and whether it is nonzero at real tokens or at the others.
    value: ir.Value
    view: View
    marks_real: bool
    # What some formulas are at a padded token and at a real one, where that is known.
    known: Mapping[Hashable, tuple[float, float | None]]
    # The graph input behind it, with what that holds at padding.
    origin: tuple[ir.Value, float] | None = None
    # Whether attention only counts the ones of `origin`, and shows that many keys from the start.
    is_counted: bool = False

    @property
    def name(self) -> str:
        return str((self.origin[0] if self.origin else self.value).name)


@dataclass
class MaskReader:
    """Reads tensors as formulas, in which it can put what a `Mask` knows."""

    facts: Facts
    reader: TermReader
    # Values that come from a layer. They are taken to be finite, and far smaller than what hides a key.
    activations: frozenset[ir.Value]
    _ramps: Ramps = field(init=False)
    _gathers: dict[Term, Term | None] = field(default_factory=dict)
    _formulas: dict[tuple[Term, str], Hashable] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._ramps = Ramps(self.facts)

    def along(self, value: ir.Value, layout: Layout) -> Term | None:
        """A tensor as a term whose keys are its tokens."""
        shape, likely = self.facts.shape(value), shape_of(self.facts, value)
        if shape is None or likely is None or not all(place.is_alone(likely) for place in filter(None, layout)):
            return None
        roles = {place.axis: role for place, role in zip(layout, (BATCH, KEY), strict=True) if place}
        try:
            return self.reader.operand(value, views.named((roles.get(i, f"{i}") for i in range(len(shape))), shape))
        except NearMissError:
            return None

    def guesses(self, hiding: list[Term], roles: frozenset[str]) -> Iterator[Mask]:
        """The tensors of just these roles in the terms that hide keys. First those that need no run-time check."""
        found = [term for term in self._parts(hiding) if term.source and views.roles_of(term.source[1]) == roles]
        flags = [t for t in found if t.dtype == BOOL and t.roles == roles and self._core(t).op != "Not"]
        for flag in reversed({self._formula(flag, KEY): flag for flag in flags}.values()):
            yield from (self._from_flag(flag, marks_real) for marks_real in (True, False))
        for leaf in {self._formula(term, KEY): self._core(term) for term in found}.values():
            if leaf.source and leaf.op == "tensor" and leaf.dtype != BOOL and _may_be_a_mask(leaf.source[0]):
                for padded in (0, 1):
                    known = {self._formula(leaf, KEY): (padded, 1 - padded)}
                    yield Mask(*leaf.source, not padded, known, (leaf.source[0], padded))

    def given(self, term: Term, mask: Mask, sides: Mapping[str, int]) -> Term:
        """`term` where the token of each of these roles is `PADDED` or `REAL`."""

        @cache
        def visit(term: Term) -> Term:
            if not term.roles & sides.keys():
                return term
            core = self._core(term)
            for role, side in sides.items():
                known = mask.known.get(self._formula(core, role), (None, None))[side] if role in core.roles else None
                if known is not None:
                    return terms.scalar(known, core.dtype)
            if core.op == "tensor" and sides == {KEY: PADDED} and self._is_hidden_by_softmax(core, mask):
                return terms.scalar(0, core.dtype)
            args = tuple(map(visit, core.args))
            if args == core.args:
                return term
            if core.op == "cut":
                return terms.cut(args[0], [core.data])
            factors = {"Mul": args, "Div": args[:1]}.get(core.op, ())
            if any(factor.number == 0 for factor in factors):
                return terms.scalar(0, core.dtype)
            return terms.apply(core.op, *args, dtype=core.dtype)

        return visit(term)

    def at_padding(self, value: ir.Value, layout: Layout, mask: Mask) -> Term | None:
        term = self.along(value, layout)
        return term and self.given(term, mask, {KEY: PADDED})

    def hides(self, term: Term) -> bool:
        """Whether a term is low enough everywhere to count for nothing in a softmax or a maximum."""
        core = term.core
        if (values := possible_values(term)) is not None:
            return all(value <= HIDDEN for value in values)
        if core.op == "Add":
            return any(self.hides(a) and self._never_lifts(b) for a, b in (core.args, core.args[::-1]))
        if core.op == "Sub":
            return self._never_lifts(core.args[0]) and (core.args[1].number or 0) >= -HIDDEN
        if core.op in ("Where", "Max"):
            return all(map(self.hides, core.args[core.op == "Where" :]))
        return core.op == "Cast" and core.dtype.is_floating_point() and self.hides(core.args[0])

    def _never_lifts(self, term: Term) -> bool:
        if (values := possible_values(term)) is not None and all(value <= 0 for value in values):
            return True
        return (term.source is not None and term.source[0] in self.activations) or not self.reader.may_hide(term)

    def _is_hidden_by_softmax(self, leaf: Term, mask: Mask) -> bool:
        assert leaf.source is not None
        node, view = leaf.source[0].producer(), leaf.source[1]
        if node is None or op_of(node) != "Softmax" or [p.role for p in view[attribute(node, "axis", -1)]] != [KEY]:
            return False
        return self.hides(self.given(self.reader.operand(operand(node), view), mask, {KEY: PADDED}))

    def _from_flag(self, flag: Term, marks_real: bool) -> Mask:
        assert flag.source is not None
        core = self._core(flag)
        known: dict[Hashable, tuple[float, float | None]] = {self._formula(core, KEY): (not marks_real, marks_real)}
        if core.op == "tensor" and core.source is not None:
            return Mask(*core.source, marks_real, known, _as_origin(core, int(not marks_real)))
        numbers = [arg.number for arg in core.args if arg.number is not None]
        inputs = [self._core(arg) for arg in core.args if arg.number is None]
        padded = {("Cast", True): [0.0], ("Equal", False): numbers}.get((core.op, marks_real))
        if padded and len(inputs) == 1:
            known[self._formula(inputs[0], KEY)] = (padded[0], None)
        if (leaf := self._only_leaf(flag)) is None:
            return Mask(*flag.source, marks_real, known)
        if marks_real and (counted := self._counted(leaf)) is not None:
            known[self._formula(counted, KEY)] = (0, None)
            return Mask(*flag.source, marks_real, known, _as_origin(counted, 0), is_counted=True)
        origins = (_as_origin(leaf, n) for n in (*numbers, 0, 1) if self._with(flag, leaf, n) == (not marks_real))
        return Mask(*flag.source, marks_real, known, next(origins, None))

    def _counted(self, leaf: Term) -> Term | None:
        """The graph input of which `leaf` holds each sequence's sum."""
        node = leaf.source and leaf.source[0].producer()
        if node is None or op_of(node) != "ReduceSum" or self.facts.integers(node, 1) not in ((1,), (-1,)):
            return None
        shape = self.facts.shape(operand(node)) or ()
        if len(shape) != 2:
            return None
        term = self.reader.operand(operand(node), views.named((BATCH, KEY), shape))
        ones = self._only_leaf(term)
        if ones is None or ones.source is None or not _may_be_a_mask(ones.source[0]):
            return None
        return ones if all(self._with(term, ones, number) == number for number in (0, 1)) else None

    def _only_leaf(self, term: Term) -> Term | None:
        leaves = {core for part in self._parts([term]) if (core := self._core(part)).op == "tensor"}
        return leaves.pop() if len(leaves) == 1 else None

    def _with(self, term: Term, leaf: Term, number: float) -> float | None:
        """What `term` is where `leaf` holds `number`."""
        assert leaf.source is not None
        trial = Mask(*leaf.source, True, {self._formula(leaf, KEY): (number, None)})
        return self.given(term, trial, {KEY: PADDED}).number

    def _parts(self, roots: list[Term]) -> list[Term]:
        """All terms in these, each before those that it is made of."""
        found, waiting = dict.fromkeys(roots), list(roots)
        for term in waiting:
            fresh = [part for part in (*term.args, self._same_tokens(term)) if part and part not in found]
            found.update(dict.fromkeys(fresh))
            waiting += fresh
        return list(found)

    def _formula(self, term: Term, role: str) -> Hashable:
        """Equal for terms that compute the same for each token, be it a key or a query."""
        if (term, role) not in self._formulas:
            core = self._core(term)
            formula: Hashable = object()
            if core.number is not None:
                formula = core.number
            elif not core.roles <= {BATCH, role}:
                pass
            elif core.op == "tensor" and core.source is not None:
                value, view = core.source
                formula = value, tuple(tuple((part.role == role, part.stride) for part in axis) for axis in view)
            elif core.op == "ramp":
                formula = core.op, core.data[0], core.data[1] + core.data[2]
            elif core.op in folding.ELEMENTWISE:
                formula = core.op, core.dtype, *(self._formula(arg, role) for arg in core.args)
            self._formulas[term, role] = formula
        return self._formulas[term, role]

    def _core(self, term: Term) -> Term:
        inner = self._same_tokens(term.core)
        return term.core if inner is None else self._core(inner)

    def _same_tokens(self, term: Term) -> Term | None:
        """What a slice or a gather reads, if it leaves each token in place. `Unpad` refuses a mask of another size."""
        if term.op == "cut":
            whole, length = term.data.whole, self.facts.likely(term.data.length)
            return term.args[0] if term.data.start == 0 and _may_be_equal(whole, length) else None
        if term.op == "tensor" and term.source and term not in self._gathers:
            source = self._gathered(*term.source)
            self._gathers[term] = source and self.reader.operand(*source)
        return self._gathers.get(term)

    def _gathered(self, value: ir.Value, view: View) -> tuple[ir.Value, View] | None:
        """`mask[batch, key]` for all of both: a `GatherND`, or a `Gather` from the flattened mask."""
        node = value.producer()
        if node is None or op_of(node) not in ("Gather", "GatherND") or attribute(node, "axis", 0):
            return None
        data, indices = operands(node)
        shape, source = self.facts.shape(data), data.producer()
        if op_of(node) == "GatherND":
            joined = indices.producer()
            if joined is None or op_of(joined) != "Concat" or attribute(node, "batch_dims", 0) or not shape:
                return None
            ramps = [self._ramps.of(piece) for piece in operands(joined)]
            is_whole = len(shape) == len(ramps) == (self.facts.shape(indices) or (0,))[-1]
            is_whole = is_whole and attribute(joined, "axis") in (-1, len(view))
            axes = [_counter(ramp, view, size) for ramp, size in zip(ramps, shape, strict=False)]
        else:
            if source is None or op_of(source) not in ("Flatten", "Reshape") or any(n != 1 for n in (shape or ())[1:]):
                return None
            data, ramp = operand(source), self._ramps.of(indices)
            shape = self.facts.shape(data)
            if ramp is None or shape is None or len(shape) != 2:
                return None
            steps = [self.facts.likely(step) for step in ramp.steps]
            strides = (self.facts.likely(shape[1]), 1)
            is_whole = ramp.start == 0 and set(steps) <= {0, *strides}
            own = [Ramp(0, tuple(int(step == stride) for step in steps)) for stride in strides]
            axes = [_counter(counter, view, size) for counter, size in zip(own, shape, strict=True)]
        parts = [axis for axis in axes if axis is not None]
        return (data, tuple(parts)) if is_whole and len(parts) == len(axes) else None


def _counter(ramp: Ramp | None, view: View, size: Dim) -> tuple[Part, ...] | None:
    """The role along which indices count 0, 1, 2 and so on, as an axis of `size`."""
    if ramp is None or ramp.start != 0:
        return None
    moving = [(own, parts) for own, parts in zip(ramp.steps, view, strict=False) if own != 0]
    if not moving:
        return () if size == 1 else None
    (own, parts), *others = moving
    if others or own != 1 or len(parts) != 1:
        return None
    return (parts[0]._replace(size=size),) if _may_be_equal(size, parts[0].size) else None


def _may_be_equal(a: Dim, b: Dim) -> bool:
    """In every run that a user means to make."""
    return a == b or not any(isinstance(size, int) for size in (a, b, a - b))


def _as_origin(leaf: Term, padded: float) -> tuple[ir.Value, float] | None:
    return (leaf.source[0], padded) if leaf.source and leaf.source[0].is_graph_input() else None


def _may_be_a_mask(value: ir.Value) -> bool:
    """An input may be required to hold only 0 and 1, unless it also looks up a table."""
    return value.is_graph_input() and not any(op_of(node) == "Gather" and index == 1 for node, index in value.uses())
