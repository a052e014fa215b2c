"""`DeformableAttention` and its gradient: signatures and standard forms. docs/onnx.md describes each field."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ortops._operators.builder import constant_of
from ortops._operators.signature import Signature

if TYPE_CHECKING:
    from onnx_ir import Value

    from ortops._operators.builder import Builder

_LEVEL_INPUTS = ("spatial_shapes", "level_start_index", "level_of_point")
_SAMPLING_INPUTS = ("value", *_LEVEL_INPUTS, "sampling_locations", "attention_weights")


def _standard(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    locations = g.float32(inputs["sampling_locations"])
    if inputs["location_scale"] is not None:
        locations = g.Mul(locations, g.float32(inputs["location_scale"]))
    if inputs["location_origin"] is not None:
        locations = g.Add(locations, g.float32(inputs["location_origin"]))
    given = g.float32(inputs["attention_weights"])
    weights = g.choose(attributes["softmax_weights"], lambda: g.Softmax(given, axis=-1), lambda: given)

    # Heads join the batch from here on: [B, H, ...].
    value = g.Transpose(g.float32(inputs["value"]), perm=(0, 2, 1, 3))
    locations = g.Transpose(locations, perm=(0, 2, 1, 3, 4))
    weights = g.Transpose(weights, perm=(0, 2, 1, 3))
    shapes, starts, levels = (constant_of(inputs[name]) for name in _LEVEL_INPUTS)
    bilinear = attributes["discrete"] == 0
    # `GridSample` refuses an empty level.
    if bilinear and shapes is not None and shapes.all() and starts is not None and levels is not None and levels.size:
        sampled = _grid_sample(g, value, shapes, starts, levels, locations, weights)
    else:
        sampled = _gather(g, value, inputs, attributes["discrete"], locations, weights)
    merged = g.Mul(g.Shape(value, start=1, end=2), g.Shape(value, start=3))
    output = g.Reshape(sampled, g.Concat(g.Shape(sampled, end=2), merged, axis=0), allowzero=1)
    return [g.round_like(output, inputs["value"])]


def _both_axes(g: Builder, condition: Value) -> Value:
    return g.And(g.Gather(condition, 0, axis=4), g.Gather(condition, 1, axis=4))


def _inside(g: Builder, pixels: Value, sizes: Any) -> Value:
    return _both_axes(g, g.And(g.Greater(pixels, -1.0), g.Less(pixels, sizes)))


def _grid_sample(
    g: Builder,
    value: Value,
    shapes: NDArray[Any],
    starts: NDArray[Any],
    levels: NDArray[Any],
    locations: Value,
    weights: Value,
) -> Value:
    """[B, Q, H, C] by one `GridSample` per level: the form that other engines run well."""
    sizes = shapes[levels, ::-1].astype(np.float32)
    counts = _inside(g, g.Sub(g.Mul(locations, sizes), 0.5), sizes)
    weights = g.Where(counts, weights, 0.0)
    grid = g.Flatten(g.Where(g.Unsqueeze(counts, [4]), g.Sub(g.Mul(locations, 2.0), 1.0), -9.0), axis=2)
    images = g.Shape(grid, end=1)
    grid = g.Reshape(grid, g.Concat(images, g.Shape(locations, start=2), axis=0), allowzero=1)
    weights = g.Reshape(weights, g.Concat(images, [1], g.Shape(weights, start=2), axis=0), allowzero=1)
    channels = g.Shape(value, start=3)
    planes = g.Transpose(value, perm=(0, 1, 3, 2))
    sums = []
    for level in np.unique(levels):
        (height, width), start = shapes[level].tolist(), int(starts[level])
        points = np.flatnonzero(levels == level)
        image = g.Slice(planes, [start], [start + height * width], [3])
        image = g.Reshape(image, g.Concat(images, channels, [height, width], axis=0), allowzero=1)
        samples = g.GridSample(image, g.Gather(grid, points, axis=2), padding_mode="zeros", align_corners=0)
        sums.append(g.ReduceSum(g.Mul(samples, g.Gather(weights, points, axis=3)), [3], keepdims=0))
    shape = g.Concat(g.Shape(value, end=2), channels, g.Shape(locations, start=2, end=3), axis=0)
    return g.Transpose(g.Reshape(g.Sum(*sums), shape, allowzero=1), perm=(0, 3, 1, 2))


def _gather(
    g: Builder, value: Value, inputs: Mapping[str, Any], discrete: Any, locations: Value, weights: Value
) -> Value:
    """[B, Q, H, C] for any level shapes. What does not count reads a zero pixel behind the last one."""
    shapes, starts, levels = (g.int64(inputs[name]) for name in _LEVEL_INPUTS)
    extents = g.Gather(g.Gather(shapes, levels), [1, 0], axis=1)
    sizes, widths, starts = g.float32(extents), g.Gather(extents, 0, axis=1), g.Gather(starts, levels)
    zero_pixel = g.size(value, 2)
    padded = g.Pad(value, [0, 0, 0, 0, 0, 0, 1, 0])
    scaled = g.Mul(locations, sizes)

    def read(pixel: Value, counts: Value, share: Value) -> Value:
        pixel = g.int64(g.Where(g.Unsqueeze(counts, [4]), pixel, 0.0))
        index = g.Add(g.Add(starts, g.Gather(pixel, 0, axis=4)), g.Mul(g.Gather(pixel, 1, axis=4), widths))
        samples = g.GatherND(padded, g.Unsqueeze(g.Where(counts, index, zero_pixel), [4]), batch_dims=2)
        return g.Squeeze(g.MatMul(g.Unsqueeze(g.Where(counts, share, 0.0), [3]), samples), [3])

    def nearest() -> Value:
        pixel = g.Floor(g.Max(g.Min(g.Add(scaled, 0.5), g.Sub(sizes, 1.0)), 0.0))
        return read(pixel, _both_axes(g, g.And(g.Less(g.Abs(locations), math.inf), g.Greater(sizes, 0.0))), weights)

    def bilinear() -> Value:
        pixels = g.Sub(scaled, 0.5)
        counts, low = _inside(g, pixels, sizes), g.Floor(pixels)
        corners = []
        for step in itertools.product((0.0, 1.0), repeat=2):
            corner = g.Add(low, list(step))
            share = g.ReduceProd(g.Sub(1.0, g.Abs(g.Sub(pixels, corner))), [4], keepdims=0)
            corners.append(read(corner, g.And(counts, _inside(g, corner, sizes)), g.Mul(share, weights)))
        return g.Sum(*corners)

    return g.Transpose(g.choose(discrete, nearest, bilinear), perm=(0, 2, 1, 3))


# `location_scale`, `location_origin` and `softmax_weights` take in the arithmetic that detectors do just before
# sampling: location = sampling_locations * location_scale + location_origin. Both broadcast to [B, Q, H, N, 2].
DEFORMABLE_ATTENTION = Signature(
    "DeformableAttention",
    inputs=(*_SAMPLING_INPUTS, "location_scale", "location_origin"),
    outputs=("output",),
    attributes={"discrete": 0, "softmax_weights": 0},
    neutral={"location_scale": np.array(1, np.float32), "location_origin": np.array(0, np.float32)},
    standard=_standard,
)

DEFORMABLE_ATTENTION_GRAD = Signature(
    "DeformableAttentionGrad",
    inputs=("grad", *_SAMPLING_INPUTS),
    outputs=("grad_value", "grad_sampling_locations", "grad_attention_weights"),
    attributes={"discrete": 0, "wanted": 0b111},
)
