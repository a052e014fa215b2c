"""Finds attention sinks: one more score for each head, which takes part in the softmax and is then cut off."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, only_reader, op_of, operand, operands
from ortops._fusion.graph.shape_rules import slice_bounds
from ortops._fusion.graph.views import View
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import HEAD, Term
from ortops._fusion.rules.attention.scores import subtracts_row_maximum


class Normalisation(NamedTuple):
    """The nodes that turn scores into probabilities of the same shape."""

    # The first of them, and the scores that it reads.
    first: ir.Node
    scores: ir.Value
    probabilities: ir.Value
    sinks: ir.Value | None = None
    inner: tuple[ir.Value, ...] = ()


def around(facts: Facts, softmax: ir.Node) -> Normalisation:
    """The softmax, with the `Concat` and the `Slice` of its sinks if it has some."""
    plain = Normalisation(softmax, operand(softmax), softmax.outputs[0])
    inner, user = [], softmax
    while (node := operand(user).producer()) is not None:
        if only_reader(operand(user)) is not user and not subtracts_row_maximum(facts, user):
            return plain
        inner.append(operand(user))
        if not views.is_float_cast(facts, node) and not subtracts_row_maximum(facts, node):
            break
        user = node
    shape = facts.shape(operand(softmax))
    if node is None or op_of(node) != "Concat" or len(node.inputs) != 2 or not shape:
        return plain
    last, value = len(shape) - 1, softmax.outputs[0]
    while (cut := only_reader(value)) is not None and views.is_float_cast(facts, cut):
        inner.append(value)
        value = cut.outputs[0]
    if cut is None or op_of(cut) != "Slice" or cut.inputs[0] is not value or attribute(node, "axis") not in (-1, last):
        return plain
    bounds = {axis: edges for axis, edges in (slice_bounds(facts, cut) or {}).items() if edges != (0, shape[axis])}
    for (scores, sinks), start in ((operands(node), 0), (operands(node)[::-1], 1)):
        if (facts.shape(sinks) or ())[last:] == (1,) and bounds == {last: (start, shape[last] - 1 + start)}:
            return Normalisation(node, scores, cut.outputs[0], sinks, (*inner, value))
    return plain


def read(reader: TermReader, sinks: ir.Value, view: View) -> Term:
    """The sinks beside scores that are seen as `view`."""
    term = reader.operand(sinks, view)
    if term.roles - {HEAD}:
        raise NearMissError("its sinks differ within a head")
    return term
