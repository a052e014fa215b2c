"""Whether a difference between two outputs is a fault, given the tolerance and the model's own noise."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from ortops._cli.differences import Difference

# How many times the noise a right model may be off: over a whole output, and at its worst element.
_DISTANCE_MARGIN, _PEAK_MARGIN = 3, 6
# A model that is allowed to be further off than this could be a different one. It is a cosine of about 0.9.
_DROWNING_DISTANCE = 0.45
# In a lower precision near ties fall either way, so this share of labels may change.
_FEW_LABELS, _MANY_LABELS = 0.1, 0.5


class Verdict(enum.Enum):
    """From the best to the worst, with the exit status."""

    AGREE = 0
    UNKNOWN = 2
    DIFFER = 1


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    note: str = ""
    noise: Difference | None = None  # if it had a say


def within_tolerance(found: Difference, tolerance: float, for_whole_numbers: float) -> Judgement:
    allowed = for_whole_numbers if found.is_whole else tolerance
    if found.mismatch or (found.relative > allowed if allowed else found.unequal):
        return Judgement(Verdict.DIFFER, found.mismatch)
    if found.size and not found.finite:
        return Judgement(Verdict.UNKNOWN, "all of it is NaN or infinite in both")
    rest = found.size - found.finite
    return Judgement(Verdict.AGREE, f"{rest} of {found.size} are NaN or infinite in both" if rest else "")


def within_noise(found: Difference, noises: Sequence[Difference], is_rounded: bool) -> Judgement:
    """For an output beyond the tolerance. `noises` compare A with its variants; `is_rounded` is a lower precision."""
    if unsteady := next((noise.mismatch for noise in noises if noise.mismatch), None):
        return Judgement(Verdict.UNKNOWN, f"rounding alone changes A's result: {unsteady}")
    if found.mismatch or not noises:
        return Judgement(Verdict.DIFFER, found.mismatch)
    noise = max(noises, key=lambda one: one.distance)
    if found.is_whole:
        return _labels(found, max(one.unequal for one in noises), is_rounded)
    allowed, peak = _DISTANCE_MARGIN * noise.distance, _PEAK_MARGIN * max(one.peak for one in noises)
    if (
        found.distance > allowed
        or found.peak > peak
        or found.fill_error > _PEAK_MARGIN * max(one.relative for one in noises)
    ):
        return Judgement(Verdict.DIFFER, noise=noise)
    if allowed > _DROWNING_DISTANCE:
        return Judgement(Verdict.UNKNOWN, "A's own noise drowns the comparison", noise)
    return Judgement(Verdict.AGREE, "within the noise", noise)


def _labels(found: Difference, unsteady: int, is_rounded: bool) -> Judgement:
    note, share = f"{found.unequal} of {found.size} differ", found.unequal / found.size
    if is_rounded and share <= _FEW_LABELS:
        return Judgement(Verdict.AGREE, note)
    if unsteady and (share <= _MANY_LABELS or found.unequal <= _DISTANCE_MARGIN * unsteady):
        return Judgement(Verdict.UNKNOWN, f"{note}, and rounding alone changes {unsteady} in A")
    return Judgement(Verdict.DIFFER, note)
