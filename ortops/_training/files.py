"""Writing checkpoints, and trained weights into another model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._files import save_model
from ortops._files.reading import DATA_FILES
from ortops._files.tensors import tensors_of

_MAY_NEED_TWO_FILES = onnx.checker.MAXIMUM_PROTOBUF // 2


def save_checkpoint(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Over 2 GB a checkpoint is two files. Its data then takes a new name, so the old pair is whole until the end."""
    target = Path(path)
    is_large = sum(tensor.nbytes for tensor in tensors_of(model)) > _MAY_NEED_TWO_FILES
    candidates = (target.with_name(f"{target.name}{number}.data") for number in ("", ".1"))
    earlier = sorted((file for file in candidates if is_large and file.is_file()), key=os.path.getmtime)
    model.meta[DATA_FILES] = {file.resolve() for file in earlier}
    if save_model(model, target) is not None:
        for file in earlier:
            file.unlink()


def replace_weights(model: ir.Model, weights: Sequence[tuple[Sequence[str], NDArray[Any]]], strict: bool) -> None:
    """Each of `weights` comes with all its names: an exporter keeps tied weights under any one."""
    initializers: Mapping[str, ir.Value] = model.graph.initializers
    missing = [names[0] for names, _ in weights if not any(name in initializers for name in names)]
    if len(missing) == len(weights) or (missing and strict):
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
