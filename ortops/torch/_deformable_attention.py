"""Multi-scale deformable attention (Zhu et al., Deformable DETR, 2021): the sampling, and the layer around it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ortops._operators import DEFORMABLE_ATTENTION, DEFORMABLE_ATTENTION_GRAD, output_shapes
from ortops.torch import _arguments, _plain
from ortops.torch._operator import Gradient, Operator

_NAME = DEFORMABLE_ATTENTION.name


FORWARD = Operator(DEFORMABLE_ATTENTION, output_shapes.deformable_attention, _plain.deformable_attention)
BACKWARD = Gradient(DEFORMABLE_ATTENTION_GRAD, float32=("sampling_locations", "attention_weights"))
FORWARD.differentiate(BACKWARD)


def deformable_attention(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    level_start_index: Tensor | Sequence[int] | None,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    points_per_level: Sequence[int] | None = None,
    mode: str = "bilinear",
) -> Tensor:
    """The weighted sum of `value` [B, K, H, C] at `sampling_locations` [B, Q, H, L, P, 2], as [B, Q, H * C].

    Locations are (x, y) from 0 to 1 across their level, whose (height, width) is a row of `spatial_shapes`.
    With `points_per_level`, the L and P axes are one. docs/deformable-attention.md has the details.
    """
    _arguments.expect_dense(
        _NAME, value=value, sampling_locations=sampling_locations, attention_weights=attention_weights
    )
    if mode not in ("bilinear", "discrete"):
        raise ValueError(f"{_NAME}: mode: expected 'bilinear' or 'discrete', got {mode!r}")
    shapes = _arguments.integer_tensor(_NAME, "spatial_shapes", spatial_shapes)
    if shapes.dim() != 2:
        raise ValueError(f"{_NAME}: spatial_shapes: expected shape [L, 2], got {list(shapes.shape)}")
    if level_start_index is not None:
        level_start_index = _arguments.integer_tensor(_NAME, "level_start_index", level_start_index)
    counts = _count_points(_arguments.sizes_of(shapes)[0], sampling_locations, attention_weights, points_per_level)
    if points_per_level is None:
        sampling_locations = _merge_levels(sampling_locations, sum(counts))
        attention_weights = _merge_levels(attention_weights, sum(counts))
    if _arguments.autocast_dtype(value) is not None:
        sampling_locations, attention_weights = (
            tensor if tensor.dtype == value.dtype else _arguments.autocast(tensor, torch.float32)
            for tensor in (sampling_locations, attention_weights)
        )
    levels = [level for level, count in enumerate(counts) for _ in range(count)]
    output: Tensor = FORWARD(
        value=value,
        spatial_shapes=shapes,
        level_start_index=level_start_index,
        level_of_point=_arguments.integer_tensor(_NAME, "points_per_level", levels),
        sampling_locations=sampling_locations,
        attention_weights=attention_weights,
        discrete=int(mode == "discrete"),
    )
    return output


def _merge_levels(tensor: Tensor, points: int) -> Tensor:
    """`flatten(3, 4)` with constants from there on. A -1, which ONNX Runtime puts for any other size that it cannot
    follow, fails on an empty tensor."""
    return tensor.reshape(*tensor.shape[:3], points, *_arguments.sizes_of(tensor)[5:])


def _count_points(levels: int, locations: Tensor, weights: Tensor, points_per_level: Any) -> list[int]:
    shape = list(_arguments.sizes_of(locations))
    rank, axes = (6, "[B, Q, H, L, P, 2]") if points_per_level is None else (5, "[B, Q, H, N, 2] with points_per_level")
    if len(shape) != rank or shape[-1] != 2:
        raise ValueError(f"{_NAME}: sampling_locations: expected rank {rank}, {axes}, got shape {shape}")
    # An exporter takes sizes that were compared for one size, and would reshape wrong weights. The node checks these.
    first = 3 if _arguments.is_exporting() else 0
    if list(_arguments.sizes_of(weights))[first:] != shape[first:-1]:
        raise ValueError(
            f"{_NAME}: attention_weights: expected shape {shape[:-1]}, to match sampling_locations, "
            f"got {list(weights.shape)}"
        )
    if points_per_level is None:
        if shape[3] != levels:
            raise ValueError(
                f"{_NAME}: sampling_locations: expected the {levels} levels of spatial_shapes, "
                f"got {shape[3]} in shape {shape}"
            )
        return [int(shape[4])] * int(levels)
    given = points_per_level.tolist() if isinstance(points_per_level, Tensor) else points_per_level
    if not isinstance(given, Iterable):
        raise TypeError(f"{_NAME}: points_per_level: expected a list of integers, got {type(given).__name__}")
    counts = [_arguments.int64(_NAME, "points_per_level", count) for count in given]
    if len(counts) != levels or sum(counts) != shape[3] or any(count < 0 for count in counts):
        raise ValueError(
            f"{_NAME}: points_per_level: expected a count for each of the {levels} levels of spatial_shapes, "
            f"adding up to the {shape[3]} points of sampling_locations, got {counts}"
        )
    return counts


class MultiScaleDeformableAttention(nn.Module):
    """The attention layer of Deformable DETR, with that model's parameter names and initialisation."""

    def __init__(self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4) -> None:
        super().__init__()
        if min(d_model, n_levels, n_heads, n_points) < 1 or d_model % n_heads:
            raise ValueError(
                f"{type(self).__name__}: expected positive sizes and a d_model that n_heads divides, "
                f"got {d_model=}, {n_levels=}, {n_heads=}, {n_points=}"
            )
        self.d_model, self.n_levels, self.n_heads, self.n_points = d_model, n_levels, n_heads, n_points
        self.sampling_offsets = nn.Linear(d_model, n_heads * n_levels * n_points * 2)
        self.attention_weights = nn.Linear(d_model, n_heads * n_levels * n_points)
        self.value_proj = nn.Linear(d_model, d_model)
        self.output_proj = nn.Linear(d_model, d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head starts out looking in its own direction, its points one pixel apart and equally weighted."""
        for layer in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(layer.weight)
            layer.bias.zero_()
        for parameter in (self.sampling_offsets.weight, self.attention_weights.weight, self.attention_weights.bias):
            parameter.zero_()
        angles = torch.arange(self.n_heads) * (math.tau / self.n_heads)
        directions = nn.functional.normalize(torch.stack([angles.cos(), angles.sin()], 1), p=math.inf)
        offsets = directions[:, None, None] * torch.arange(1, self.n_points + 1)[:, None]
        self.sampling_offsets.bias.copy_(offsets.expand(-1, self.n_levels, -1, -1).flatten())

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor | Sequence[Sequence[int]],
        input_level_start_index: Tensor | Sequence[int] | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend from `query` [B, Q, d_model] to `input_flatten` [B, K, d_model].

        `reference_points` is [B, Q, L, 2] as (x, y), or [B, Q, L, 4] as boxes (x, y, width, height), from 0 to 1.
        True in `input_padding_mask` [B, K] marks padding.
        """
        name = type(self).__name__
        reference = _arguments.sizes_of(reference_points)
        if len(reference) != 4 or reference[2] not in (1, self.n_levels) or reference[3] not in (2, 4):
            raise ValueError(
                f"{name}: reference_points: expected shape [B, Q, {self.n_levels}, 2 or 4], got {list(reference)}"
            )
        shapes = _arguments.integer_tensor(name, "input_spatial_shapes", input_spatial_shapes)
        if list(_arguments.sizes_of(shapes)) != [self.n_levels, 2]:
            raise ValueError(
                f"{name}: input_spatial_shapes: expected shape [{self.n_levels}, 2], got {list(shapes.shape)}"
            )
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask[..., None], 0)
        points = (query.shape[0], query.shape[1], self.n_heads, self.n_levels, self.n_points)
        offsets = self.sampling_offsets(query).view(*points, 2)
        weights = (
            self.attention_weights(query).view(*points[:3], self.n_levels * self.n_points).softmax(-1).view(points)
        )
        anchors = reference_points[:, :, None, :, None]
        if reference[3] == 2:
            locations = anchors + offsets / shapes.to(offsets.device).flip(1)[:, None].to(reference_points.dtype)
        else:
            locations = anchors[..., :2] + offsets * (anchors[..., 2:] * (0.5 / self.n_points))
        value = value.view(value.shape[0], value.shape[1], self.n_heads, self.d_model // self.n_heads)
        output: Tensor = self.output_proj(
            deformable_attention(value, shapes, input_level_start_index, locations, weights)
        )
        return output

    def extra_repr(self) -> str:
        return f"d_model={self.d_model}, n_levels={self.n_levels}, n_heads={self.n_heads}, n_points={self.n_points}"
