"""Computes the last layer only for the tokens at one end of the sequences, if no others are read. This is exact."""

from __future__ import annotations

import functools
from typing import NamedTuple

import onnx_ir as ir

from ortops._fusion.editing.editor import Editor
from ortops._fusion.editing.report import Report
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import blaming, label, op_of, operand, operands
from ortops._fusion.masks.terms import KEY, QUERY
from ortops._fusion.passes.finishing import raise_opset
from ortops._fusion.passes.unpadding import flow, tokenwise
from ortops._fusion.passes.unpadding.attentions import Attention, read_attention
from ortops._fusion.passes.unpadding.copying import Copier
from ortops._fusion.passes.unpadding.layouts import Layout
from ortops._fusion.passes.unpadding.reads import FixedRead, Tokens, fixed_read
from ortops._operators.signature import DOMAIN
from ortops._options import Options


class _Need(NamedTuple):
    layout: Layout
    tokens: Tokens


def prune(model: ir.Model, options: Options) -> Report:
    if not any(op_of(node) == f"{DOMAIN}::Attention" for node in model.graph):
        return Report()
    report = raise_opset(model, options)
    pruner = _Pruner(Editor(model))
    pruned = pruner.plan()
    if pruned:
        pruner.write()
    note = f"The last layer computes only the tokens that are read, by {', '.join(pruned)}."
    return report + Report(notes=(note,) if pruned else ())


