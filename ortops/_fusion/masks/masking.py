"""Turns what is done to the scores into a band, a mask and a bias, keeping the answer of fully hidden rows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph.dims import Dim
from ortops._fusion.masks.filters import Band, KeyFilter, ScoreChange, as_filter
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BOOL, Term, apply, scalar

# Adding this or less leaves nothing of a score in float32, so it is the same as filling it in.
SWALLOWS = -1e15
# Here float32 has steps of 64. What a sum keeps of a score is rounding noise, so a fill may be written as a sum.
_NEARLY_SWALLOWS = -1e9
# A sum of more is kept whole. Summands that share their own summands would be exponentially many.
_MOST_PIECES = 32


@dataclass(frozen=True)
class Masking:
    band: Band
    mask: Term | None
    bias: Term | None
    mean_of_hidden_rows: bool


def resolve(
    steps: Sequence[ScoreChange], reader: TermReader, queries: Dim, keys: Dim, given: Band, may_average: bool
) -> Masking:
    """`given` is a band that already hides keys. Without `may_average`, a fully hidden row can only give zeros."""
    pieces: list[ScoreChange] = []
    for step in steps:
        parts = list(itertools.islice(_pieces(step, is_alone=len(steps) == 1), _MOST_PIECES + 1))
        is_whole = len(parts) > _MOST_PIECES or _is_rule_only_as_a_whole(step, parts, queries, keys)
        pieces += [step] if is_whole else parts
    filters: dict[int, KeyFilter] = {}
    band = given
    for index, piece in enumerate(pieces):
        if (key_filter := as_filter(piece, queries, keys, band.bottom_right)) is not None:
            filters[index], band = key_filter, band.within(key_filter.band)

    # Minus infinity means what a mask means. A finite constant does so only where some key stays visible.
    finite = [index for index, key_filter in filters.items() if key_filter.levels - {-math.inf}]
    biases = [index for index in range(len(pieces)) if index not in filters]
    can_be_empty = any(key_filter.flags for key_filter in filters.values()) or not band.shows_a_key_to_all(
        queries, keys
    )
    averages = bool(finite) and can_be_empty
    is_exact = not any(pieces[index].fill is not None or reader.may_hide(pieces[index].term) for index in biases)
    if averages:
        is_exact = is_exact and may_average and given[:2] == Band()[:2] and _is_level(pieces, filters)
    if finite and not is_exact:
        last_fill = max((index for index in finite if pieces[index].fill is not None), default=-1)
        filters = {
            index: key_filter for index, key_filter in filters.items() if index not in finite and index > last_fill
        }
        averages = False

    rest = [piece for index, piece in enumerate(pieces) if index not in filters] if filters else steps
    mask = scalar(True, BOOL)
    for flag in dict.fromkeys(flag for key_filter in filters.values() for flag in key_filter.flags):
        mask = apply("And", mask, flag)
    band = functools.reduce(Band.within, (key_filter.band for key_filter in filters.values()), given)
    return Masking(band, None if mask.number == 1 else mask, _as_bias(rest), averages)


def _pieces(step: ScoreChange, is_alone: bool) -> Iterator[ScoreChange]:
    """The steps that one step is made of, so that a rule can be parted from a bias."""
    core = step.term.core
    if step.fill is None and core.op == "Add":
        for summand in core.args:
            yield from _pieces(ScoreChange(summand), is_alone=False)
        return
    if step.fill is None and core.op == "Where" and _can_be_written(core.args[0]):
        condition, chosen, other = core.args
        for visible, bias, fill in ((condition, chosen, other), (apply("Not", condition), other, chosen)):
            level = fill.number
            if bias.number is None and level is not None and level <= (SWALLOWS if is_alone else -math.inf):
                yield from _pieces(ScoreChange(bias), is_alone=False)
                yield ScoreChange(visible, level)
                return
    yield step


def _is_rule_only_as_a_whole(step: ScoreChange, parts: Sequence[ScoreChange], queries: Dim, keys: Dim) -> bool:
    """Padding may be filled in just where a causal mask shows a key, which alone is neither padding nor a band."""
    fills = [as_filter(part, queries, keys, None) for part in parts if part.fill is not None and part is not step]
    if not any(flag.has_limit for key_filter in fills if key_filter is not None for flag in key_filter.flags):
        return False
    whole = as_filter(step, queries, keys, None)
    return whole is not None and len(whole.levels) == 1


def _can_be_written(term: Term) -> bool:
    return term.source is not None or not term.has_limit


def _is_level(pieces: Sequence[ScoreChange], filters: dict[int, KeyFilter]) -> bool:
    """Whether all hidden scores end up equal, so that a fully hidden row gives the mean of the values."""
    hiding = [index for index, key_filter in filters.items() if key_filter.levels]
    levels = {level for index in hiding for level in filters[index].levels}
    if len(levels) != 1 or any(pieces[index].fill is None for index in hiding[1:]):
        return False
    is_last = all(index in filters for index in range(hiding[0], len(pieces)))
    return min(levels) <= SWALLOWS or (pieces[hiding[0]].fill is not None and is_last)


def _as_bias(steps: Sequence[ScoreChange]) -> Term | None:
    dtypes = {step.term.dtype for step in steps if step.fill is None}
    dtype = dtypes.pop() if len(dtypes) == 1 and all(step.fill is None for step in steps) else ir.DataType.FLOAT
    bias = scalar(0.0, dtype)
    for term, fill in steps:
        if fill is None:
            bias = apply("Add", bias, apply("Cast", term, dtype=dtype))
        elif fill <= _NEARLY_SWALLOWS:
            bias = apply("Where", term, bias, scalar(fill, dtype))
        else:
            raise NearMissError(f"it fills scores with {fill:g}, and keys so filled can still count")
    return None if bias.number == 0 else bias
