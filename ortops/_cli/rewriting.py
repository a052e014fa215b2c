"""What `fuse` and `lower` share: one file in, one file out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import onnx_ir as ir

from ortops._files import check_writable, load_model, save_model
from ortops._text import printable

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Rewritten(Generic[_Result]):
    model: ir.Model
    result: _Result
    output: str | None  # None if nothing was written
    data_file: Path | None

    def files(self) -> dict[str, str | None]:
        return {"output": self.output, "data_file": None if self.data_file is None else str(self.data_file)}

    def __str__(self) -> str:
        weights = "" if self.data_file is None else f" and its weights, {self.data_file}; keep the two together"
        return printable(f"Wrote {self.output}{weights}.")


def rewrite(
    change: Callable[[ir.Model], _Result],
    source: str,
    output: str,
    is_wanted: Callable[[_Result], bool] = lambda _: True,
) -> Rewritten[_Result]:
    model = load_model(source)
    check_writable(output)
    result = change(model)
    if not is_wanted(result):
        return Rewritten(model, result, None, None)
    return Rewritten(model, result, output, save_model(model, output))