class _Pruner(Copier):
    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._graph = editor.model.graph
        self._attentions = {node: found for node in self._graph if (found := read_attention(self.facts, node))}
        # None for all tokens.
        self._needs: dict[ir.Value, _Need | None] = dict.fromkeys(flow.roots(self._graph))
        self._steps: dict[ir.Node, tuple[_Need, list[Layout]]] = {}
        self._reads: dict[ir.Node, FixedRead] = {}
        self._short: dict[ir.Value, tuple[ir.Value, Tokens]] = {}

    def plan(self) -> list[str]:
        """The names of the nodes that read so few tokens that an attention can do with fewer queries."""
        facts, varying = self.facts, flow.variables(self._graph)
        layouts = {node.outputs[0]: attention.layouts["output"] for node, attention in self._attentions.items()}
        layouts = {value: layout for value, layout in layouts.items() if layout.token}
        flow.spread(facts, self._graph, layouts, {})
        for node in reversed(self._graph):
            if not any(value in self._needs for value in node.outputs):
                continue
            with blaming(node):
                need, wanted = self._need_of(node), {}
                read = operands(node) + flow.captured_by(node)
                if need and node in self._attentions:
                    if _can_lose_queries(facts, self._attentions[node], need, varying):
                        self._steps[node] = need, []
                        wanted = {0: _Need(self._attentions[node].layouts["query"], need.tokens)}
                elif need and (inputs := self._input_layouts(node, need.layout)):
                    self._steps[node] = need, inputs
                    for index in tokenwise.arguments_left(facts, node):
                        own = _Need(inputs[index], need.tokens) if inputs[index].has_tokens else None
                        self._need(operand(node, index), own)
                    continue
                elif read and read[0] in layouts and (found := fixed_read(facts, node, layouts[read[0]])):
                    self._reads[node], read = found, read[:1]
                    wanted = {0: _Need(layouts[read[0]], found.tokens)}
                for index, value in enumerate(read):
                    self._need(value, wanted.get(index))
        reads = [label(node) for node in reversed(self._reads) if operand(node).producer() in self._steps]
        return [] if self._steps.keys().isdisjoint(self._attentions) else reads

    def write(self) -> None:
        g = self.g
        for node, (need, inputs) in reversed(self._steps.items()):
            with blaming(node):
                outputs = self._attention(node, need) if node in self._attentions else self._resize(node, need, inputs)
            self._short.update({old: (new, need.tokens) for old, new in zip(node.outputs, outputs, strict=True)})
        for node, read in self._reads.items():
            if operand(node) in self._short:
                g.replace(node.outputs[0], self.copy(node, [self._short[operand(node)][0], *read.arguments])[0])
        self.commit(self._needs)
        for value, _ in self._short.values():
            self.facts.declare(value)

    def _need(self, value: ir.Value, need: _Need | None) -> None:
        self._needs[value] = _either(self._needs[value], need) if value in self._needs else need

    def _need_of(self, node: ir.Node) -> _Need | None:
        """A `Reshape` can have just one size that is not a number, and a sequence may be shorter than two tokens."""
        need = functools.reduce(_either, (self._needs[value] for value in node.outputs if value in self._needs))
        if need is None or need.layout.token is None or op_of(node) in tokenwise.DYNAMIC_QUANTIZERS:
            return None
        count, length = need.tokens.first + need.tokens.last, need.layout.token.size
        fits = count < length if isinstance(length, int) else count == 1
        return need if fits and not (need.tokens.first and need.tokens.last) else None

    def _input_layouts(self, node: ir.Node, layout: Layout) -> list[Layout] | None:
        inputs = tokenwise.input_layouts(self.facts, node, layout)
        is_fit = inputs and any(own.has_tokens for own in inputs)
        return inputs if is_fit and tokenwise.is_resizable(self.facts, node, layout, inputs or ()) else None

    def _resize(self, node: ir.Node, need: _Need, inputs: list[Layout]) -> list[ir.Value]:
        def fetch(index: int) -> ir.Value:
            value = operand(node, index)
            return self._fetch(value, inputs[index], need.tokens) if inputs[index].has_tokens else self.argument(value)

        batch = -1 if need.layout.batch else 1
        return list(self.resized(node, need.layout, batch, need.tokens.first + need.tokens.last, fetch))

    def _fetch(self, value: ir.Value, layout: Layout, tokens: Tokens) -> ir.Value:
        g, split = self.g, self.digits(value, layout)
        source, held = self._short.get(value, (value, None))
        if held == tokens:
            return source
        assert layout.token is not None
        axis = layout.token.axis
        if split.axes.count(axis) == 1:
            return g.once((value, layout, tokens), lambda: self._cut(source, axis, tokens))
        batch, length = layout.batch.size if layout.batch else 1, held.first + held.last if held else layout.token.size
        short = self._cut(g.reshape(source, split.split(batch, length)), split.token, tokens)
        return g.reshape(short, split.joined(batch, tokens.first + tokens.last))

    def _cut(self, value: ir.Value, axis: int, tokens: Tokens) -> ir.Value:
        return self.g.Gather(value, [*range(tokens.first), *range(-tokens.last, 0)], axis=axis)

    def _attention(self, node: ir.Node, need: _Need) -> list[ir.Value]:
        attention = self._attentions[node]
        inputs, attributes = dict(attention.inputs), dict(node.attributes)
        inputs["query"] = self._fetch(inputs["query"], attention.layouts["query"], need.tokens)
        for name in _overlays(attention):
            if (self.facts.shape(inputs[name]) or ())[-2:-1] not in ((), (1,)):
                inputs[name] = self._cut(inputs[name], -2, need.tokens)
        if attention.band.bottom_right is not None:
            attributes["bottom_right"] = ir.AttrInt64("bottom_right", int(need.tokens.last > 0))
        return list(self.copy(node, list(inputs.values()), attributes))


def _can_lose_queries(facts: Facts, attention: Attention, need: _Need, varying: frozenset[ir.Value]) -> bool:
    """A mask of queries by keys that follows the padding is kept whole, so that `--unpad` can still read it."""
    for value in (attention.inputs[name] for name in _overlays(attention)):
        shape = facts.shape(value)
        if shape is None or (value in varying and shape[-2:-1] not in ((), (1,))):
            return False
    is_aligned = attention.band.bottom_right in (None, need.tokens.last > 0)
    is_square = attention.sizes[QUERY] == attention.sizes[KEY]
    may_be_pruned = isinstance(attention.sizes[QUERY], int) and not is_square
    return need.layout == attention.layouts["output"] and (is_aligned or is_square) and not may_be_pruned


def _overlays(attention: Attention) -> list[str]:
    return [name for name in ("mask", "bias", "faint_bias") if name in attention.inputs]


def _either(a: _Need | None, b: _Need | None) -> _Need | None:
    return _Need(a.layout, a.tokens | b.tokens) if a and b and a.layout == b.layout else None
