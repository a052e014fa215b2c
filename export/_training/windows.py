"""Convolution's and pooling's backward operators in standard ONNX, for any number of spatial axes of any size.

The exporter has none of them. It also gets some forward poolings wrong, or right at the example's size only, so those
are here too.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ortops._operators.builder import Builder
from ortops.export import _dynamo

aten = torch.ops.aten


def translations() -> dict[Any, Callable[..., Any]]:
    symbolics: dict[Any, Callable[..., Any]] = {aten.convolution_backward.default: _convolution_backward}
    pools: dict[str, Callable[..., Any]] = {
        "avg_pool{}d": _average_pool,
        "avg_pool{}d_backward": _average_pool_backward,
        "_adaptive_avg_pool{}d": _adaptive_average_pool,
        "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_backward,
        "max_pool{}d_with_indices": _max_pool,
        "max_pool{}d_with_indices_backward": _max_pool_backward,
        "adaptive_max_pool{}d": _adaptive_max_pool,
        "adaptive_max_pool{}d_backward": _max_pool_backward,
    }
    for axes in (2, 3):
        for name, symbolic in pools.items():
            symbolics[getattr(aten, name.format(axes)).default] = functools.partial(symbolic, axes)
    return {op: _dynamo.translation(symbolic) for op, symbolic in symbolics.items()}


@dataclass(frozen=True)
class _Sliding:
    """How a window moves along each spatial axis."""

    strides: list[int]
    padding: list[int]
    dilations: list[int]

    @staticmethod
    def of(axes: int, stride: Any, padding: Any, dilation: Any = 1) -> _Sliding:
        return _Sliding(_per_axis(stride, axes), _per_axis(padding, axes), _per_axis(dilation, axes))

    def attributes(self) -> dict[str, list[int]]:
        return {"strides": self.strides, "pads": self.padding * 2, "dilations": self.dilations}


def _per_axis(given: Any, axes: int) -> list[Any]:
    sizes = list(given) if isinstance(given, Sequence) else [given]
    return sizes * axes if len(sizes) == 1 else sizes


def _convolution_backward(
    g: Builder,
    grad: ir.Value,
    data: ir.Value,
    weight: ir.Value,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> list[ir.Value]:
    """All three gradients. The exporter drops those that nothing reads."""
    assert weight.shape is not None
    axes = len(weight.shape) - 2
    sliding = _Sliding.of(axes, stride, padding, dilation)
    if transposed:
        grad_data = g.Conv(grad, weight, group=groups, **sliding.attributes())
    else:
        grad_data = _spread(g, grad, weight, data, sliding, groups)
    image, result = (grad, data) if transposed else (data, grad)
    if groups == 1:
        grad_weight = _correlate_by_product(g, image, result, weight, sliding)
    else:
        grad_weight = _correlate_by_groups(g, image, result, weight, sliding, groups)
    return [grad_data, grad_weight, g.ReduceSum(grad, [0, *range(2, axes + 2)], keepdims=0)]


def _spread(g: Builder, grad: ir.Value, weight: ir.Value, like: ir.Value, sliding: _Sliding, groups: int) -> ir.Value:
    """Add each window's gradient to its pixels. A stride leaves their number open, so make the most and crop."""
    spare = [stride - 1 for stride in sliding.strides]
    spread = g.ConvTranspose(grad, weight, group=groups, output_padding=spare, **sliding.attributes())
    return _cropped(g, spread, like, len(spare)) if any(spare) else spread


def _cropped(g: Builder, tensor: ir.Value, like: ir.Value, axes: int) -> ir.Value:
    return g.Slice(tensor, [0] * axes, g.Shape(like, start=-axes), list(range(-axes, 0)))


