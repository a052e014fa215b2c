"""Keeps a band and a mask for keys that finite constants hide, where a row may have nothing better than such keys.

The node then takes a second bias for them, `faint_bias`, and reads it only in those rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortops._fusion.masks.bands import Band
from ortops._fusion.masks.filters import HIDDEN, KeyFilter, ScoreChange
from ortops._fusion.masks.terms import Term, all_of, apply, scalar

_FLOAT = ir.DataType.FLOAT


class Faint(NamedTuple):
    """What the keys that the mask hides get in place of the bias, as do with `band` those outside the band."""

    bias: Term
    band: bool
    # Whether it also takes the place of their scores.
    fills: bool


class Parting(NamedTuple):
    band: Band
    mask: Term
    bias: Term
    faint: Faint
    # The filters whose bands went into `band`.
    used: list[KeyFilter]


def part(pieces: Sequence[ScoreChange], filters: Mapping[int, KeyFilter], given: Band) -> Parting | None:
    """Part the keys into visible and faint ones, if that keeps a fill exact or saves a dense bias."""
    last_fill = max((i for i, piece in enumerate(pieces) if piece.fill not in (None, -math.inf)), default=-1)
    final = {i: one for i, one in filters.items() if i > last_fill and one.levels <= {-math.inf}}
    fills = {i: piece for i, piece in enumerate(pieces) if piece.fill is not None and i <= last_fill}
    if any(i not in filters for i in fills):
        return None
    # These must stay fills. Only where faint keys are filled too does the node keep their scores out.
    erased = {i: one for i, one in final.items() if pieces[i].fill is not None}
    band = _narrowest(given, final)
    is_band_faint = band[:2] == Band()[:2]
    if fills and is_band_faint:
        used = {i: filters[i] for i in fills}
        band, mask = _narrowest(band, used), all_of(flag for one in used.values() for flag in one.flags)
    elif fills:
        used, mask = final, all_of(piece.term for piece in fills.values())
    else:
        banded = next((i for i, one in filters.items() if one.band[:2] != Band()[:2] and one.cases), None)
        if banded is None or not is_band_faint or erased:
            return None
        used, band, mask = {}, band.within(filters[banded].band), all_of(())
    is_band_faint = is_band_faint and band[:2] != Band()[:2]

    dtypes = {piece.term.dtype for piece in pieces if piece.fill is None}
    dtype = dtypes.pop() if len(dtypes) == 1 and all(piece.fill is None for piece in pieces) else _FLOAT
    # Where a faint key lies, if that is the same for all.
    is_outside = None if is_band_faint and mask.number is None else is_band_faint
    bias = faint = scalar(0.0, dtype)
    for index, piece in enumerate(pieces):
        if index in fills:
            level = scalar(piece.fill, dtype)
            # Every faint key has been filled by the last fill, or by an earlier one that left the same number.
            is_level = index == min(fills) or faint.number == level.number
            faint = level if is_level else apply("Where", piece.term, faint, level)
            continue
        one = filters.get(index)
        follows_band = one is not None and (index in used or one.band[:2] in (band[:2], Band()[:2]))
        inside = _as_sum(piece, one if follows_band else None, dtype, is_outside=False)
        outside = _as_sum(piece, one if follows_band else None, dtype, is_outside=is_outside)
        bias, faint = apply("Add", bias, inside), apply("Add", faint, outside)
        if one is not None and follows_band and one.cases:
            used = {**used, index: one}
    mask = all_of((mask, *(flag for one in erased.values() for flag in one.flags)))
    return Parting(band, mask, bias, Faint(faint, is_band_faint, bool(fills)), list((used | erased).values()))


def _narrowest(band: Band, filters: Mapping[int, KeyFilter]) -> Band:
    return functools.reduce(Band.within, (one.band for one in filters.values()), band)


def _as_sum(piece: ScoreChange, one: KeyFilter | None, dtype: ir.DataType, is_outside: bool | None) -> Term:
    """What a piece adds to keys that all lie inside its band, or all outside it, or with None anywhere."""
    if one is not None and one.cases is not None and (is_outside is not None or one.band[:2] == Band()[:2]):
        shown, hidden = one.cases[bool(is_outside) and one.band[:2] != Band()[:2]]
        assert hidden <= HIDDEN or not one.flags
        flags = all_of(() if shown == hidden else one.flags)
        return apply("Where", flags, scalar(shown, dtype), scalar(hidden, dtype))
    if piece.fill is None:
        return apply("Cast", piece.term, dtype=dtype)
    return apply("Where", piece.term, scalar(0.0, dtype), scalar(piece.fill, dtype))
