"""`ortops verify`."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._cli.display import inputs_text, print_json, print_table, shape_text
from ortops._cli.feeds import Feeds, make_feeds
from ortops._cli.interface import read_interfaces
from ortops._cli.running import Runner

_TOLERANCE = 1e-3
# For models with weights, inputs or outputs of these types: about ten roundings.
_HALF_TOLERANCES = {ir.DataType.FLOAT16: 1e-2, ir.DataType.BFLOAT16: 8e-2}


@dataclasses.dataclass(frozen=True)
class Comparison:
    name: str
    agrees: bool
    shape: tuple[int, ...] | None = None
    error: float | None = None  # the largest absolute difference
    largest: float | None = None  # the largest finite magnitude in A
    note: str = ""


def run(arguments: argparse.Namespace) -> int:
    interfaces = read_interfaces([arguments.reference, arguments.candidate])
    feeds = make_feeds(interfaces, dict(arguments.shape), arguments.inputs)
    _make_the_same(*feeds)
    expected, actual = (
        dict(_arrays(Runner(interface.path, inputs, arguments.threads).run()))
        for interface, inputs in zip(interfaces, feeds, strict=True)
    )
    dtypes = interfaces[0].dtypes | interfaces[1].dtypes
    tolerance = max([_TOLERANCE, *(allowed for dtype, allowed in _HALF_TOLERANCES.items() if dtype in dtypes)])
    # Whole numbers are labels and indices, where near is wrong.
    tolerance, for_integers = (tolerance, 0.0) if arguments.tolerance is None else (arguments.tolerance,) * 2
    comparisons = [
        _compare(name, expected.get(name), actual.get(name), tolerance, for_integers) for name in expected | actual
    ]
    agree = all(comparison.agrees for comparison in comparisons)
    shapes = {name: array.shape for name, array in feeds[0].items()}
    if arguments.json:
        outputs = [dataclasses.asdict(comparison) for comparison in comparisons]
        print_json({"agree": agree, "tolerance": tolerance, "inputs": shapes, "outputs": outputs})
    else:
        print(f"Inputs: {inputs_text(shapes)}")
        print_table([("output", "shape", "error", "largest", "relative", ""), *map(_row, comparisons)], range(2, 5))
        verdict = "agree within" if agree else "differ; the tolerance is"
        print(f"The models {verdict} {tolerance:g} of each output's largest value.")
    return 0 if agree else 1


def _make_the_same(first: Feeds, second: Feeds) -> None:
    """Round an input that has a narrower type in one model in the other too."""
    if first.keys() != second.keys():
        raise ValueError(f"the models take different inputs: A has {', '.join(first)}, and B has {', '.join(second)}")
    for name, a in first.items():
        b = second[name]
        if a.shape != b.shape:
            raise ValueError(f"input {name!r} is {shape_text(a.shape)} in A and {shape_text(b.shape)} in B")
        if a.dtype != b.dtype:
            narrower = min(a, b, key=lambda array: array.itemsize)
            first[name], second[name] = narrower.astype(a.dtype), narrower.astype(b.dtype)


def _arrays(outputs: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """The outputs, with each item of a sequence or a map on its own."""
    for name, output in outputs.items():
        if isinstance(output, list | dict):
            items = output.items() if isinstance(output, dict) else enumerate(output)
            yield from _arrays({f"{name}[{key}]": item for key, item in items})
        else:
            yield name, np.asarray(output)


def _compare(
    name: str, a: NDArray[Any] | None, b: NDArray[Any] | None, tolerance: float, for_integers: float
) -> Comparison:
    if a is None or b is None:
        return Comparison(name, False, note=f"only in {'B' if a is None else 'A'}")
    if a.shape != b.shape:
        return Comparison(name, False, a.shape, note=f"{shape_text(b.shape)} in B")
    if a.dtype.kind not in "biuf" or b.dtype.kind not in "biuf":
        return Comparison(name, bool(np.array_equal(a, b)), a.shape)
    finite = np.isfinite(a) & np.isfinite(b)
    x, y = a[finite].astype(np.float64), b[finite].astype(np.float64)
    largest = float(np.abs(x).max(initial=0))
    error = float(np.abs(np.subtract(x, y, out=y), out=y).max(initial=0))
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return Comparison(name, False, a.shape, error, largest, "NaN or infinity in different places")
    allowed = tolerance if a.dtype.kind == "f" else for_integers
    agrees = error <= allowed * largest if allowed else bool(np.array_equal(a, b, equal_nan=True))
    note = "" if finite.all() else f"{finite.size - x.size} of {finite.size} are NaN or infinite in both"
    return Comparison(name, agrees, a.shape, error, largest, note)


def _row(comparison: Comparison) -> tuple[str, ...]:
    error, largest = comparison.error, comparison.largest
    relative = error / largest if error is not None and largest else None
    return (
        comparison.name,
        "" if comparison.shape is None else shape_text(comparison.shape),
        *("" if number is None else f"{number:.2e}" for number in (error, largest, relative)),
        ("ok" if comparison.agrees else "DIFFERS") + (f": {comparison.note}" if comparison.note else ""),
    )
