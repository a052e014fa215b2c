"""Writes a token-wise node again, for other numbers of sequences and tokens."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, Editor
from ortops._fusion.graph.nodes import op_of, operand, optional_input, stored_tensor
from ortops._fusion.graph.shape_rules import slice_bounds
from ortops._fusion.passes.unpadding.layouts import Digits, Layout, Place, digits, shape_of, target
from ortops._fusion.passes.unpadding.reads import END
from ortops._fusion.passes.unpadding.tokenwise import cut_axes


class Copier:
    """One edit, in which new nodes take over the names of those that they stand for."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.facts = editor, editor.facts
        self.g = Edit(editor, editor.model.graph[0])
        self._originals: dict[ir.Node, ir.Node] = {}

    def current(self, layout: Layout) -> Layout:
        """Sizes that meet in the new nodes may have got another name."""
        likely = self.facts.likely
        return Layout(*(place and Place(place.axis, likely(place.size), likely(place.inner)) for place in layout))

    def digits(self, value: ir.Value, layout: Layout) -> Digits:
        found = digits(shape_of(self.facts, value) or (), self.current(layout))
        assert found is not None
        return found

    def copy(
        self, node: ir.Node, inputs: Sequence[object], attributes: Mapping[str, object] | None = None
    ) -> Sequence[ir.Value]:
        attributes = node.attributes if attributes is None else attributes
        outputs = self.g.node(node.op_type, inputs, attributes, len(node.outputs), node.domain)
        self.stands_for(node)
        return outputs

    def stands_for(self, node: ir.Node) -> None:
        """Note that the last node written does the work of `node`."""
        self._originals[self.g.nodes[-1]] = node

    def resized(
        self, node: ir.Node, layout: Layout, batch: int, tokens: int, fetch: Callable[[int], ir.Value]
    ) -> Sequence[ir.Value]:
        """`fetch` gives an input by its index. One of `batch` and `tokens` may be -1, for as many as there are."""
        g, op, split = self.g, op_of(node), self.digits(node.outputs[0], layout)
        if op == "Identity":
            return [fetch(0)]
        if op in ("Reshape", "Flatten") or (op == "Squeeze" and optional_input(node, 1) is None):
            outputs = [g.Reshape(fetch(0), target(split.joined(batch, tokens)))]
        elif op == "Expand":
            places = {place.axis for place in filter(None, layout)}
            outputs = [g.Expand(fetch(0), [1 if i in places else n for i, n in enumerate(split.joined(1, 1))])]
        elif op == "CastLike":
            outputs = [g.Cast(fetch(0), **node.attributes, to=self.facts.dtype(node.outputs[0]))]
        elif op == "Slice" and (arguments := self._slice_arguments(node)):
            outputs = [g.Slice(fetch(0), *arguments)]
        else:
            return self.copy(node, [value and fetch(index) for index, value in enumerate(node.inputs)])
        self.stands_for(node)
        return outputs

    def argument(self, value: ir.Value) -> ir.Value:
        """An input without tokens, as a constant if it is one that the graph computes."""
        array = self.facts.constant(value)
        return value if array is None or stored_tensor(value) is not None else self.g.constant(array)

    def _slice_arguments(self, node: ir.Node) -> list[list[int]] | None:
        """Without the axes that it takes whole, whose bounds may be the old number of tokens."""
        axes, cut = list(slice_bounds(self.facts, node) or ()), cut_axes(self.facts, node) or []
        if cut == axes:
            return None
        starts, ends = (self.facts.sizes(operand(node, index)) or [] for index in (1, 2))
        steps = self.facts.integers(node, 4) or [1] * len(axes)
        rows = [row for row in zip(starts, ends, axes, steps, strict=True) if row[2] in cut]
        return [list(column) for column in zip(*rows or [(0, END, 0, 1)], strict=True)]

    def commit(self, needed: Container[ir.Value]) -> None:
        """Nodes that were dead before go too, as they would keep the old ones alive."""
        self.editor.drop(value for node in self.editor.model.graph for value in node.outputs if value not in needed)
        self.editor.commit(self.g)
        self.editor.finish()
        for new, old in self._originals.items():
            if old.graph is None and old.name:
                new.name, old.name = old.name, None
            new.metadata_props.update(old.metadata_props)
            new.meta.update(old.meta)