def _correlate_by_product(
    g: Builder, image: ir.Value, result: ir.Value, weight: ir.Value, sliding: _Sliding
) -> ir.Value:
    """The weight's gradient as one matrix product with all windows, gathered whole pixels at a time."""
    axes = len(sliding.strides)
    spatial = list(range(2, axes + 2))
    pixels = g.Transpose(image, perm=[0, *spatial, 1])
    if any(sliding.padding):
        pixels = g.Pad(pixels, [0, *sliding.padding, 0] * 2)
    places = [
        _window_places(g, g.size(result, axis), g.size(weight, axis), stride, dilation)
        for axis, stride, dilation in zip(spatial, sliding.strides, sliding.dilations, strict=True)
    ]
    places_in_image = _flat_places(g, places, [g.size(pixels, axis - 1) for axis in spatial])
    flat = g.Reshape(pixels, g.Concat([0, -1], g.Shape(pixels, start=-1), axis=0))
    windows = _as_matrix(g, g.Gather(flat, places_in_image, axis=1), axis=axes + 1)
    rows = _as_matrix(g, g.Transpose(result, perm=[0, *spatial, 1]), axis=-1)
    sizes = g.Gather(g.Shape(weight), [0, *spatial, 1])
    return g.Transpose(g.Reshape(g.Gemm(rows, windows, transA=1), sizes), perm=[0, axes + 1, *range(1, axes + 1)])


def _correlate_by_groups(
    g: Builder, image: ir.Value, result: ir.Value, weight: ir.Value, sliding: _Sliding, groups: int
) -> ir.Value:
    """The same as a convolution whose channels are the batch. With few channels a group, that needs no large copy."""
    axes = len(sliding.strides)
    spatial, sizes = list(range(2, axes + 2)), g.Shape(image, start=2)
    channels = g.Shape(weight, start=1, end=2)
    by_group = g.Reshape(image, g.Concat([0, groups], channels, [-1], axis=0))
    images = g.Reshape(g.Transpose(by_group, perm=[2, 1, 0, 3]), g.Concat(channels, [-1], sizes, axis=0))
    swapped = _Sliding(sliding.dilations, sliding.padding, sliding.strides)
    taps = g.Conv(images, g.Transpose(result, perm=[1, 0, *spatial]), group=groups, **swapped.attributes())
    return g.Transpose(_cropped(g, taps, weight, axes), perm=[1, 0, *spatial])


def _window_places(g: Builder, windows: Any, taps: Any, stride: int, dilation: int) -> ir.Value:
    """[windows, taps]: where each tap of each window lies along one padded axis."""
    return g.Add(g.Unsqueeze(g.Mul(g.Range(0, windows, 1), stride), [1]), g.Mul(g.Range(0, taps, 1), dilation))


def _flat_places(g: Builder, places: Sequence[ir.Value], sizes: Sequence[ir.Value]) -> ir.Value:
    """[*windows, *taps]: the same for all axes at once, as places in the flattened image."""
    axes, flat = len(places), None
    for axis, (own, size) in enumerate(zip(places, sizes, strict=True)):
        others = [other for other in range(2 * axes) if other % axes != axis]
        spread = g.Unsqueeze(own, others) if others else own
        flat = spread if flat is None else g.Add(g.Mul(flat, size), spread)
    assert flat is not None
    return flat


def _as_matrix(g: Builder, tensor: ir.Value, axis: int) -> ir.Value:
    """`Flatten`, two of which on one tensor the exporter's optimizer turns into an invalid graph."""
    return g.Reshape(tensor, g.Concat([-1], g.ReduceProd(g.Shape(tensor, start=axis)), axis=0))


def _planes(g: Builder, tensor: ir.Value, axes: int) -> ir.Value:
    """[planes, 1, *spatial], with or without a batch axis."""
    planes = g.Reshape(tensor, g.Concat([-1, 1], g.Shape(tensor, start=-axes), axis=0))
    planes.type = tensor.type
    return planes


def _unplaned(g: Builder, planes: ir.Value, like: ir.Value, axes: int) -> ir.Value:
    return g.Reshape(planes, g.Concat(g.Shape(like, end=-axes), g.Shape(planes, start=-axes), axis=0))


def _padding_behind(kernel: Sequence[int], sliding: _Sliding, ceil_mode: bool) -> list[int]:
    """As much as makes rounding down give PyTorch's windows: it rounds up to none that starts behind the image."""
    steps = zip(kernel, sliding.strides, sliding.padding, sliding.dilations, strict=True)
    return [min(pad + stride - 1, dilation * (taps - 1)) if ceil_mode else pad for taps, stride, pad, dilation in steps]


