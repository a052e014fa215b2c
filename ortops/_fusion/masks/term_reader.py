"""Reads the nodes that build a mask or a bias into a `Term`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph import folding, views
from ortops._fusion.graph.dims import Dim, at_most, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import COMPARISONS, attribute, op_of, operand, operands, optional_input, stored_tensor
from ortops._fusion.graph.ramps import MAX_DEPTH, Ramps
from ortops._fusion.graph.shape_rules import slice_bounds
from ortops._fusion.graph.views import Part, View
from ortops._fusion.masks.bands import Frame
from ortops._fusion.masks.filters import ScoreChange, as_filter, possible_values
from ortops._fusion.masks.terms import BOOL, KEY, QUERY, Cut, Line, Term, apply, cut, limit, scalar
from ortops._operators.attention import OPEN

# Scores and position biases are far smaller than this, and the constants that hide keys are larger.
_MODERATE = 1e3
_BOUNDED_LIKE_SCORES = frozenset({"MatMul", "Einsum", "Gemm", "Conv", "Sigmoid", "Tanh", "Softmax", "Sin", "Cos"})
_KEEPS_MAGNITUDE = frozenset(
    {"Gather", "GatherND", "GatherElements", "Slice", "Split", "Expand", "Tile", "Resize", "Cast", "Neg", "Abs", "Relu"}
)


class TermReader:
    """The terms of one model. Layers share their masks, so each is read once."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._ramps = facts, Ramps(facts)
        self._terms: dict[tuple[ir.Value, View], Term] = {}
        self._moderate: dict[ir.Value, bool] = {}
        self._ends: dict[tuple[ir.Value, int], Dim] = {}

    def operand(self, value: ir.Value, view: View, dtype: ir.DataType | None = None) -> Term:
        """The term of a value that is broadcast to scores seen as `view`. Its type is `dtype`, if not known better."""
        shape, dtype = self._facts.shape(value), self._facts.dtype(value) or dtype
        own = views.before_broadcast(view, shape)
        if shape is None or dtype is None:
            raise NearMissError("the rank or the type of its mask is unknown")
        if own is None or any(size != 1 and not parts for size, parts in zip(shape, own, strict=True)):
            raise NearMissError("its mask may be larger than the scores")
        return self._read(value, own, dtype, 0)

    def may_hide(self, term: Term) -> bool:
        """Whether a bias could be negative enough to hide a key."""
        if term.number is not None:
            return not abs(term.number) < _MODERATE
        if term.source is not None:
            return not self.is_moderate(term.source[0])
        return term.dtype.is_floating_point() and (not term.args or any(map(self.may_hide, term.args)))

    def is_moderate(self, value: ir.Value, depth: int = 0) -> bool:
        """Whether a tensor holds nothing like the constants that hide keys."""
        if value not in self._moderate:
            node, dtype, array = value.producer(), self._facts.dtype(value), self._facts.constant(value)
            if array is None and (tensor := stored_tensor(value)) is not None:
                array = tensor.numpy()
            if array is not None:
                moderate = array.size == 0 or -_MODERATE < float(array.min()) <= float(array.max()) < _MODERATE
            elif dtype is not None and not dtype.is_floating_point():
                moderate = not self._has_large_integer(node, depth)
            elif op_of(node) in _BOUNDED_LIKE_SCORES:
                moderate = True
            elif node is None or depth > MAX_DEPTH:
                moderate = False
            elif op_of(node) in _KEEPS_MAGNITUDE or views.moves_elements(self._facts, node):
                moderate = self.is_moderate(operand(node), depth + 1)
            elif op_of(node) == "ConstantOfShape":
                moderate = "value" not in node.attributes or abs(attribute(node, "value").numpy().item()) < _MODERATE
            else:
                is_plain = op_of(node) in ("Add", "Sub", "Mul", "Where", "Concat", "Max", "Min", "Pad")
                is_plain = is_plain or (op_of(node) == "Div" and abs(self._facts.scalar(operand(node, 1)) or 0) >= 1)
                moderate = is_plain and all(self.is_moderate(v, depth + 1) for v in operands(node))
            self._moderate[value] = moderate
        return self._moderate[value]

    def _has_large_integer(self, node: ir.Node | None, depth: int) -> bool:
        """Integers are flags and positions, unless a mask's constant went into them, as in `(real - 1) * 10000`."""
        if node is None or depth > MAX_DEPTH:
            return False
        if op_of(node) in ("Add", "Sub", "Mul", "Where"):
            sources = operands(node)
        elif op_of(node) in _KEEPS_MAGNITUDE or views.moves_elements(self._facts, node):
            sources = [operand(node)]
        else:
            return False
        is_position = [(ramp := self._ramps.of(value)) is not None and not ramp.is_uniform for value in sources]
        return not all(skip or self.is_moderate(v, depth + 1) for v, skip in zip(sources, is_position, strict=True))

    def _read(self, value: ir.Value, view: View, dtype: ir.DataType, depth: int) -> Term:
        if (value, view) not in self._terms:
            roles, source = views.roles_of(view), (value, view)
            meaning = self._meaning(value, view, dtype, depth + 1) if depth < MAX_DEPTH else None
            if meaning is None:
                term = Term("tensor", dtype, roles, source=source)
            else:
                # Positions and limits cannot be written without the nodes that they were read from.
                is_bare = meaning.op == "ramp" or _has_bare_limit(meaning)
                term = Term("Identity", dtype, roles if is_bare else meaning.roles, (meaning,), source=source)
            self._terms[value, view] = term
        return self._terms[value, view]

    def _input(self, value: ir.Value, view: View | None, depth: int) -> Term | None:
        dtype = self._facts.dtype(value)
        if view is None or dtype is None:
            return None
        # A node that takes no broadcast may still know a size by another symbol than its input does.
        return self._read(value, views.before_broadcast(view, self._facts.shape(value)) or view, dtype, depth)

    def _meaning(self, value: ir.Value, view: View, dtype: ir.DataType, depth: int) -> Term | None:
        facts, node = self._facts, value.producer()
        array = facts.constant(value)
        if array is not None and array.size == 1:
            return Term("scalar", dtype, data=array.reshape(()))
        if (ramp := self._ramp(value, view, dtype)) is not None:
            return ramp
        if array is not None or stored_tensor(value) is not None:
            return _pattern(facts, value, view, dtype)
        op = op_of(node)
        if node is None:
            return None
        if op == "ConstantOfShape":
            return scalar(attribute(node, "value").numpy().item() if "value" in node.attributes else 0, dtype)
        if op == "Slice":
            return self._slice(node, view, depth)
        if op == "Trilu":
            return self._triangle(node, view, depth)
        if op == "ScatterND":
            return self._input(operand(node, 2), view, depth) if self._ramps.overwrites_all(node) else None
        if op == "Concat":
            return self._behind_cache(node, view, depth)
        if op not in folding.ELEMENTWISE and op != "CastLike":
            return self._input(operand(node), views.backward(facts, node, view), depth) if node.inputs else None
        args = []
        for argument in operands(node)[:1] if op == "CastLike" else operands(node):
            if (arg := self._input(argument, views.before_broadcast(view, facts.shape(argument)), depth)) is None:
                return None
            args.append(arg)
        limits = _comparison(op, args[0], args[1]) if op in COMPARISONS else None
        return limits or apply("Cast" if op == "CastLike" else op, *args, dtype=dtype)

    def _ramp(self, value: ir.Value, view: View, dtype: ir.DataType) -> Term | None:
        ramp = self._ramps.of(value)
        if ramp is None:
            return None
        if ramp.is_uniform and isinstance(ramp.start, int):
            return scalar(ramp.start, dtype)
        steps: dict[str, Dim] = {QUERY: 0, KEY: 0}
        for step, parts in zip(ramp.steps, view, strict=True):
            if step != 0:
                role = _role(view, parts)
                if role not in steps:
                    return None
                steps[role] = step
        lengths = frozenset((role, _sizes(view)[role]) for role, step in steps.items() if step != 0)
        return Term("ramp", dtype, views.roles_of(view), data=Line(ramp.start, steps[QUERY], steps[KEY], lengths))

    def _slice(self, node: ir.Node, view: View, depth: int) -> Term | None:
        shape, cuts, wider = self._facts.shape(operand(node)), [], list(view)
        if shape is None or len(shape) != len(view) or (by_axis := slice_bounds(self._facts, node)) is None:
            return None
        for index, (axis, bounds) in enumerate(by_axis.items()):
            if bounds is not None and bounds[0] == 0 and at_most(shape[axis], bounds[1]):
                continue
            role = _role(view, view[axis])
            if bounds is None or role not in (QUERY, KEY) or not at_most(0, bounds[0]) or shape[axis] == 1:
                return None
            # Each layer cuts the one mask to the length of its own cache.
            self._facts.symbols.meet(self._ends.setdefault((operand(node), axis), bounds[1]), bounds[1])
            wider[axis] = (Part(role, shape[axis]),)
            cuts.append(
                Cut(role, bounds[0], shape[axis], _sizes(view)[role], (operand(node, 1), operand(node, 2), index))
            )
        whole = self._input(operand(node), tuple(wider), depth)
        return whole and cut(whole, cuts)

    def _behind_cache(self, node: ir.Node, view: View, depth: int) -> Term | None:
        """A causal mask of the new keys, behind a block that shows all cached ones."""
        axis, sizes = attribute(node, "axis") % max(len(view), 1), _sizes(view)
        shapes = [shape for shape in map(self._facts.shape, operands(node)) if shape and len(shape) == len(view)]
        if len(shapes) != 2 or len(node.inputs) != 2 or QUERY not in sizes or _role(view, view[axis]) != KEY:
            return None
        cached, new = (shape[axis] for shape in shapes)
        block, mask = (
            self._input(value, (*view[:axis], *views.named(KEY, [size]), *view[axis + 1 :]), depth)
            for value, size in zip(operands(node), (cached, new), strict=True)
        )
        if block is None or mask is None or block.number is None or (mask.dtype != BOOL and block.number != 0):
            return None
        step = (
            ScoreChange(mask if block.number else apply("Not", mask), -math.inf)
            if mask.dtype == BOOL
            else ScoreChange(mask)
        )
        key_filter = as_filter(step, Frame(self._facts, sizes[QUERY], new), bottom_right=False)
        if (
            key_filter is None
            or key_filter.flags
            or len(key_filter.levels) != 1
            or key_filter.band.left != OPEN
            or key_filter.band.right < -1
        ):
            return None
        hidden = scalar(not block.number if mask.dtype == BOOL else min(key_filter.levels), mask.dtype)
        shown = limit(cached + key_filter.band.right, sizes[QUERY], sizes[KEY], key_filter.needs)
        return apply("Where", shown, block, hidden)

    def _triangle(self, node: ir.Node, view: View, depth: int) -> Term | None:
        diagonal = self._facts.sizes(optional_input(node, 1)) if optional_input(node, 1) else [0]
        data, roles = self._input(operand(node), view, depth), [_role(view, parts) for parts in view[-2:]]
        if data is None or not diagonal or diagonal[0] is None or set(roles) != {QUERY, KEY}:
            return None
        # The lower triangle is where `column - row - diagonal <= 0`.
        side, key_step = -1 if attribute(node, "upper", 1) else 1, 1 if roles[1] == KEY else -1
        shown = _not_positive(-side * diagonal[0], side * key_step, _sizes(view))
        return apply("Where", shown, data, scalar(0, data.dtype))


