"""Backward operators in terms of others that the exporter knows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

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
    table = {**core_aten_decompositions(), **get_decompositions(_WITH_SAVED_OUTPUTS)}
    # The exporter knows `empty_like`, and not what it decomposes into.
    return {op: rule for op, rule in table.items() if op.overloadpacket is not aten.empty_like}
