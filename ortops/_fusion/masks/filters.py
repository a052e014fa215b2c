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
from ortops._fusion.graph.dims import Dim, at_most, is_never_one
from ortops._fusion.masks.bands import Band, Fit, Frame, fit
from ortops._fusion.masks.terms import BOOL, QUERY, Cut, Limit, Term, apply, cut
from ortops._operators.attention import OPEN

# A constant of this or less, added to a score or filled in, hides its key.
HIDDEN = -1e4
_MAX_FLAGS = 6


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
    # Pairs of sizes that must be equal for all this to hold.
    needs: frozenset[tuple[Dim, Dim]] = frozenset()
    # Queries and keys as the mask's own nodes count them, which is then as good as the true count.
    lengths: tuple[Dim, Dim] | None = None
    # Its level inside the band and outside, each where all flags hold and where not, if nothing else decides it.
    cases: tuple[tuple[float, float], tuple[float, float]] | None = None


def as_filter(step: ScoreChange, frame: Frame, bottom_right: bool | None) -> KeyFilter | None:
    """What `step` does, if it only hides. Its band has the alignment `bottom_right`, unless that is None."""
    if step.fill is not None and not step.fill <= HIDDEN:
        return None
    key_filter = _factor(step, frame, bottom_right)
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
    own = limit.queries if cut.role == QUERY else limit.keys
    if own != cut.whole and not is_never_one(own):
        limit = limit._replace(needs=limit.needs | {(own, cut.whole)})
    if cut.role == QUERY:
        return limit._replace(bound=limit.bound + cut.start, queries=cut.length)
    return limit._replace(bound=limit.bound - cut.start, keys=cut.length)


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


def _factor(step: ScoreChange, frame: Frame, bottom_right: bool | None) -> KeyFilter | None:
    if (found := _unknowns(step.term)) is None:
        return None
    limits = [unknown for unknown in found if isinstance(unknown, Limit)]
    flags = [unknown for unknown in found if not isinstance(unknown, Limit)]
    ordered = _in_order(limits, frame, bottom_right)
    if ordered is None or len(flags) > _MAX_FLAGS:
        return None
    offsets, needs = ordered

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
    before, end = at[distances[first - 1]] if first else None, at.get(distances[last])
    edges = [edge for edge in (before, end) if edge is not None]
    if (fitted := fit(edges, frame, bottom_right, has_left=before is not None)) is None:
        return None
    # The table has one distance for all limits, so none may be broadcast where another is not.
    for one in limits:
        needs |= one.needs | {(one.queries, (edges or limits)[0].queries), (one.keys, (edges or limits)[0].keys)}
    return KeyFilter(
        Band(-fitted.offsets[0] - 1 if before else OPEN, fitted.offsets[-1] if end else OPEN, fitted.bottom_right),
        tuple(cut(*flags[i]) if is_set else apply("Not", cut(*flags[i])) for i, is_set in required.items()),
        frozenset(table[~visible].tolist()),
        frozenset(pair for pair in needs | fitted.needs if pair[0] != pair[1]),
        fitted.lengths,
        _cases(table, visible),
    )


def _cases(table: NDArray[Any], visible: NDArray[Any]) -> tuple[tuple[float, float], tuple[float, float]] | None:
    rows, columns = visible.any(1), visible.any(0)
    levels = [set(table[np.ix_(r, c)].flat) or {-math.inf} for r in (rows, ~rows) for c in (columns, ~columns)]
    if any(len(own) > 1 for own in levels):
        return None
    a, b, c, d = (float(own.pop()) for own in levels)
    return (a, b), (c, d)


def _in_order(
    limits: Sequence[Limit], frame: Frame, bottom_right: bool | None
) -> tuple[Sequence[int], frozenset[tuple[Dim, Dim]]] | None:
    """A number for each limit that sorts them as their bounds, and what it takes for that order to hold."""
    bounds = [limit.bound for limit in limits]
    if all(at_most(a, b) or at_most(b, a) for a, b in itertools.combinations(bounds, 2)):
        return [sum(at_most(other, bound) for other in bounds) for bound in bounds], frozenset()
    fitted: Fit | None = fit(limits, frame, bottom_right, has_left=True)
    return fitted and (fitted.offsets, fitted.needs)
