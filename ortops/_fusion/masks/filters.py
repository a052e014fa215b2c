"""Proves that a term hides exactly the keys outside a band, and those that some flags rule out.

Such a term takes finitely many values: one for each stretch of `key - query` between its limits, and each setting of
the bool tensors in it. Evaluating all of them is a proof for all inputs, whatever arithmetic spelled the mask.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortops._fusion.graph import folding
from ortops._fusion.graph.dims import Dim, at_most, static
from ortops._fusion.masks.terms import BOOL, KEY, QUERY, Cut, Limit, Term, apply, cut
from ortops._operators.attention import OPEN

# A constant of this or less, added to a score or filled in, hides its key.
HIDDEN = -1e4
_MAX_FLAGS = 6


class Band(NamedTuple):
    """Shows the keys from `left` before a query's position to `right` after it."""

    left: int = OPEN
    right: int = OPEN
    # None while nothing depends on it.
    bottom_right: bool | None = None

    def within(self, other: Band) -> Band:
        alignment = other.bottom_right if self.bottom_right is None else self.bottom_right
        return Band(min(self.left, other.left), min(self.right, other.right), alignment)

    def shows_a_key_to_all(self, queries: Dim, keys: Dim) -> bool:
        first = keys - queries if self.bottom_right else 0
        reaches_first = self.right == OPEN or at_most(0, first + self.right)
        reaches_last = self.left == OPEN or at_most(first + queries - self.left, keys)
        return reaches_first and reaches_last and self.left + self.right >= 0


class ScoreChange(NamedTuple):
    """`scores + term`, or with `fill`, `Where(term, scores, fill)`."""

    term: Term
    fill: float | None = None


@dataclass(frozen=True)
class KeyFilter:
    """A step that leaves a score alone inside `band` where all `flags` hold, and hides it elsewhere."""

    band: Band
    flags: tuple[Term, ...]
    # What it adds to a hidden score, or fills in.
    levels: frozenset[float]


def as_filter(step: ScoreChange, queries: Dim, keys: Dim, bottom_right: bool | None) -> KeyFilter | None:
    """What `step` does, if it only hides. Its band has the alignment `bottom_right`, unless that is None."""
    if step.fill is not None and not step.fill <= HIDDEN:
        return None
    key_filter = _factor(step, queries, keys, bottom_right)
    if key_filter is None and step.fill is not None:
        return KeyFilter(Band(), (step.term,), frozenset({step.fill}))
    return key_filter


_Flag = tuple[Term, tuple[Cut, ...]]


class _NotAFilterError(Exception):
    pass


def _evaluate(term: Term, unknown: Callable[[Limit | _Flag], NDArray[Any]]) -> NDArray[Any]:
    @functools.cache
    def visit(term: Term, cuts: tuple[Cut, ...]) -> NDArray[Any]:
        core = term.core
        if core.op == "scalar":
            return np.asarray(core.data)
        if core.op == "limit":
            return unknown(functools.reduce(_after_cut, cuts, core.data))
        if core.op == "cut":
            return visit(core.args[0], (core.data, *cuts))
        if term.dtype == BOOL and not term.has_limit and core.op != "Not":
            return unknown((_innermost(term), cuts))
        if core.op not in folding.ELEMENTWISE:
            raise _NotAFilterError
        return folding.evaluate(core.op, [visit(arg, cuts) for arg in core.args], core.dtype)

    return visit(term, ())


def _innermost(term: Term) -> Term:
    """The first value of the graph that holds a term, so that two paths to one flag meet."""
    return _innermost(term.args[0]) if term.op == "Identity" and term.args[0].source is not None else term


def _after_cut(limit: Limit, cut: Cut) -> Limit:
    if cut.role == QUERY:
        return limit._replace(bound=limit.bound + cut.start, queries=cut.end - cut.start)
    assert cut.role == KEY
    return limit._replace(bound=limit.bound - cut.start, keys=cut.end - cut.start)


def _unknowns(term: Term) -> dict[Limit | _Flag, NDArray[Any]] | None:
    """The limits and flags of a term that depends on nothing else, each with some value."""
    found: dict[Limit | _Flag, NDArray[Any]] = {}
    try:
        _evaluate(term, lambda unknown: found.setdefault(unknown, np.array(True)))
    except _NotAFilterError:
        return None
    return found


