"""`amax` and `amin` for the exporter that is built on `torch.export`. Its own translations fail without a `dim`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ortops._operators.builder import Builder
from ortops.export import _dynamo


def translations() -> dict[Any, Callable[..., Any]]:
    reductions = {torch.ops.aten.amax.default: "ReduceMax", torch.ops.aten.amin.default: "ReduceMin"}
    return {op: _dynamo.translation(functools.partial(_reduce, op_type)) for op, op_type in reductions.items()}


def _reduce(
    op_type: str, g: Builder, data: ir.Value, dim: Sequence[int] | int = (), keepdim: bool = False
) -> Sequence[ir.Value]:
    axes = [dim] if isinstance(dim, int) else list(dim)
    is_scalar = data.shape is not None and data.shape.rank() == 0  # PyTorch lets it have an axis 0
    return g.node(op_type, [data, axes] if axes and not is_scalar else [data], {"keepdims": int(keepdim)})
