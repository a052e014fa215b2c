"""Short runs of nodes that several families of rules look for."""

from __future__ import annotations

import math

import onnx_ir as ir

from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, only_reader, op_of, operand, readers


def constant_scale(facts: Facts, node: ir.Node) -> tuple[ir.Value, float] | None:
    """The other input and the factor, if a node multiplies by a positive constant."""
    op = op_of(node)
    for index in (1, 0) if op == "Mul" else (1,) if op == "Div" else ():
        factor = facts.scalar(operand(node, index))
        if factor is not None and 0 < factor < math.inf:
            return operand(node, 1 - index), factor if op == "Mul" else 1 / factor
    return None


def after_nan_guard(facts: Facts, value: ir.Value) -> ir.Value | None:
    """The result of `Where(IsNaN(value), 0, value)`, if nothing else reads `value`."""
    nodes = {op_of(node): node for node in readers(value)}
    if len(readers(value)) != 2 or nodes.keys() != {"IsNaN", "Where"} or value.is_graph_output():
        return None
    test, where = nodes["IsNaN"].outputs[0], nodes["Where"]
    is_guard = only_reader(test) is where and where.inputs[0] is test and where.inputs[2] is value
    is_zero = facts.scalar(where.inputs[1]) == 0 and facts.shape(where.outputs[0]) == facts.shape(value)
    return where.outputs[0] if is_guard and is_zero else None


def is_over_last_axis(facts: Facts, softmax: ir.Node) -> bool:
    axis, shape = attribute(softmax, "axis", 1 if facts.opset(softmax) < 13 else -1), facts.shape(operand(softmax))
    return bool(axis == -1 or (shape is not None and axis == len(shape) - 1))
