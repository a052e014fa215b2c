"""Answers a `Shape` from the model's inputs, so that no padded tensor is built just to be measured."""

from __future__ import annotations

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit
from ortops._fusion.graph.dims import Dim, Shape, product, substitute, symbols_of
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, op_of, operand
from ortops._fusion.passes.unpadding.layouts import shape_of


class Sizes:
    """The axes of the inputs, and those of the mask for a node that the mask does not depend on."""

    def __init__(self, facts: Facts, graph: ir.Graph, mask: ir.Value) -> None:
        self._facts = facts
        self._axes: dict[Dim, tuple[ir.Value, Dim]] = {}
        self._answers: dict[ir.Node, tuple[Shape, list[ir.Value]]] = {}
        for value in (*graph.inputs, mask):
            for size in facts.shape(value) or ():
                self._axes.setdefault(facts.likely(size), (value, size))

    def can_answer(self, node: ir.Node, is_early: bool) -> bool:
        shape = shape_of(self._facts, operand(node))
        if shape is None:
            return False
        asked = shape[attribute(node, "start") : attribute(node, "end")] if op_of(node) == "Shape" else [product(shape)]
        found = [self._axes.get(symbol) for size in asked for symbol in symbols_of(size)]
        near = [axis[0] for axis in found if axis and (axis[0].is_graph_input() or not is_early)]
        if len(near) < len(found):
            return False
        self._answers[node] = tuple(substitute(size, lambda symbol: self._axes[symbol][1]) for size in asked), near
        return True

    def answer(self, g: Edit, node: ir.Node) -> ir.Value:
        vector = g.sizes(*self._answers[node])
        return vector if op_of(node) == "Shape" else g.Squeeze(vector, [0])