def _check_rounding(data: ir.Value, kernel: Sequence[int], sliding: _Sliding, ceil_mode: bool) -> None:
    """PyTorch's trace decides at the example's size whether to drop such a window, and sizes later tensors so."""
    assert data.shape is not None
    for axis in range(-len(kernel), 0) if ceil_mode else ():
        span = sliding.dilations[axis] * (kernel[axis] - 1) + 1
        if sliding.padding[axis] + sliding.strides[axis] > span and not isinstance(data.shape[axis], int):
            raise NotImplementedError(
                "pooling with ceil_mode=True and a stride plus padding beyond its window needs fixed sizes"
            )


def _as_shape(g: Builder, sizes: Sequence[ir.Value]) -> ir.Value:
    return g.Concat(*(g.Unsqueeze(size, [0]) for size in sizes), axis=0)


def _divisors(
    g: Builder,
    planes: ir.Value,
    kernel: Sequence[int],
    sliding: _Sliding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> ir.Value:
    """What each window's sum is divided by. What rounding up adds beyond the padding never counts."""
    if divisor_override is not None or (not ceil_mode and (count_include_pad or not any(sliding.padding))):
        return g.cast_like(g.value(divisor_override or math.prod(kernel)), planes)
    product = g.value(1)
    for axis, behind in enumerate(_padding_behind(kernel, sliding, ceil_mode)):
        size, counted = g.size(planes, axis + 2), sliding.padding[axis] if count_include_pad else 0
        starts = g.Range(-sliding.padding[axis], g.Add(size, behind - kernel[axis] + 1), sliding.strides[axis])
        ends = g.Min(g.Add(starts, kernel[axis]), g.Add(size, counted))
        product = g.Mul(g.Unsqueeze(product, [-1]), g.Sub(ends, g.Max(starts, -counted)))
    return g.cast_like(product, planes)


def _average_pool(
    axes: int,
    g: Builder,
    data: ir.Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> list[ir.Value]:
    kernel, sliding = _per_axis(kernel_size, axes), _Sliding.of(axes, stride or kernel_size, padding)
    planes = _planes(g, data, axes)
    _check_rounding(data, kernel, sliding, ceil_mode)
    pads = sliding.padding + _padding_behind(kernel, sliding, ceil_mode)
    sums = g.Conv(planes, _ones(g, kernel, data), strides=sliding.strides, pads=pads)
    means = g.Div(sums, _divisors(g, planes, kernel, sliding, ceil_mode, count_include_pad, divisor_override))
    return [_unplaned(g, means, data, axes)]


def _average_pool_backward(
    axes: int, g: Builder, grad: ir.Value, data: ir.Value, kernel_size: Any, stride: Any, padding: Any, *division: Any
) -> list[ir.Value]:
    kernel, sliding = _per_axis(kernel_size, axes), _Sliding.of(axes, stride or kernel_size, padding)
    planes = _planes(g, data, axes)
    shares = g.Div(_planes(g, grad, axes), _divisors(g, planes, kernel, sliding, *division))
    return [_unplaned(g, _spread(g, shares, _ones(g, kernel, data), data, sliding, 1), data, axes)]


def _ones(g: Builder, kernel: Sequence[int], like: ir.Value) -> ir.Value:
    return g.cast_like(g.constant(np.ones((1, 1, *kernel), np.float32)), like)


def _adaptive_windows(g: Builder, size: ir.Value, windows: Any) -> tuple[ir.Value, ir.Value]:
    """[windows, 1] each: where they start and end."""
    scaled = g.Unsqueeze(g.Mul(g.Range(0, windows, 1), size), [1])
    return g.Div(scaled, windows), g.Div(g.Add(g.Add(scaled, size), g.Sub(windows, 1)), windows)


def _adaptive_means(g: Builder, data: ir.Value, axis: int, windows: Any) -> ir.Value:
    """[windows, size]: the matrix that pools along one axis."""
    size = g.size(data, axis)
    (starts, ends), places = _adaptive_windows(g, size, windows), g.Range(0, size, 1)
    inside = g.And(g.GreaterOrEqual(places, starts), g.Less(places, ends))
    return g.Div(g.cast_like(inside, data), g.cast_like(g.Sub(ends, starts), data))


def _multiplied_along(g: Builder, tensor: ir.Value, rank: int, matrices: Sequence[ir.Value]) -> ir.Value:
    """Multiply each of the last axes by its matrix. Each turn brings the next of them to the end."""
    first = rank - len(matrices)
    for matrix in reversed(matrices):
        tensor = g.Transpose(g.MatMul(tensor, matrix), perm=[*range(first), rank - 1, *range(first, rank - 1)])
    return tensor


def _adaptive_average_pool(axes: int, g: Builder, data: ir.Value, output_size: Any) -> list[ir.Value]:
    assert data.shape is not None
    sizes = _output_sizes(g, output_size, axes)
    matrices = [g.Transpose(_adaptive_means(g, data, axis - axes, sizes[axis])) for axis in range(axes)]
    return [_multiplied_along(g, data, len(data.shape), matrices)]


def _adaptive_average_pool_backward(axes: int, g: Builder, grad: ir.Value, data: ir.Value) -> list[ir.Value]:
    assert data.shape is not None
    matrices = [_adaptive_means(g, data, axis, g.size(grad, axis)) for axis in range(-axes, 0)]
    return [_multiplied_along(g, grad, len(data.shape), matrices)]


def _output_sizes(g: Builder, given: Any, axes: int) -> list[ir.Value]:
    return [g.Reshape(size, np.zeros(0, np.int64)) for size in _per_axis(given, axes)]


def _max_pool(
    axes: int,
    g: Builder,
    data: ir.Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[ir.Value]:
    """The maxima, and where each lies in its plane. ONNX counts from the start of the whole tensor."""
    kernel, sliding = _per_axis(kernel_size, axes), _Sliding.of(axes, stride or kernel_size, padding, dilation)
    _check_rounding(data, kernel, sliding, ceil_mode)
    behind = _padding_behind(kernel, sliding, ceil_mode)
    # ONNX's own rounding up keeps the window behind the image, but the runtime takes no padding as long as the kernel.
    fits = all(map(operator.lt, behind, kernel))
    rounding = {"pads": sliding.padding + behind} if fits else {"ceil_mode": 1}
    attributes = {"kernel_shape": kernel, **sliding.attributes(), **rounding}
    maxima, places = g.node("MaxPool", [_planes(g, data, axes)], attributes, outputs=2)
    in_plane = g.Mod(places, g.ReduceProd(g.Shape(data, start=-axes)))
    return [_unplaned(g, result, data, axes) for result in (maxima, in_plane)]


def _adaptive_max_pool(axes: int, g: Builder, data: ir.Value, output_size: Any) -> list[ir.Value]:
    """Windows differ in length, so the shorter ones repeat their last pixel."""
    sizes, counts, places = [g.size(data, axis) for axis in range(-axes, 0)], _output_sizes(g, output_size, axes), []
    for size, windows in zip(sizes, counts, strict=True):
        starts, ends = _adaptive_windows(g, size, windows)
        taps = g.Range(0, g.ReduceMax(g.Sub(ends, starts), keepdims=0), 1)
        places.append(g.Min(g.Add(starts, taps), g.Sub(ends, 1)))
    table, flat = _as_matrix(g, _flat_places(g, places, sizes), axis=axes), _as_matrix(g, data, axis=-axes)
    best = g.ArgMax(g.Gather(flat, table, axis=1), axis=2, keepdims=0)
    chosen = g.Transpose(g.GatherElements(table, g.Transpose(best), axis=1))
    shape = g.Concat(g.Shape(data, end=-axes), _as_shape(g, counts), axis=0)
    return [g.Reshape(result, shape) for result in (g.GatherElements(flat, chosen, axis=1), chosen)]


def _max_pool_backward(axes: int, g: Builder, grad: ir.Value, data: ir.Value, *rest: Any) -> list[ir.Value]:
    """The last of `rest` has the places of the maxima."""
    terms, places, flat = (_as_matrix(g, tensor, axis=-axes) for tensor in (grad, rest[-1], data))
    zeros = g.Expand(g.cast_like(g.value(0), grad), g.Shape(flat))
    return [g.Reshape(g.ScatterElements(zeros, places, terms, axis=1, reduction="add"), g.Shape(data))]
