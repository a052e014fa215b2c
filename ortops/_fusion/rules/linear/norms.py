"""Finds layer and RMS norms over the last axis, as one node or spelled out, with their gain and shift."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.editing.editor import Editor
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.idioms import constant_scale
from ortops._fusion.graph.nodes import (
    attribute,
    is_used,
    only_reader,
    op_of,
    operand,
    operands,
    optional_input,
    readers,
)
from ortops._fusion.rules.linear.activations import before_relu
from ortops._fusion.rules.linear.constants import constant, other_operand, vector
from ortops._fusion.rules.linear.layers import Layer, Pending, optional
from ortops._operators import NORM
from ortops._operators.norm import EPSILON, NormKind

_KINDS = {"LayerNormalization": NormKind.LAYER, "RMSNormalization": NormKind.RMS}
# A spelled-out norm is found from its root.
ANCHORS = (*_KINDS, "Sqrt", "Pow")


@dataclass
class _Match:
    input: ir.Value
    result: ir.Value
    kind: NormKind
    epsilon: float
    gain: ir.Value | None = None
    shift: ir.Value | None = None
    inner: list[ir.Value] = field(default_factory=list)


def fuse(pending: Pending, editor: Editor, node: ir.Node) -> None:
    facts = editor.facts
    found = _whole(facts, node) if op_of(node) in _KINDS else next(_spelled_out(facts, node), None)
    if found is None or found.result in pending.fixed or facts.dtype(found.input) != ir.DataType.FLOAT:
        return
    shape = facts.shape(found.input)
    width = shape[-1] if shape else None
    if shape is None or not isinstance(width, int) or not width or facts.dtype(found.result) != ir.DataType.FLOAT:
        return
    gain, shift = (
        np.full(width, neutral, np.float32) if value is None else vector(facts, value, width, len(shape))
        for value, neutral in ((found.gain, 1), (found.shift, 0))
    )
    if gain is None or shift is None:
        return
    gain, shift = _with_what_follows(facts, found, gain, shift, len(shape))
    with editor.attempt(NORM.name, node) as g:
        inputs = {"input": found.input, "gain": optional(g, gain, 1), "shift": optional(g, shift, 0)}
        Layer(NORM, inputs, {"norm": found.kind, "epsilon": found.epsilon}).replace(g, [found.result], found.inner)


def _with_what_follows(
    facts: Facts, found: _Match, gain: NDArray[np.float32], shift: NDArray[np.float32], rank: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    while (node := only_reader(found.result)) is not None and op_of(node) in ("Mul", "Add"):
        numbers = vector(facts, other_operand(node, found.result), len(gain), rank)
        if numbers is None or not np.isfinite(numbers).all():
            break
        gain, shift = (gain * numbers, shift * numbers) if op_of(node) == "Mul" else (gain, shift + numbers)
        found.inner.append(found.result)
        found.result = node.outputs[0]
    return gain, shift


def _whole(facts: Facts, node: ir.Node) -> _Match | None:
    rank = len(facts.shape(operand(node)) or ())
    if attribute(node, "axis", -1) not in (-1, rank - 1) or any(map(is_used, node.outputs[1:])):
        return None
    epsilon = attribute(node, "epsilon", EPSILON)
    return _Match(
        operand(node), node.outputs[0], _KINDS[op_of(node)], epsilon, operand(node, 1), optional_input(node, 2)
    )


def _spelled_out(facts: Facts, root: ir.Node) -> Iterator[_Match]:
    power = 0.5 if op_of(root) == "Sqrt" else facts.scalar(operand(root, 1))
    add = operand(root).producer()
    if power not in (0.5, -0.5) or add is None or op_of(add) != "Add":
        return
    for index in (0, 1):
        epsilon, spread = facts.scalar(operand(add, index)), operand(add, 1 - index)
        if epsilon is None or not 0 <= epsilon < math.inf:
            continue
        squared = _before_square(facts, _before_mean(facts, spread))
        varying = _before_centring(facts, squared) or _before_raw_variance(facts, spread)
        for scaled, gain, result in _quotients(facts, root.outputs[0], is_inverse=power < 0):
            if facts.shape(result) != facts.shape(scaled):
                continue
            if varying is not None and _before_centring(facts, scaled) is varying:
                yield _Match(varying, result, NormKind.LAYER, epsilon, gain, inner=[scaled])
            elif squared is scaled:
                yield _Match(scaled, result, NormKind.RMS, epsilon, gain)
            elif varying is scaled and (late := _centred_afterwards(facts, scaled, result)) is not None:
                yield _Match(scaled, late[1], NormKind.LAYER, epsilon, gain, late[0], [result])


def _quotients(facts: Facts, root: ir.Value, is_inverse: bool) -> Iterator[tuple[ir.Value, ir.Value | None, ir.Value]]:
    """Each `x`, `gain` and result of `x * gain / root`, in any order of those steps."""
    for scaled, result in _divided_by(facts, root, is_inverse):
        if constant(facts, scaled) is not None:
            yield from ((x, scaled, product) for x, product in _divided_by(facts, result, is_inverse=True))
            continue
        yield scaled, None, result
        if (node := scaled.producer()) is not None and op_of(node) == "Mul":
            gains = [value for value in operands(node) if constant(facts, value) is not None]
            yield from ((other_operand(node, gain), gain, result) for gain in gains)


def _centred_afterwards(facts: Facts, x: ir.Value, product: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The shift and the result of TensorFlow's `x * factor + (shift - mean(x) * factor)`."""
    mul, add = product.producer(), only_reader(product)
    sub = other_operand(add, product).producer() if add is not None and op_of(add) == "Add" else None
    second = operand(sub, 1).producer() if sub is not None and op_of(sub) == "Sub" else None
    if mul is None or add is None or sub is None or second is None or not op_of(mul) == op_of(second) == "Mul":
        return None
    factor = other_operand(mul, x)
    is_same = x in mul.inputs and factor in second.inputs and _before_mean(facts, other_operand(second, factor)) is x
    return (operand(sub), add.outputs[0]) if is_same else None


