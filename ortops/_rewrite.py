"""`ortops.fuse` and `ortops.lower`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import onnx
import onnx_ir as ir

from ortops._files import check_writable, load_model, save_model, to_proto
from ortops._fusion import fuse_model
from ortops._fusion.editing.report import Report
from ortops._lowering import lower_model
from ortops._options import Options, Precision

_Result = TypeVar("_Result")


def fuse(
    model: onnx.ModelProto | str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    unpad: bool = False,
    precision: Precision | None = None,
) -> tuple[onnx.ModelProto, Report]:
    """Replace the attention and deformable attention in `model` by our operators. `model` is left unchanged.

    With `unpad`, no work is done for padding, and padded positions of the outputs are zeros. With a `precision`,
    "float32", "bfloat16" or "int8", the linear layers become our operators too.

    Returns the fused model and a report (`print` it, or call `to_dict()`). Without `output` the model holds its own
    weights, which limits it to 2 GB. With `output` it is written there atomically and returned as written: weights
    that were external data, or exceed 2 GB, are streamed to a data file and not loaded.
    """
    return _rewrite(partial(fuse_model, options=Options(unpad, precision)), model, output)


def lower(
    model: onnx.ModelProto | str | os.PathLike[str], output: str | os.PathLike[str] | None = None
) -> onnx.ModelProto:
    """Replace our operators in `model` by standard ONNX. `model`, `output` and the result are as in `fuse`.

    Raises `ValueError`, naming the nodes, for a backward pass or active dropout.
    """
    return _rewrite(lower_model, model, output)[0]


def _rewrite(
    change: Callable[[ir.Model], _Result],
    source: onnx.ModelProto | str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
) -> tuple[onnx.ModelProto, _Result]:
    if output is not None:
        check_writable(output)
    model = load_model(source)
    result = change(model)
    if output is None:
        return to_proto(model), result
    save_model(model, output)
    return onnx.load(output, format="protobuf", load_external_data=False), result