def possible_values(term: Term) -> list[float] | None:
    """Every value that a term can take, and perhaps more, if they are few."""
    found = _unknowns(term)
    if found is None or len(found) > _MAX_FLAGS:
        return None
    settings = np.array(list(itertools.product((False, True), repeat=len(found))), bool)
    return [float(value) for value in _evaluate(term, dict(zip(found, settings.T, strict=True)).__getitem__).flat]


def _factor(step: ScoreChange, queries: Dim, keys: Dim, bottom_right: bool | None) -> KeyFilter | None:
    if (found := _unknowns(step.term)) is None:
        return None
    limits = [unknown for unknown in found if isinstance(unknown, Limit)]
    flags = [unknown for unknown in found if not isinstance(unknown, Limit)]
    offsets = _in_order(limits, keys - queries)
    if offsets is None or len(flags) > _MAX_FLAGS:
        return None

    # One row for each stretch of distances, which its last stands for, and one column for each setting of the flags.
    distances = np.array([*sorted(set(offsets)), OPEN])
    settings = np.array(list(itertools.product((False, True), repeat=len(flags))), bool)
    found.update({limit: distances[:, None] <= offset for limit, offset in zip(limits, offsets, strict=True)})
    found.update({flag: settings[:, index] for index, flag in enumerate(flags)})
    table = np.broadcast_to(_evaluate(step.term, found.__getitem__), (len(distances), len(settings)))
    table = table.astype(np.float64) if step.fill is None else np.where(table, 0.0, step.fill)

    visible = table == 0
    if not visible.any() or not (visible | (table <= HIDDEN)).all():
        return None
    first, last = np.flatnonzero(visible.any(1))[[0, -1]]
    allowed = settings[visible.any(0)]
    required = {index: allowed[0, index] for index in range(len(flags)) if len(set(allowed[:, index])) == 1}
    if visible.sum() != (last - first + 1) * 2 ** (len(flags) - len(required)):
        return None
    at = dict(zip(offsets, limits, strict=True))
    # A mask of queries by queries also suits a cache, if there is one query: it is then broadcast over all keys.
    may_spread = not isinstance(queries, int) and any(one.keys == one.queries == queries != keys for one in limits)
    before, end = at[distances[first - 1]] if first else None, at.get(distances[last])
    band = _band(before, end, keys - queries, True if may_spread else bottom_right)
    if band is None or (may_spread and (bottom_right is False or band.left != OPEN or band.right < 0)):
        return None
    return KeyFilter(
        band,
        tuple(cut(*flags[i]) if is_set else apply("Not", cut(*flags[i])) for i, is_set in required.items()),
        frozenset(table[~visible].tolist()),
    )


def _in_order(limits: Sequence[Limit], cached: Dim) -> Sequence[int] | None:
    """A number for each limit that sorts them as their bounds, if these have the same order in every run."""
    if (aligned := _align(limits, cached, None)) is not None:
        return aligned[1]
    bounds = [limit.bound for limit in limits]
    if not all(at_most(a, b) or at_most(b, a) for a, b in itertools.combinations(bounds, 2)):
        return None
    return [sum(at_most(other, bound) for other in bounds) for bound in bounds]


def _band(before: Limit | None, end: Limit | None, cached: Dim, bottom_right: bool | None) -> Band | None:
    """The keys that are beyond one limit and within another."""
    aligned = _align([edge for edge in (before, end) if edge is not None], cached, bottom_right)
    if aligned is None:
        return None
    side, offsets = aligned
    return Band(-offsets[0] - 1 if before else OPEN, offsets[-1] if end else OPEN, side if offsets else None)


def _align(limits: Sequence[Limit], cached: Dim, bottom_right: bool | None) -> tuple[bool, tuple[int, ...]] | None:
    """An alignment under which every limit is a fixed number of keys from the query's position, and those numbers."""
    choices = [
        (False, static(limit.bound for limit in limits)),
        (True, static(limit.bound - cached for limit in limits)),
        (True, static(limit.bound - (limit.keys - limit.queries) for limit in limits)),
    ]
    possible = [(side, offsets) for side, offsets in choices if offsets is not None and bottom_right in (None, side)]
    # With static shapes either will do, and the one that makes the rule causal reads best.
    return min(possible, key=lambda choice: max(choice[1], default=math.inf) != 0, default=None)
