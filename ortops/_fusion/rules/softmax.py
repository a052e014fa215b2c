"""Joins a `Softmax` that is not part of attention with the scale, mask and dropout around it."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ortops._fusion.editing import dropout
from ortops._fusion.editing.editor import Editor
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.idioms import after_nan_guard, constant_scale, is_over_last_axis
from ortops._fusion.graph.nodes import FLOATS, only_reader, op_of, operand
from ortops._fusion.masks.masking import SWALLOWS
from ortops._fusion.masks.term_reader import TermReader
from ortops._operators.softmax_dropout import SOFTMAX_DROPOUT

# Shorter rows do not fill the kernel's vectors, and ONNX Runtime's own nodes are as fast.
_SHORTEST_ROW = 32


def fuse(editor: Editor, softmax: ir.Node) -> None:
    facts, scores = editor.facts, operand(softmax)
    shape, dtype = facts.shape(scores), facts.dtype(scores)
    if not shape or dtype is None or dtype not in FLOATS or not is_over_last_axis(facts, softmax):
        return
    if isinstance(shape[-1], int) and shape[-1] < _SHORTEST_ROW:
        return
    with editor.attempt("SoftmaxDropout", softmax) as g:
        inputs: dict[str, ir.Value] = {}
        attributes: dict[str, Any] = {"scale": 1.0}
        inner = [softmax.outputs[0]]
        node = _sole_producer(scores)
        if node is not None and (added := _added(facts, node)) is not None:
            inner.append(scores)
            scores, inputs["bias"] = added
            g.absorbed.append("bias")
        elif node is not None and (filled := _filled(facts, editor.analysis(TermReader), node)) is not None:
            inner.append(scores)
            scores, fill = filled
            visible = operand(node) if node.inputs[1] is scores else g.Not(operand(node))
            inputs.update({"mask": visible} if fill == -math.inf else {"bias": g.Where(visible, 0.0, fill)})
            g.absorbed.append("mask")
        while (node := _sole_producer(scores)) is not None and (scaled := constant_scale(facts, node)) is not None:
            if facts.shape(scaled[0]) != shape:
                break
            inner.append(scores)
            scores, attributes["scale"] = scaled[0], attributes["scale"] * scaled[1]
            g.absorbed.append("scale")
        result = after_nan_guard(facts, softmax.outputs[0]) or softmax.outputs[0]
        if (node := only_reader(result)) is not None and (rate := dropout.rate(facts, node)):
            inner.append(result)
            result, inputs["seed"], attributes["dropout_p"] = node.outputs[0], dropout.fresh_seed(g, node), rate
        if g.absorbed:
            g.replace(result, SOFTMAX_DROPOUT.emit(g, {"scores": scores, **inputs}, **attributes)[0])
            g.release((value for value in inner if value is not result), [scores])


def _sole_producer(value: ir.Value) -> ir.Node | None:
    """The node that makes `value`, if only the next step needs it."""
    return value.producer() if only_reader(value) is not None else None


def _added(facts: Facts, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Scores and bias of an `Add`. The bias of a linear layer is better left to that layer."""
    if op_of(node) != "Add":
        return None
    pairs = [(operand(node, index), operand(node, 1 - index)) for index in (0, 1)]
    pairs = [pair for pair in pairs if facts.shape(pair[0]) == facts.shape(node.outputs[0])]
    pairs.sort(key=lambda pair: op_of(pair[0].producer()) not in ("Mul", "Div"))
    if not pairs or (op_of(pairs[0][0].producer()) == "MatMul" and len(facts.shape(pairs[0][1]) or ()) == 1):
        return None
    return pairs[0]


def _filled(facts: Facts, reader: TermReader, node: ir.Node) -> tuple[ir.Value, float] | None:
    """Scores and constant of a `Where` that hides as adding the constant would."""
    for index in (1, 2) if op_of(node) == "Where" else ():
        scores, fill = operand(node, index), facts.scalar(operand(node, 3 - index))
        if fill is not None and fill <= SWALLOWS and facts.shape(scores) == facts.shape(node.outputs[0]):
            return (scores, fill) if fill == -math.inf or not _may_be_masked(facts, reader, scores) else None
    return None


def _may_be_masked(facts: Facts, reader: TermReader, scores: ir.Value) -> bool:
    """A finite fill levels what an earlier mask hid, where a sum would hide it twice."""
    while (node := scores.producer()) is not None and (scaled := constant_scale(facts, node)) is not None:
        scores = scaled[0]
    return node is not None and not reader.is_moderate(scores)
