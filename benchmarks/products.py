"""A bare matrix product with a constant weight, beside oneDNN's and ONNX Runtime's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks import engines, machine
from benchmarks.contest import counted
from benchmarks.engines import OURS, Runner
from benchmarks.timing import THREADS, one_turn, take_turns
from ortops._operators import LINEAR
from ortops._operators.builder import Builder
from ortops._operators.weights import STORED_TYPES, pack
from ortops._options import PRECISIONS, Precision

Floats = NDArray[np.float32]

# Rows, depth and width.
SHAPES = (
    *((rows, 768, 3072) for rows in (1, 12, 128, 2048)),
    *((rows, 384, 384) for rows in (1, 12, 128, 2048)),
    (16384, 64, 64),
    (16384, 256, 256),
    (300, 100, 250),
    (37, 1001, 333),
    (3, 4096, 4096),
    (500, 4096, 4096),
    (700, 4093, 67),
    (700, 67, 4093),
)
# Every engine must come this near the exact product, which rules out sums that saturate.
_LARGEST_ERROR = {"float32": 1e-5, "bfloat16": 1e-2, "int8": 3e-2}


def _ours(rows: Floats, weight: Floats, precision: Precision) -> Runner:
    def build(g: Builder, inputs: dict[str, Any]) -> Any:
        stored, scale = map(g.constant, pack(weight, precision))
        given = {"input": inputs["rows"], "weight": stored, "scale": scale}
        return LINEAR.emit(g, given, depth=weight.shape[0], shape=weight.shape[1:])

    return engines.bound_onnx_runtime(engines.small_model({"rows": rows}, build), {"rows": rows})


def _in_int8(array: Floats, axis: int | None, levels: int = 127) -> tuple[NDArray[np.int8], Floats]:
    scale = np.abs(array).max(axis=axis) / np.float32(levels)
    return np.rint(array / scale).astype(np.int8), scale


def _weight_for_peers(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Without VNNI, their sums can saturate unless the weights have only 7 bits."""
    return _in_int8(weight, 0, 127 if "VNNI" in machine.features() else 63)


def _onnx_runtime(rows: Floats, weight: Floats, precision: Precision) -> Runner:
    def build(g: Builder, inputs: dict[str, Any]) -> Any:
        if precision == "float32":
            return [g.MatMul(inputs["rows"], weight)]
        return g.node("DynamicQuantizeMatMul", [inputs["rows"], *_weight_for_peers(weight)], {}, domain="com.microsoft")

    return engines.bound_onnx_runtime(engines.small_model({"rows": rows}, build), {"rows": rows})


def _onednn(rows: Floats, weight: Floats, precision: Precision) -> Runner:
    """Through PyTorch's own operators, with a packed weight. It gets its rows already rounded to the precision."""
    torch.set_num_threads(THREADS)
    if precision == "int8":
        (codes, step), (stored, scale) = _in_int8(rows, None), _weight_for_peers(weight)
        unsigned = torch.from_numpy(codes.view(np.uint8) ^ 128)
        packed = torch.ops.onednn.qlinear_prepack(torch.from_numpy(stored.T.copy()), list(rows.shape))
        scales, zeros = torch.from_numpy(scale), torch.zeros(len(scale), dtype=torch.int64)
        arguments = (unsigned, float(step), 128, packed, scales, zeros, None, 1.0, 0, torch.float32)
        return lambda: [torch.ops.onednn.qlinear_pointwise.default(*arguments, "none", [], "")]
    rounded, stored_floats = (
        torch.from_numpy(array).to(getattr(torch, precision)) for array in (rows, weight.T.copy())
    )
    packed = torch.ops.mkldnn._reorder_linear_weight(stored_floats, len(rows))
    return lambda: [torch.ops.mkldnn._linear_pointwise.default(rounded, packed, None, "none", [], "")]


def jobs(_cache: Path) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    for precision in PRECISIONS:
        for rows, depth, width in SHAPES if precision != "bfloat16" or "bfloat16" in machine.features() else ():
            name = f"{counted(rows, 'row')}, {depth} x {width}; {precision}"
            yield name, functools.partial(_measure, name, rows, depth, width, precision)


def _measure(name: str, count: int, depth: int, width: int, precision: Precision) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    rows, weight = (generator.standard_normal(shape, np.float32) for shape in ((count, depth), (depth, width)))
    makers = {OURS: _ours, "oneDNN": _onednn} | ({} if precision == "bfloat16" else {"ONNX Runtime": _onnx_runtime})
    runners = {engine: make(rows, weight, precision) for engine, make in makers.items()}
    exact = torch.from_numpy(rows[:16]).double() @ torch.from_numpy(weight).double()
    for engine, runner in list(runners.items()):
        if (torch.as_tensor(runner()[0][:16]) - exact).norm() > _LARGEST_ERROR[precision] * exact.norm():
            if engine == OURS:
                raise AssertionError(f"{name}: ortops is wrong")
            del runners[engine]
    turns = {engine: functools.partial(one_turn, runner) for engine, runner in runners.items()}
    return {
        "name": name,
        "precision": precision,
        "target": 1.0,
        "seconds": take_turns(turns, brief=True) if len(turns) > 1 else {OURS: turns[OURS]()},
        "operations": 2 * count * depth * width,
        "bytes": depth * width * STORED_TYPES[precision].itemsize + 4 * count * (depth + width),
    }
