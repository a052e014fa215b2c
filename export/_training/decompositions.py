"""Backward operators in terms of others that the exporter knows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ortops.export._training import windows
from ortops.torch import _private

aten = torch.ops.aten

# The exporter translates these for inference: the outputs that only a backward pass reads are missing or wrong.
_WITH_SAVED_OUTPUTS = [
    aten.nll_loss_forward,
    aten.nll_loss2d_forward,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_no_training,
    aten.native_group_norm,
    aten.log_sigmoid_forward,
]


def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**_private.core_aten_decompositions(), **_private.get_decompositions(_WITH_SAVED_OUTPUTS)}
    table[aten.native_layer_norm.default] = _layer_norm
    # The exporter fails on the `Scalar` forms if the number depends on a dynamic size.
    table |= {packet.Scalar: packet.Tensor for packet in (aten.add, aten.sub, aten.mul, aten.div)}
    # The exporter knows `empty_like`, and not what it decomposes into.
    kept = {*windows.translations(), *(op for op in table if op.overloadpacket is aten.empty_like)}
    return {op: rule for op, rule in table.items() if op not in kept}


def _layer_norm(data: torch.Tensor, *arguments: Any) -> Any:
    """ONNX's operator has float32 statistics whatever its input, so only float32 can keep it."""
    return NotImplemented if data.dtype == torch.float32 else _private.reference_layer_norm(data, *arguments)
