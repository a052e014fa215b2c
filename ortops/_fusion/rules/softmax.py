"""Joins a `Softmax` that is not part of attention with the scale, mask and dropout around it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from ortops._fusion.editing import dropout
from ortops._fusion.editing.editor import Edit, Editor
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.idioms import after_nan_guard, constant_scale, is_over_last_axis
from ortops._fusion.graph.nodes import FLOATS, only_reader, op_of, operand
from ortops._fusion.masks.term_reader import TermReader
from ortops._operators.softmax_dropout import SOFTMAX_DROPOUT, SWALLOWS

# Shorter rows do not fill the kernel's vectors, and ONNX Runtime's own nodes are as fast.
_SHORTEST_ROW = 32


@dataclass
class _Match:
    scores: ir.Value
    result: ir.Value
    scale: float = 1.0
    bias: ir.Value | None = None
    # A `Where` on the scores, the scores that it reads, and its constant.
    fill: tuple[ir.Node, ir.Value, float] | None = None
    dropout: ir.Node | None = None
    # What lies between scores and result, and is no longer computed.
    inner: list[ir.Value] = field(default_factory=list)


def fuse(editor: Editor, softmax: ir.Node) -> None:
    if _suits_the_kernel(editor.facts, softmax):
        match = _match(editor.facts, editor.analysis(TermReader), softmax)
        if match.inner:
            with editor.attempt("SoftmaxDropout", softmax) as g:
                _rewrite(g, match)


def _suits_the_kernel(facts: Facts, softmax: ir.Node) -> bool:
    shape = facts.shape(operand(softmax))
    if not shape or facts.dtype(operand(softmax)) not in FLOATS or not is_over_last_axis(facts, softmax):
        return False
    return not isinstance(shape[-1], int) or shape[-1] >= _SHORTEST_ROW


def _match(facts: Facts, reader: TermReader, softmax: ir.Node) -> _Match:
    """As much around the softmax as one node can take."""
    match = _Match(operand(softmax), after_nan_guard(facts, softmax.outputs[0]) or softmax.outputs[0])
    node = _sole_producer(match.scores)
    if node is not None and (added := _added(facts, node)) is not None:
        match.inner.append(match.scores)
        match.scores, match.bias = added
    elif node is not None and (filled := _filled(facts, reader, node)) is not None:
        match.inner.append(match.scores)
        match.scores, match.fill = filled[0], (node, *filled)
    while (node := _sole_producer(match.scores)) is not None and (scaled := constant_scale(facts, node)) is not None:
        if facts.shape(scaled[0]) != facts.shape(match.scores):
            break
        match.inner.append(match.scores)
        match.scores, match.scale = scaled[0], match.scale * scaled[1]
    if (node := only_reader(match.result)) is not None and dropout.rate(facts, node):
        match.inner.append(match.result)
        match.result, match.dropout = node.outputs[0], node
    if match.inner and match.result is not softmax.outputs[0]:
        match.inner.append(softmax.outputs[0])
    return match


def _rewrite(g: Edit, match: _Match) -> None:
    inputs, rate = {"scores": match.scores, "bias": match.bias}, dropout.rate(g.facts, match.dropout) or 0.0
    if match.fill is not None:
        where, scores, level = match.fill
        visible = operand(where) if where.inputs[1] is scores else g.Not(operand(where))
        inputs.update({"mask": visible} if level == -math.inf else {"bias": g.Where(visible, 0.0, level)})
    taken = {"bias": match.bias is not None, "mask": match.fill is not None, "scale": match.scale != 1}
    g.absorbed += [name for name, is_taken in taken.items() if is_taken]
    if match.dropout is not None:
        inputs["seed"] = dropout.fresh_seed(g, match.dropout)
    g.replace(match.result, SOFTMAX_DROPOUT.emit(g, inputs, scale=match.scale, dropout_p=rate)[0])
    g.release(match.inner, [match.scores])


def _sole_producer(value: ir.Value) -> ir.Node | None:
    """The node that makes `value`, if only the next step needs it."""
    return value.producer() if only_reader(value) is not None else None


def _spans(facts: Facts, scores: ir.Value, result: ir.Value) -> bool:
    """Whether only a run can make `result` larger than `scores`. The kernel then broadcasts them too."""
    own, whole = facts.shape(scores), facts.shape(result)
    if own is None or whole is None or len(own) != len(whole):
        return False
    return all(size != 1 or total == 1 for size, total in zip(own, whole, strict=True))


def _added(facts: Facts, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """Scores and bias of an `Add`. The bias of a linear layer is better left to that layer."""
    if op_of(node) != "Add":
        return None
    pairs = [(operand(node, index), operand(node, 1 - index)) for index in (0, 1)]
    pairs = [pair for pair in pairs if _spans(facts, pair[0], node.outputs[0])]
    pairs.sort(key=lambda pair: op_of(pair[0].producer()) not in ("Mul", "Div"))
    if not pairs or (op_of(pairs[0][0].producer()) == "MatMul" and len(facts.shape(pairs[0][1]) or ()) == 1):
        return None
    return pairs[0]


def _filled(facts: Facts, reader: TermReader, node: ir.Node) -> tuple[ir.Value, float] | None:
    """Scores and constant of a `Where` that hides as adding the constant would."""
    for index in (1, 2) if op_of(node) == "Where" else ():
        scores, fill = operand(node, index), facts.scalar(operand(node, 3 - index))
        if fill is not None and fill <= SWALLOWS and _spans(facts, scores, node.outputs[0]):
            return (scores, fill) if fill == -math.inf or not _may_be_masked(facts, reader, scores) else None
    return None


def _may_be_masked(facts: Facts, reader: TermReader, scores: ir.Value) -> bool:
    """A finite fill levels what an earlier mask hid, where a sum would hide it twice."""
    while (node := scores.producer()) is not None and (scaled := constant_scale(facts, node)) is not None:
        scores = scaled[0]
    return node is not None and not reader.is_moderate(scores)
