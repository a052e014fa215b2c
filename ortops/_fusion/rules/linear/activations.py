"""Recognises an activation by multiplying its formula out, so that the order of its steps does not matter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, op_of, operand, operands, readers
from ortops._operators.linear import GELU_CUBIC, QUICK_GELU_SLOPE, Activation

_Found = TypeVar("_Found")
_Polynomial = NDArray[np.float64]
_HIGHEST_DEGREE, _MOST_STEPS = 3, 64
# How far a coefficient may be off, in units of rounding. A few constants multiply, and some are typed short.
_SLACK = 8
_EPSILON = {ir.DataType.FLOAT16: 2.0**-12, ir.DataType.BFLOAT16: 2.0**-9, ir.DataType.FLOAT: 2.0**-23}


@dataclass(frozen=True, eq=False)
class _Formula:
    """`plain(x) + factor(x) * curve(argument(x))`, where all but the curve are polynomials."""

    plain: _Polynomial
    factor: _Polynomial
    argument: _Polynomial
    curve: str = ""
    # Of the coarsest type that held one of its constants.
    rounding: float = 0.0


def _formula(
    plain: object, factor: object = (0,), curve: str = "", argument: object = (0,), rounding: float = 0
) -> _Formula:
    def trimmed(coefficients: object) -> _Polynomial:
        return np.asarray(polynomial.polytrim(np.array(coefficients, np.float64)), np.float64)

    return _Formula(trimmed(plain), trimmed(factor), trimmed(argument), curve, rounding)


_X, _HALF_X = (0, 1), (0, 0.5)
# sigmoid(x) is (1 + tanh(x / 2)) / 2.
_KNOWN = {
    Activation.RELU: _formula([0], [1], "Relu", _X),
    Activation.GELU: _formula(_HALF_X, _HALF_X, "Erf", (0, math.sqrt(0.5))),
    Activation.GELU_TANH: _formula(_HALF_X, _HALF_X, "Tanh", np.array([0, 1, 0, GELU_CUBIC]) * math.sqrt(2 / math.pi)),
    Activation.SILU: _formula(_HALF_X, _HALF_X, "Tanh", _HALF_X),
    Activation.QUICK_GELU: _formula(_HALF_X, _HALF_X, "Tanh", (0, QUICK_GELU_SLOPE / 2)),
    Activation.TANH: _formula([0], [1], "Tanh", _X),
}


def activation_after(facts: Facts, x: ir.Value) -> tuple[Activation, ir.Value, list[ir.Value]] | None:
    """The activation that alone reads `x`, its result, and the values on the way there."""
    known = {x: _formula(_X)}
    for value, formula in spread(known, lambda value: _evaluate(facts, value, known, x)):
        kind = next((kind for kind, other in _KNOWN.items() if _is_close(formula, other)), None)
        inner = on_the_way(value, known) if kind else []
        nodes = {item.producer() for item in (*inner, value) if item is not x}
        if kind and not any(item.is_graph_output() or not nodes.issuperset(readers(item)) for item in inner):
            return kind, value, inner
    return None


def spread(
    known: dict[ir.Value, _Found], evaluate: Callable[[ir.Value], _Found | None]
) -> Iterator[tuple[ir.Value, _Found]]:
    """Evaluate what reads the values that are known, nearest first, and add each result to them."""
    waiting = list(known)
    graph = next((node.graph for value in waiting for node in value.consumers()), None)
    for value in waiting:
        for result in (result for node in readers(value) if node.graph is graph for result in node.outputs):
            if len(known) < _MOST_STEPS and result not in known and (found := evaluate(result)) is not None:
                known[result] = found
                waiting.append(result)
                yield result, found


def on_the_way(result: ir.Value, known: dict[ir.Value, _Found]) -> list[ir.Value]:
    """Those of the known values from which `result` is computed."""
    found = [result]
    for value in found:
        node = value.producer()
        found += [item for item in dict.fromkeys(operands(node) if node else ()) if item in known and item not in found]
    return found[1:]


def _evaluate(facts: Facts, value: ir.Value, known: dict[ir.Value, _Formula], x: ir.Value) -> _Formula | None:
    node = value.producer()
    if node is None or facts.shape(value) != facts.shape(x) or facts.dtype(value) != ir.DataType.FLOAT:
        return None
    if (clipped := before_relu(facts, value)) is not None:
        inner = known.get(clipped)
        return None if inner is None or inner.curve else _formula([0], [1], "Relu", inner.plain, inner.rounding)
    found = [known.get(item) or _number(facts, item) for item in operands(node)]
    if len(parts := [part for part in found if part is not None]) != len(found):
        return None
    op, a, b = op_of(node), parts[0], parts[-1]
    number = float(b.plain[0]) if not b.curve and len(b.plain) == 1 else math.nan
    if op in ("Add", "Sub"):
        return _sum(a, b if op == "Add" else _product(b, _formula([-1])))
    if op in ("Mul", "Neg"):
        return _product(a, b if op == "Mul" else _formula([-1]))
    if op == "Div" and math.isfinite(number) and number:
        return _product(a, _formula([1 / number], rounding=b.rounding))
    if op == "Div" and b.curve == "Exp" and list(b.plain) == list(b.factor) == [1]:
        return _product(a, _formula([0.5], [0.5], "Tanh", -b.argument / 2, b.rounding))
    if a.curve:
        return None
    if op == "Pow" and number in (2, 3):
        return _formula(polynomial.polypow(a.plain, int(number)), rounding=a.rounding)
    if op in ("Erf", "Tanh", "Exp"):
        return _formula([0], [1], op, a.plain, a.rounding)
    if op == "Sigmoid":
        return _formula([0.5], [0.5], "Tanh", a.plain / 2, a.rounding)
    if op == "Swish" and a is known[x]:
        return _formula(_HALF_X, _HALF_X, "Tanh", (0, attribute(node, "alpha", 1.0) / 2))
    if op == "Gelu" and a is known[x]:
        return _KNOWN[Activation.GELU_TANH if attribute(node, "approximate") == "tanh" else Activation.GELU]
    return None


def before_relu(facts: Facts, value: ir.Value) -> ir.Value | None:
    """The tensor of which `value` is the part above zero."""
    node = value.producer()
    op, inputs = op_of(node), operands(node) if node else []
    if node is None or op == "Relu":
        return None if node is None else operand(node)
    if len(inputs) != 2 or op not in ("Max", "Clip") or node.inputs[1] is None:
        return None
    orders = (inputs, inputs[::-1]) if op == "Max" else (inputs,)
    return next((x for x, floor in orders if facts.scalar(floor) == 0), None)


def _number(facts: Facts, value: ir.Value) -> _Formula | None:
    number, node = facts.scalar(value), value.producer()
    if number is None or not math.isfinite(number):
        return None
    stored = facts.dtype(operand(node) if node is not None and op_of(node) in ("Cast", "CastLike") else value)
    return _formula([number], rounding=_EPSILON.get(stored or ir.DataType.FLOAT, 0.0))


def _sum(a: _Formula, b: _Formula | None) -> _Formula | None:
    if b is None or (a.curve and b.curve):
        return None
    bent = a if a.curve else b
    return _formula(polynomial.polyadd(a.plain, b.plain), bent.factor, bent.curve, bent.argument, _rounding(a, b))


def _product(a: _Formula, b: _Formula) -> _Formula | None:
    bent, straight = (a, b) if a.curve else (b, a)
    plain, factor = (polynomial.polymul(part, straight.plain) for part in (bent.plain, bent.factor))
    if straight.curve or len(plain) > _HIGHEST_DEGREE + 1:
        return None
    return _formula(plain, factor, bent.curve, bent.argument, _rounding(a, b))


def _rounding(a: _Formula, b: _Formula) -> float:
    return max(a.rounding, b.rounding)


def _is_close(found: _Formula, known: _Formula) -> bool:
    pairs = ((found.plain, known.plain), (found.factor, known.factor), (found.argument, known.argument))
    tolerance = _SLACK * max(found.rounding, _EPSILON[ir.DataType.FLOAT])
    return found.curve == known.curve and all(len(a) == len(b) and np.allclose(a, b, tolerance, 0) for a, b in pairs)
