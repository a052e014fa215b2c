"""Turns what is done to the scores into a band, a mask and a bias, keeping the answer of fully hidden rows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph.dims import Dim
from ortops._fusion.masks import faint
from ortops._fusion.masks.bands import Band, Frame
from ortops._fusion.masks.faint import Faint
from ortops._fusion.masks.filters import KeyFilter, ScoreChange, as_filter
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import Term, all_of, apply, scalar
from ortops._operators.softmax_dropout import SWALLOWS

# Here float32 has steps of 64. Where dropout rules out a `faint_bias`, such a fill is written as a sum.
_NEARLY_SWALLOWS = -1e9
# A sum of more is kept whole. Summands that share their own summands would be exponentially many.
_MOST_PIECES = 32


@dataclass(frozen=True)
class Masking:
    band: Band
    mask: Term | None
    bias: Term | None
    mean_of_hidden_rows: bool
    # Pairs of sizes that must be equal for the band to be the graph's.
    needs: frozenset[tuple[Dim, Dim]]
    faint: Faint | None = None


def resolve(
    steps: Sequence[ScoreChange],
    reader: TermReader,
    frame: Frame,
    given: Band,
    may_average: bool,
    may_be_faint: bool = False,
    has_sink: bool = False,
) -> Masking:
    """`given` is a band that already hides keys. Without `may_average`, a fully hidden row can only give zeros.

    `may_be_faint` allows a `faint_bias`. A sink is a moderate score in every row, beside which no hidden key counts.
    """
    pieces: list[ScoreChange] = []
    for step in steps:
        parts = list(itertools.islice(_pieces(step, is_alone=len(steps) == 1), _MOST_PIECES + 1))
        is_whole = len(parts) > _MOST_PIECES or _is_band_only_as_a_whole(step, parts, frame)
        pieces += [step] if is_whole else parts
    filters: dict[int, KeyFilter] = {}
    band = given
    for index, piece in enumerate(pieces):
        if (key_filter := as_filter(piece, frame, band.bottom_right)) is not None:
            filters[index], band = key_filter, band.within(key_filter.band)

    # Minus infinity means what a mask means. A finite constant does so only where some key stays visible.
    finite = [index for index, key_filter in filters.items() if key_filter.levels - {-math.inf} and not has_sink]
    biases = [index for index in range(len(pieces)) if index not in filters]
    lengths = [(frame.queries, frame.keys), *filter(None, (key_filter.lengths for key_filter in filters.values()))]
    shows_a_key = any(band.shows_a_key_to_all(*pair) for pair in lengths)
    can_be_empty = any(key_filter.flags for key_filter in filters.values()) or not shows_a_key
    averages = bool(finite) and can_be_empty
    is_exact = not any(pieces[index].fill is not None or reader.may_hide(pieces[index].term) for index in biases)
    if averages:
        is_exact = is_exact and may_average and given[:2] == Band()[:2] and _is_level(pieces, filters)
    if finite and not is_exact:
        if may_be_faint and (parting := faint.part(pieces, filters, given)) is not None:
            return _masking(parting.band, parting.mask, parting.bias, False, parting.used, parting.faint)
        last_fill = max((index for index in finite if pieces[index].fill is not None), default=-1)
        filters = {
            index: key_filter for index, key_filter in filters.items() if index not in finite and index > last_fill
        }
        averages = False

    rest = [piece for index, piece in enumerate(pieces) if index not in filters] if filters else steps
    mask = all_of(flag for key_filter in filters.values() for flag in key_filter.flags)
    band = functools.reduce(Band.within, (key_filter.band for key_filter in filters.values()), given)
    return _masking(band, mask, _as_bias(rest), averages, filters.values())


def _masking(
    band: Band, mask: Term, bias: Term, averages: bool, used: Iterable[KeyFilter], faint: Faint | None = None
) -> Masking:
    needs = frozenset(pair for key_filter in used for pair in key_filter.needs)
    return Masking(band, None if mask.number == 1 else mask, None if bias.number == 0 else bias, averages, needs, faint)


def _pieces(step: ScoreChange, is_alone: bool) -> Iterator[ScoreChange]:
    """The steps that one step is made of, so that a band can be parted from a bias."""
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


def _is_band_only_as_a_whole(step: ScoreChange, parts: Sequence[ScoreChange], frame: Frame) -> bool:
    """Padding may be filled in just where a causal mask shows a key, which alone is neither padding nor a band."""
    fills = [as_filter(part, frame, None) for part in parts if part.fill is not None and part is not step]
    if not any(flag.has_limit for key_filter in fills if key_filter is not None for flag in key_filter.flags):
        return False
    whole = as_filter(step, frame, None)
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


def _as_bias(steps: Sequence[ScoreChange]) -> Term:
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
    return bias
