"""How far one model's outputs are from another's, as sums that can be added up over several runs."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortops._cli.display import shape_text
from ortops._options import Padding

Arrays = Mapping[str, NDArray[Any]]

# A fill, such as -1e9 for a banned token, is at least this large, and this many binary orders above all the rest.
_SMALLEST_FILL_ORDER, _GAP_IN_ORDERS = 8, 4


@dataclass(frozen=True)
class Difference:
    """Between an output of A and of B. Fills count only in `fill_error`, lest they set the scale for the rest."""

    mismatch: str = ""  # what makes the two incomparable
    is_whole: bool = False  # labels, indices or text
    size: int = 0
    finite: int = 0
    unequal: int = 0
    # From the run in which their ratio is highest: the largest absolute difference, and the largest magnitude in A.
    error: float = 0
    largest: float = 0
    peak: float = 0  # the largest absolute difference in any run
    fill_error: float = 0  # as a share of the fill itself
    # Sums of products, in units of `unit` squared so that none overflows; d is the difference.
    unit: float = 0
    aa: float = 0
    bb: float = 0
    dd: float = 0

    @property
    def relative(self) -> float:
        return max(_ratio(self.error, self.largest), self.fill_error)

    @property
    def distance(self) -> float:
        """|a - b| / |a|. For equally long vectors that is sqrt(2 * (1 - cosine)), and it sees a wrong length too."""
        return math.sqrt(_ratio(self.dd, self.aa))

    @property
    def cosine(self) -> float | None:
        lengths = math.sqrt(self.aa * self.bb)
        return max(-1.0, min(1.0, (self.aa + self.bb - self.dd) / 2 / lengths)) if lengths else None

    def __add__(self, other: Difference) -> Difference:
        worse = max(self, other, key=lambda one: (_ratio(one.error, one.largest), one.largest))
        unit = max(self.unit, other.unit)
        own, theirs = (_ratio(one.unit, unit) ** 2 for one in (self, other))
        return Difference(
            self.mismatch or other.mismatch,
            self.is_whole or other.is_whole,
            self.size + other.size,
            self.finite + other.finite,
            self.unequal + other.unequal,
            worse.error,
            worse.largest,
            max(self.peak, other.peak),
            max(self.fill_error, other.fill_error),
            unit,
            own * self.aa + theirs * other.aa,
            own * self.bb + theirs * other.bb,
            own * self.dd + theirs * other.dd,
        )


def flattened(outputs: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """The outputs, with each item of a sequence or a map on its own."""
    for name, output in outputs.items():
        if isinstance(output, list | dict):
            items = output.items() if isinstance(output, dict) else enumerate(output)
            yield from flattened({f"{name}[{key}]": item for key, item in items})
        else:
            yield name, np.asarray(output)


def differences(
    expected: Arrays, actual: Arrays, feeds: Arrays, paddings: Sequence[Padding], *, excuses_nan: bool
) -> dict[str, Difference]:
    """By output. Padding that one of the models skips is left out, and with `excuses_nan` so is what is NaN in A."""
    found = {}
    for name in {**expected, **actual}:
        a, b = expected.get(name), actual.get(name)
        if a is None or b is None:
            found[name] = Difference(f"only in {'B' if a is None else 'A'}")
        elif a.shape != b.shape:
            found[name] = Difference(f"{shape_text(a.shape)} against {shape_text(b.shape)}")
        else:
            counts = _real_positions(name, (a, b), feeds, paddings)
            if excuses_nan and a.dtype.kind == "f":
                counts = counts & ~np.isnan(a)
            found[name] = _difference(a[counts], b[counts])
    return found


def _real_positions(
    output: str, results: tuple[NDArray[Any], NDArray[Any]], feeds: Arrays, paddings: Sequence[Padding]
) -> NDArray[np.bool_]:
    """Where the graph computes its own mask, only the zeros in a result tell which tokens it took for padding."""
    shape = results[0].shape
    real = np.ones((1,) * len(shape), bool)
    for padding in (padding for padding in paddings if output in padding.outputs):
        axes = padding.outputs[output]
        if not all(0 <= axis < len(shape) for axis in axes):
            continue
        others, sizes = tuple(axis for axis in range(len(shape)) if axis not in axes), [shape[axis] for axis in axes]
        if padding.mask not in feeds:
            real = real & results[0].any(others, keepdims=True) & results[1].any(others, keepdims=True)
        elif feeds[padding.mask].size == np.prod(sizes):
            mask = (feeds[padding.mask] != padding.value).reshape(sizes)
            real = real & np.expand_dims(mask.transpose(np.argsort(axes)), others)
    return np.broadcast_to(real, shape)


def _difference(a: NDArray[Any], b: NDArray[Any]) -> Difference:
    if a.dtype.kind not in "biuf" or b.dtype.kind not in "biuf":
        return Difference("" if np.array_equal(a, b) else "not equal", True, a.size, a.size)
    finite = np.isfinite(a) & np.isfinite(b)
    mismatch = "" if np.array_equal(a[~finite], b[~finite], equal_nan=True) else "NaN or infinity in different places"
    counts = Difference(mismatch, a.dtype.kind != "f", a.size, int(finite.sum()), int((finite & (a != b)).sum()))
    x, y = a[finite].astype(np.float64), b[finite].astype(np.float64)
    fills = np.zeros(x.shape, bool) if counts.is_whole else _fills(x)
    fill_error = float(np.abs(y[fills] / x[fills] - 1).max(initial=0))
    x, y = x[~fills], y[~fills]
    largest = float(np.abs(x).max(initial=0))
    unit = max(largest, float(np.abs(y).max(initial=0)))
    if not unit:
        return replace(counts, fill_error=fill_error)
    x /= unit
    y /= unit
    d = x - y
    error = min(float(np.abs(d).max()) * unit, sys.float_info.max)
    aa, bb, dd = (float(np.einsum("i,i", v, v)) for v in (x, y, d))
    return replace(
        counts, error=error, largest=largest, peak=error, fill_error=fill_error, unit=unit, aa=aa, bb=bb, dd=dd
    )


def _fills(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    orders = np.maximum(np.frexp(values)[1], 0)
    present = np.flatnonzero(np.bincount(orders))
    after_gap = present[1:][(np.diff(present) > _GAP_IN_ORDERS) & (present[1:] > _SMALLEST_FILL_ORDER)]
    return np.asarray(orders >= after_gap[0]) if after_gap.size else np.zeros(values.shape, bool)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0