def _has_bare_limit(term: Term) -> bool:
    return term.op == "limit" or (term.source is None and any(map(_has_bare_limit, term.args)))


def _role(view: View, parts: tuple[Part, ...]) -> str:
    """The role that one axis holds all of and alone, or ""."""
    is_plain = len(parts) == 1 and sum(part.role == parts[0].role for axis in view for part in axis) == 1
    return parts[0].role if is_plain and parts[0].stride == 1 else ""


def _sizes(view: View) -> dict[str, Dim]:
    return {part.role: part.size for axis in view for part in axis}


def _not_positive(start: Dim, sign: int, sizes: Mapping[str, Dim]) -> Term:
    """True where `start + sign * (key - query) <= 0`."""
    if sign > 0:
        return limit(-start, sizes[QUERY], sizes[KEY])
    return apply("Not", limit(start - 1, sizes[QUERY], sizes[KEY]))


def _linear(term: Term) -> Line | None:
    if term.number is not None:
        return Line(int(term.number)) if term.number.is_integer() else None
    return term.core.data if term.core.op == "ramp" else None


def _comparison(op: str, left: Term, right: Term) -> Term | None:
    """A comparison that depends only on the distance from query to key, as limits."""
    if op == "Equal":
        for this, other in ((left, right), (right, left)):
            if other.number == 0 and this.core.op == "Mul" and this.has_limit:
                return apply("Or", *(apply(op, factor, other) for factor in this.core.args))
            if other.number == 0 and this.core.op == "Add" and _cannot_cancel(this.core.args):
                return apply("And", *(apply(op, summand, other) for summand in this.core.args))
        sides = [_comparison(order, left, right) for order in ("LessOrEqual", "GreaterOrEqual")]
        return apply("And", sides[0], sides[1]) if sides[0] and sides[1] else None
    if op.startswith("Greater"):
        left, right = right, left
    is_strict = not op.endswith("OrEqual")
    if right.core.op == "Abs" and left.core.op != "Abs":
        opposite = _comparison("LessOrEqual" if is_strict else "Less", right, left)
        return opposite and apply("Not", opposite)
    is_absolute = left.core.op == "Abs"
    small, large = _linear(left.core.args[0] if is_absolute else left), _linear(right)
    if small is None or large is None:
        return None
    lengths = dict(small.lengths | large.lengths)
    if len(lengths) != len(small.lengths | large.lengths):
        # One side could be 1 long and be broadcast.
        return None
    limits = []
    for sign in (1, -1) if is_absolute else (1,):
        start, by_query, by_key = (a * sign - b for a, b in zip(small[:3], large[:3], strict=True))
        if (by_query, by_key) not in ((-1, 1), (1, -1)):
            return None
        limits.append(_not_positive(start + int(is_strict), 1 if by_key == 1 else -1, lengths))
    return functools.reduce(functools.partial(apply, "And"), limits)


