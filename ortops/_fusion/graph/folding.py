"""The elements of small tensors: constant folding that also carries symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.graph.dims import Dim, at_most, is_plausible, product, quotient
from ortops._fusion.graph.knowledge import Knowledge
from ortops._fusion.graph.nodes import COMPARISONS, RESHAPES, attribute, op_of, operand, operands
from ortops._fusion.graph.symbols import FLOOR_DIVISION


def _divide(a: NDArray[Any], b: NDArray[Any]) -> Any:
    """ONNX rounds an integer quotient towards zero."""
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b)) if a.dtype.kind in "iu" else a / b


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Log": np.log,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Reciprocal": np.reciprocal,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "Where": np.where,
    "Cast": np.asarray,
}
ELEMENTWISE = frozenset(_ELEMENTWISE)
_HOLD_ANY_SIZE = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.UINT64, ir.DataType.UINT32)


def evaluate(op: str, arguments: Sequence[NDArray[Any]], dtype: ir.DataType) -> NDArray[Any]:
    """One of `ELEMENTWISE` on numbers. Masks overflow to infinity on purpose."""
    with np.errstate(all="ignore"):
        return np.asarray(_ELEMENTWISE[op](*arguments)).astype(dtype.numpy())


def fold(facts: Knowledge, node: ir.Node, shape: tuple[int, ...], dtype: ir.DataType) -> NDArray[Any] | None:
    """What is known of the elements of a node's output, whose shape and type are given."""
    try:
        result = _elements(facts, node, shape, dtype)
        if result is None:
            return None
        result = np.asarray(result).reshape(shape)
    except (IndexError, OverflowError, ValueError):
        # The node is wrong for its inputs, which is an error only if it is ever run.
        return None
    if result.dtype != object or all(isinstance(element, int) for element in result.flat):
        return np.asarray(result.astype(dtype.numpy()))
    return result if dtype.is_integer() or dtype == ir.DataType.BOOL else None


def _elements(facts: Knowledge, node: ir.Node, shape: tuple[int, ...], dtype: ir.DataType) -> Any:
    op = op_of(node)
    if op in ("Shape", "Size"):
        sizes = facts.shape(operand(node))
        if sizes is None:
            return None
        chosen = sizes[attribute(node, "start") : attribute(node, "end")]
        return np.array(chosen if op == "Shape" else product(sizes), object)
    if op == "ConstantOfShape":
        return np.full(shape, attribute(node, "value").numpy().item() if "value" in node.attributes else 0)
    inputs = operands(node)[:1] if op == "CastLike" else operands(node)
    arrays = [array for array in map(facts.content, inputs) if array is not None]
    if len(arrays) < len(inputs):
        return None
    is_symbolic = any(array.dtype == object for array in arrays)
    op = "Cast" if op == "CastLike" else op
    if op in ELEMENTWISE and not is_symbolic:
        return evaluate(op, arrays, dtype)
    if op in ELEMENTWISE or (op == "Mod" and dtype.is_integer()):
        if any(array.dtype.kind == "f" for array in arrays) or (op == "Cast" and dtype not in _HOLD_ANY_SIZE):
            return None
        return np.frompyfunc(functools.partial(_on_sizes, facts, op), len(arrays), 1)(*arrays)
    return _moved(facts, node, arrays, shape)


def _moved(facts: Knowledge, node: ir.Node, arrays: list[NDArray[Any]], shape: tuple[int, ...]) -> Any:
    op, data = op_of(node), arrays[0]
    if op in RESHAPES:
        return data
    if op == "Expand":
        return np.broadcast_to(data, shape)
    if op == "Concat":
        return np.concatenate(arrays, attribute(node, "axis"))
    if op == "Transpose":
        return data.transpose(attribute(node, "perm"))
    if any(array.dtype == object for array in arrays[1:]):
        return None
    if op == "Gather":
        return data.take(arrays[1], attribute(node, "axis", 0))
    if op == "Slice":
        starts, ends, axes, steps = (facts.integers(node, index) or () for index in range(1, 5))
        for index, axis in enumerate(axes or range(len(starts))):
            data = data.take(range(data.shape[axis])[starts[index] : ends[index] : steps[index] if steps else 1], axis)
        return data
    if op == "Range" and data.dtype != object:
        return np.arange(*(array.item() for array in arrays))
    if op == "ReduceProd" and data.ndim == 1 and None not in data.tolist():
        return np.array(product(data.tolist()))
    return None


def compare(op: str, low: Dim, high: Dim) -> bool | None:
    """The result of a comparison whose left side exceeds its right by `low` to `high`, if it is always the same."""
    if op == "Equal":
        return True if low == high == 0 else False if at_most(1, low) or at_most(high, -1) else None
    if op.startswith("Less"):
        low, high = -high, -low
    least = 0 if op.endswith("OrEqual") else 1
    return True if at_most(least, low) else False if at_most(high, least - 1) else None


def _on_sizes(facts: Knowledge, op: str, *sizes: Any) -> Dim | None:
    if op == "Where":
        return None if sizes[0] is None else sizes[1] if sizes[0] else sizes[2]
    if None in sizes:
        return None
    a: Dim = sizes[0]
    b: Dim = sizes[-1]
    if op in COMPARISONS:
        return compare(op, a - b, a - b)
    exact = {"Cast": a, "Neg": -a, "Add": a + b, "Sub": a - b, "Mul": a * b}
    if op in exact:
        return exact[op] if is_plausible(exact[op]) else None
    if op in ("Max", "Min") and len(sizes) == 2 and (at_most(a, b) or at_most(b, a)):
        return b if at_most(a, b) == (op == "Max") else a
    if op == "Div" and (whole := quotient(a, b)) is not None:
        return whole
    if op == "Mod" and quotient(a, b) is not None:
        return 0
    # Symbols are never negative, so one can stand only for a result that is not.
    if op not in ("Div", "Mod", "Max", "Min") or not all(at_most(0, size) for size in sizes):
        return None
    if op in ("Div", "Mod") and isinstance(a, int) and isinstance(b, int) and b:
        return a // b if op == "Div" else a % b
    return facts.unknown(FLOOR_DIVISION if op == "Div" else op, *sizes)
