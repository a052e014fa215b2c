"""The stored form of a layer's weight, which is part of the file format: writing it, and reading it back.

For `y = x @ W` with `W` [K, N], `stored[p, g, c, i]` is `W[g * G + i, p * PANEL + c]`, where G depths fill four bytes.
Depths are padded with zeros to 64 bytes, and columns to whole panels. The element type is the precision.

An int8 weight is rotated before it is rounded, `ROTATED` depths at a time, and the kernel rotates its input to match.
The product stays the same, but a large channel is spread over its block, so that no calibration is needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._operators.builder import Builder

STORED_TYPES = {"float32": ir.DataType.FLOAT, "bfloat16": ir.DataType.BFLOAT16, "int8": ir.DataType.INT8}
PANEL = 16
ROTATED = 64

_LARGEST = 127
_GROUP_BYTES, _LINE_BYTES = 4, 64
# Columns are converted about this many elements at a time, so that the temporaries stay small.
_STEP = 2**18
_HADAMARD_8 = np.array([[(-1) ** (i & j).bit_count() for j in range(8)] for i in range(8)], np.float32)
# A row `x` becomes `x @ _ROTATION`. The signs in front are a bent function, which spreads a row's mean evenly too.
_ROTATION = _HADAMARD_8.reshape(ROTATED, 1) * np.kron(_HADAMARD_8, _HADAMARD_8) / np.float32(8)


def stored_shape(depth: int, columns: int, precision: str, panel: int = PANEL) -> tuple[int, int, int, int]:
    size = int(STORED_TYPES[precision].itemsize)
    lines = -(-depth * size // _LINE_BYTES)
    return -(-columns // panel), lines * _LINE_BYTES // _GROUP_BYTES, panel, _GROUP_BYTES // size


def pack(weight: NDArray[Any], precision: str, panel: int = PANEL) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """The stored form of `weight` [K, N], and the scale of each column. An int8 weight must be finite."""
    depth, columns = weight.shape
    panels, groups, _, group = shape = stored_shape(depth, columns, precision, panel)
    stored, scale = np.zeros(shape, STORED_TYPES[precision].numpy()), np.ones(panels * panel, np.float32)
    for first, end in _steps(shape):
        given = weight[:, first * panel : end * panel].T
        rows = np.zeros(((end - first) * panel, groups * group), np.float32)
        rows[: len(given), :depth] = given
        if precision == "int8":
            rows, scale[first * panel : end * panel] = _quantize(rows)
        stored[first:end] = rows.reshape(end - first, panel, groups, group).swapaxes(1, 2)
    return stored, scale[:columns]


def unpack(stored: NDArray[Any], scale: NDArray[Any] | float, depth: int, columns: int) -> NDArray[np.float32]:
    """The float32 weight [K, N] that a stored one stands for."""
    panels, groups, panel, group = stored.shape
    rows = np.empty((panels * panel, depth), np.float32)
    for first, end in _steps(stored.shape):
        part = stored[first:end].swapaxes(1, 2).astype(np.float32, order="C")
        if stored.dtype == np.int8:
            part = np.asarray(part.reshape(-1, ROTATED) @ _ROTATION.T, np.float32)
        rows[first * panel : end * panel] = part.reshape((end - first) * panel, groups * group)[:, :depth]
    weight = rows[:columns].T
    weight *= scale
    return weight


def _steps(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    panels, groups, panel, group = shape
    step = max(1, _STEP // max(1, groups * panel * group))
    return ((first, min(first + step, panels)) for first in range(0, panels, step))


def _quantize(rows: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    # With its exponent set aside, a row of any range rotates without overflow.
    _, exponent = np.frexp(np.abs(rows).max(axis=1, keepdims=True, initial=0))
    rotated = (np.ldexp(rows, -exponent).reshape(-1, ROTATED) @ _ROTATION).reshape(rows.shape)
    step = np.abs(rotated).max(axis=1, keepdims=True, initial=0) / np.float32(_LARGEST)
    step[step == 0] = 1
    return np.rint(rotated / step), np.ldexp(step, exponent)[:, 0]


def standard_rows(g: Builder, stored: ir.Value, scale: ir.Value | None, depth: Any, columns: Any) -> ir.Value:
    """`unpack` in standard ONNX, transposed to [N, K]. Engines fold it when they load the model."""
    is_rotated = g.Equal(g.Shape(stored, start=3), _GROUP_BYTES)
    signs = g.constant(_HADAMARD_8)
    hadamard = g.Reshape(g.Mul(g.Reshape(signs, [8, 1, 8, 1]), g.Reshape(signs, [1, 8, 1, 8])), [ROTATED, ROTATED])
    inverse = g.Mul(g.Mul(hadamard, g.Reshape(signs, [ROTATED])), g.Where(is_rotated, 1 / 8, 1.0))
    # One body serves all precisions, and an `If` would have to fit the other shapes too. A block of 1 changes nothing.
    block = g.Where(is_rotated, ROTATED, 1)
    inverse = g.Slice(inverse, [0, 0], g.Concat(block, block, axis=0))
    rows = g.Transpose(g.Cast(stored, to=ir.DataType.FLOAT), perm=(0, 2, 1, 3))
    flat = g.MatMul(g.Reshape(rows, g.Concat([-1], block, axis=0)), inverse)
    rows = g.Flatten(g.Reshape(flat, g.Shape(rows)), axis=2)
    rows = g.Slice(rows, [0, 0], g.Concat(g.Reshape(columns, [1]), g.Reshape(depth, [1]), axis=0))
    return rows if scale is None else g.Mul(rows, g.Reshape(scale, [-1, 1]))