def _cannot_cancel(summands: Sequence[Term]) -> bool:
    """Whether one summand is an integer, and the other is zero or lower than any integer could make up for."""
    for mask, whole in (summands, summands[::-1]):
        is_integer = whole.core.op == "Cast" and not whole.core.args[0].dtype.is_floating_point()
        if is_integer and mask.has_limit and (values := possible_values(mask)) is not None:
            return all(value == 0 or value < -(2**64) for value in values)
    return False


def _pattern(facts: Facts, value: ir.Value, view: View, dtype: ir.DataType) -> Term | None:
    """A constant of two values, of which one fills a band around the diagonal, less some whole keys."""
    parts, tensor = views.in_memory(view), stored_tensor(value)
    roles, shape = [part.role for part in parts], static(part.size for part in parts)
    array = facts.constant(value) if tensor is None else tensor.numpy()
    if array is None or shape is None or array.size == 0:
        return None
    low, high = array.min(), array.max()
    if low == high:
        return Term("scalar", dtype, data=np.array(low))
    if roles.count(QUERY) != 1 or roles.count(KEY) != 1:
        return None
    array = np.moveaxis(array.reshape(shape), (roles.index(QUERY), roles.index(KEY)), (-2, -1))
    queries, keys = array.shape[-2:]
    for inside, outside in ((high, low), (low, high)):
        shown = array == inside
        columns = shown.any(-2)
        anywhere = shown.reshape(-1, queries, keys).any(0)
        offsets = [offset for offset in range(1 - queries, keys) if anywhere.diagonal(offset).any()]
        if not offsets or not (shown | (array == outside)).all():
            return None
        first, last = offsets[0], offsets[-1]
        band = np.tri(queries, keys, last, bool) & ~np.tri(queries, keys, first - 1, bool)
        if not np.array_equal(shown, band & columns[..., None, :]):
            continue
        is_shown = scalar(True, BOOL)
        is_band = bool((shown == band).all())
        used = range(keys) if is_band else np.flatnonzero(columns.reshape(-1, keys).any(0))
        if last < used[-1]:
            is_shown = limit(last, queries, keys)
        if first > used[0] - (queries - 1):
            is_shown = apply("And", is_shown, apply("Not", limit(first - 1, queries, keys)))
        if not is_band:
            own = tuple((part,) for part in (*(p for p in parts if p.role not in (QUERY, KEY)), Part(KEY, keys)))
            is_shown = apply("And", is_shown, Term("array", BOOL, views.roles_of(own), data=(columns, own)))
        return apply("Where", is_shown, *(Term("scalar", dtype, data=np.array(n)) for n in (inside, outside)))
    return None
