"""Text for a terminal."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortops._text import printable

if TYPE_CHECKING:
    from tqdm import tqdm


def one_line(message: str) -> str:
    return printable(" ".join(line.strip() for line in message.strip().split("\n")))


def print_table(rows: Sequence[Sequence[str]], numeric: range = range(0)) -> None:
    """Print aligned columns; those in `numeric` are aligned on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(padded).rstrip())


def progress_bar(**settings: Any) -> tqdm[Any]:
    """On standard error if that is a terminal, and gone when it is closed."""
    from tqdm import tqdm

    columns, rows = shutil.get_terminal_size()  # Left to itself, tqdm draws nothing on a terminal that has no size.
    return tqdm(leave=False, disable=None, ncols=columns - 1, nrows=rows, **settings)


def print_json(content: Mapping[str, Any]) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def inputs_text(shapes: Mapping[str, Sequence[int]], most: int = 5) -> str:
    parts = [f"{name} {shape_text(shape)}" for name, shape in shapes.items()]
    more = f" and {len(parts) - most} more" if len(parts) > most else ""
    return printable(", ".join(parts[:most]) + more) or "none"
