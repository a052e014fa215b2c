"""`mx_driving`'s deformable attention."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ortops.torch._deformable_attention import deformable_attention


def multi_scale_deformable_attn(
    value: Tensor,
    value_spatial_shapes: Tensor | Sequence[Sequence[int]],
    value_level_start_index: Tensor | Sequence[int] | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """`deformable_attention` with `mx_driving`'s argument names."""
    return deformable_attention(
        value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    )