def _divided_by(facts: Facts, value: ir.Value, is_inverse: bool) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each tensor that is divided by `value`, or multiplied if that `is_inverse`, with the result."""
    for node in readers(value):
        op = op_of(node)
        is_divisor = op == "Div" and operand(node, 1) is value
        if not is_inverse and (op == "Reciprocal" or (is_divisor and facts.scalar(operand(node)) == 1)):
            yield from _divided_by(facts, node.outputs[0], is_inverse=True)
        elif op == "Mul" if is_inverse else is_divisor:
            yield other_operand(node, value), node.outputs[0]


def _before_mean(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    """The tensor of which `value` is the mean over the last axis."""
    node, factor = value.producer() if value else None, None
    if node is not None and (scaled := constant_scale(facts, node)) is not None:
        node, factor = scaled[0].producer(), scaled[1]
    if node is None or op_of(node) != ("ReduceMean" if factor is None else "ReduceSum"):
        return None
    shape = facts.shape(operand(node))
    if not shape or facts.integers(node, 1, "axes") not in ((-1,), (len(shape) - 1,)):
        return None
    is_mean = factor is None or (isinstance(shape[-1], int) and math.isclose(factor * shape[-1], 1, rel_tol=2**-23))
    return operand(node) if is_mean and attribute(node, "keepdims", 1) else None


def _before_square(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value else None
    if node is None or op_of(node) not in ("Pow", "Mul"):
        return None
    is_square = facts.scalar(operand(node, 1)) == 2 if op_of(node) == "Pow" else node.inputs[0] is node.inputs[1]
    return operand(node) if is_square else None


def _before_centring(facts: Facts, value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value else None
    if node is None or op_of(node) != "Sub":
        return None
    return operand(node) if _before_mean(facts, operand(node, 1)) is operand(node) else None


def _before_raw_variance(facts: Facts, value: ir.Value) -> ir.Value | None:
    """The `x` of `mean(x^2) - mean(x)^2`, which may be kept from falling below zero."""
    node = (before_relu(facts, value) or value).producer()
    if node is None or op_of(node) != "Sub":
        return None
    x = _before_square(facts, _before_mean(facts, operand(node)))
    return x if _before_mean(facts, _before_square(facts, operand(node, 1))) is x else None
