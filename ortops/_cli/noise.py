"""Variants of a model that differ from it by rounding alone. How far their outputs move is the model's noise.

Switching ONNX Runtime's optimiser off changes the order of sums, but only where it had rewritten something. So the
other variants also have their weights moved at random, by as much as the arithmetic under test would move them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._cli.running import Runner
from ortops._files import load_model
from ortops._options import Options

_LAST_DIGIT = float(np.finfo(np.float32).eps)
# The error that rounding both factors leaves in a product, as a share of the typical result.
_PRODUCT_ERROR = {"bfloat16": 0.0016, "int8": 0.0075}
# Enough to make a quantized model round its activations anew, and far less than one of its steps.
_REQUANTIZING = 1e-3
_FEWEST_WEIGHTS = 8  # Smaller tensors are scales, sizes and exponents.
_DRAWS = 2


def variants(path: str, options: Options, threads: int | None) -> Iterator[Runner]:
    """Sessions of the model at `path`, which another one made with `options` is compared with."""
    yield Runner(path, threads, optimised=False)
    model = load_model(path)
    stored = list(_stored(model))
    is_quantized = any(
        tensor.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and tensor.size > 1 for _, tensor in stored
    )
    nudge = _REQUANTIZING if is_quantized and options != Options() else _LAST_DIGIT
    rounding = _PRODUCT_ERROR.get(options.precision or "", 0)
    for draw in range(_DRAWS):
        random = np.random.default_rng(draw)
        weights = {
            value.name or "": _moved(tensor.numpy(), rounding if _is_matrix(value, tensor) else 0, nudge, random)
            for value, tensor in stored
            if tensor.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and tensor.size >= _FEWEST_WEIGHTS
        }
        if weights:
            yield Runner(path, threads, optimised=False, weights=weights)


def _stored(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    constants = (node.outputs[0] for node in model.graph if node.op_type == "Constant" and "value" in node.attributes)
    for value in (*model.graph.initializers.values(), *constants):
        if value.uses() and (tensor := ir.convenience.get_const_tensor(value)) is not None:
            yield value, tensor


def _is_matrix(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Whether a lower precision would round this. It leaves convolutions and added tables as they are."""
    kept = ("Conv", "ConvTranspose", "Add", "Mul", "Concat", "Expand", "Slice", "Resize")
    return len(tensor.shape) >= 2 and any(node.op_type not in kept for node, _ in value.uses())


def _moved(weights: NDArray[Any], rounding: float, nudge: float, random: np.random.Generator) -> NDArray[Any]:
    """With errors of `rounding` times the typical weight or, if that is 0, of `nudge` times each weight."""
    moved = weights.astype(np.float32)
    # Whole numbers, infinities and NaN are masks and sizes, where any change is a change of meaning.
    learned = np.isfinite(moved) & (moved != np.round(moved))
    values = moved[learned]
    errors = random.random(values.size, np.float32) - np.float32(0.5)
    errors *= 12**0.5 * (rounding * np.linalg.norm(values) / max(values.size, 1) ** 0.5 if rounding else nudge * values)
    moved[learned] = values + errors
    return moved.astype(weights.dtype, copy=False)
