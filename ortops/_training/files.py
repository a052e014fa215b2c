"""Writing checkpoints."""

from __future__ import annotations

import os
import re
from pathlib import Path

import onnx_ir as ir

from ortops._files import load_model, save_model
from ortops._files.reading import DATA_FILES


def save_checkpoint(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Over 2 GB a checkpoint is two files. Its data then takes a new name, so the old pair is whole until the end.

    Only the data of the checkpoint that is replaced goes: a file of such a name may serve one that was renamed.
    """
    target = Path(path)
    data_name = re.compile(rf"{re.escape(target.name)}(\.\d+)?\.data")
    beside = [file for file in target.parent.iterdir() if data_name.fullmatch(file.name)]
    replaced = _data_files_of(target) if beside else set()
    model.meta[DATA_FILES] = {file.resolve() for file in beside}
    if save_model(model, target) is not None:
        for file in beside:
            if file.resolve() in replaced:
                file.unlink()


def _data_files_of(path: Path) -> set[Path]:
    try:
        return set(load_model(path).meta[DATA_FILES])
    except (OSError, ValueError):  # absent or damaged, so nothing is known to be its own
        return set()
