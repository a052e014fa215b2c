"""`mx_driving`'s deformable attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortops.torch import _arguments
from ortops.torch._deformable_attention import deformable_attention


def multi_scale_deformable_attn(
    value: Tensor,
    value_spatial_shapes: Tensor | Sequence[Sequence[int]],
    value_level_start_index: Tensor | Sequence[int] | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """`deformable_attention` with `mx_driving`'s argument names and casts.

    Locations and weights take the type of `value`, which under autocast is float32.
    """
    _arguments.expect_dense(
        "multi_scale_deformable_attn",
        value=value,
        sampling_locations=sampling_locations,
        attention_weights=attention_weights,
    )
    if _arguments.autocast_dtype(value) is not None:
        value = _arguments.autocast(value, torch.float32)
    return deformable_attention(
        value,
        _as_indices(value_spatial_shapes),
        _as_indices(value_level_start_index),
        _with_type(sampling_locations, value.dtype),
        _with_type(attention_weights, value.dtype),
    )


def _as_indices(levels: Any) -> Any:
    is_other_type = isinstance(levels, Tensor) and levels.dtype not in (torch.int32, torch.int64)
    return levels.long() if is_other_type else levels


def _with_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A trace would record a cast even to the same type."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
