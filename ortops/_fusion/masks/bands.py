"""Places the limits of a mask relative to the queries, as the kernel does, and says which sizes that rests on.

A mask counts queries and keys in its own way: from the cache, from `attention_mask`, or from a stored table. The kernel
counts those that it is given. Where the graph does not prove the two counts equal, each run has to check it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ortops._fusion.graph.dims import Dim, at_most, is_never_one, sides
from ortops._fusion.graph.knowledge import Knowledge
from ortops._fusion.graph.symbols import SLICE
from ortops._fusion.masks.terms import Limit
from ortops._operators.attention import OPEN

_Needs: TypeAlias = frozenset[tuple[Dim, Dim]]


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


class Frame(NamedTuple):
    """How many queries and keys the kernel will count."""

    facts: Knowledge
    queries: Dim
    keys: Dim


class Fit(NamedTuple):
    """Each limit lies its offset after the query's position, if the sizes in `needs` are equal."""

    bottom_right: bool | None
    offsets: tuple[int, ...]
    needs: _Needs
    lengths: tuple[Dim, Dim] | None


def fit(limits: Sequence[Limit], frame: Frame, bottom_right: bool | None, has_left: bool) -> Fit | None:
    """The alignment that rests on least. With `has_left`, a limit also hides what lies before it."""
    if not limits:
        return Fit(None, (), frozenset(), None)
    fits = []
    for side in (False, True) if bottom_right is None else (bottom_right,):
        ways = [min(_ways(one, frame, side, has_left), key=_cost, default=None) for one in limits]
        if found := [way for way in ways if way is not None and None not in ways]:
            needs = frozenset(pair for way in found for pair in way.needs)
            fits.append(Fit(side, tuple(way.offsets[0] for way in found), needs, found[-1].lengths))
    # With static shapes either will do, and the one that makes the band causal reads best.
    return min(fits, key=lambda one: (_cost(one), max(one.offsets) != 0), default=None)


def _cost(one: Fit) -> int:
    return len(one.needs)


def _ways(limit: Limit, frame: Frame, bottom_right: bool, has_left: bool) -> Iterator[Fit]:
    facts, queries, keys = frame
    rows = _unless_proven(facts, limit.queries, queries, is_broadcast=True)
    columns = _unless_proven(facts, limit.keys, keys, is_broadcast=True)
    # A mask of queries by queries is meant to be broadcast: it lets one new token see a whole cache.
    spreads = limit.keys == limit.queries and queries != keys and not facts.share_a_name(queries, keys)
    for own_queries, own_keys in ((limit.queries, limit.keys), (queries, keys)):
        cached = own_keys - own_queries if bottom_right else 0
        offset = limit.bound - cached
        offset = offset if isinstance(offset, int) else facts.likely(offset)
        if not isinstance(offset, int):
            continue
        if bottom_right:
            place = _unless_proven(facts, own_keys, limit.bound - offset + own_queries)
            lengths = own_queries, limit.bound - offset + own_queries
        else:
            place, lengths = _unless_proven(facts, limit.bound, offset), (own_queries, own_keys)
        # A causal mask that is broadcast over the keys has one query, which sees all keys as it does in the kernel.
        is_causal = bottom_right and not has_left and offset >= 0 and at_most(offset, limit.bound)
        if is_causal and own_keys == limit.keys and own_queries == limit.queries:
            yield Fit(bottom_right, (offset,), rows | place, lengths)
        elif not (columns and spreads):
            yield Fit(bottom_right, (offset,), rows | columns | place, lengths)


def _unless_proven(facts: Knowledge, own: Dim, wanted: Dim, is_broadcast: bool = False) -> _Needs:
    """What it takes for `own` to be `wanted`. With `is_broadcast`, it is known to be that or 1."""
    if own == wanted or (is_broadcast and is_never_one(own)):
        return frozenset()
    formula = facts.symbols.formula(own)
    if formula is not None and formula.op == SLICE and formula.args[1] == 0:
        whole, _, end = formula.args
        if end != wanted and facts.likely(end) == facts.likely(wanted):
            # Each layer cuts the mask to its own keys. Layers share the one of these two checks that costs more.
            return frozenset({sides(end - wanted), (facts.unknown(SLICE, whole, 0, wanted), wanted)})
    return frozenset({sides(own - wanted)})
