"""The options that every export function shares, and writing the result."""

from __future__ import annotations

import os
from typing import BinaryIO

import onnx
import onnx_ir as ir

from ortops._files import check_writable, save_model, to_proto
from ortops._operators.signature import MIN_OPSET

Destination = str | os.PathLike[str] | BinaryIO


def check_destination(f: object) -> None:
    """Fail before the long work, not after it."""
    if isinstance(f, str | os.PathLike):
        check_writable(f)
    elif not hasattr(f, "write"):
        raise TypeError(f"f: expected a path or a binary file object, got {type(f).__name__}")


def check_opset(opset: int | None) -> None:
    newest = onnx.defs.onnx_opset_version()
    if opset is not None and not MIN_OPSET <= opset <= newest:
        raise ValueError(f"opset_version: expected {MIN_OPSET} to {newest}, got {opset}")


def write(model: ir.Model, f: Destination, *, external_data: bool) -> None:
    if isinstance(f, str | os.PathLike):
        save_model(model, f, external_data=external_data)
        return
    try:
        proto = to_proto(model)
    except ValueError as error:
        raise ValueError("f: expected a path for a model over 2 GB, whose weights need a file of their own") from error
    f.write(proto.SerializeToString())
