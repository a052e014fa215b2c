"""Writing checkpoints, and trained weights into another model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from ortops._files import load_model, save_model
from ortops._files.reading import DATA_FILES

# Batch norm reads this buffer in training only, so no inference model has it.
_TRAINING_ONLY = "num_batches_tracked"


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


def replace_weights(model: ir.Model, weights: Sequence[tuple[Sequence[str], NDArray[Any]]], strict: bool) -> None:
    """Each of `weights` comes with all its names: an exporter keeps tied weights under any one."""
    initializers: Mapping[str, ir.Value] = model.graph.initializers
    absent = [names[0] for names, _ in weights if not any(name in initializers for name in names)]
    missing = [name for name in absent if name.rpartition(".")[2] != _TRAINING_ONLY]
    if len(absent) == len(weights) or (missing and strict):
        raise ValueError(
            f"the inference model lacks {len(missing)} of the {len(weights)} trained weights, such as {missing[:3]}; "
            "export it with optimize=False, which keeps their names, and give as `prefix` what only the training "
            "model puts before them"
        )
    for names, array in weights:
        for value in (initializers[name] for name in names if name in initializers):
            old = value.const_value
            assert old is not None
            if old.shape.numpy() != array.shape:
                raise ValueError(f"{value.name!r}: expected shape {list(array.shape)}, got {list(old.shape.numpy())}")
            value.const_value = ir.tensor(array.astype(old.dtype.numpy(), copy=False), name=value.name)
