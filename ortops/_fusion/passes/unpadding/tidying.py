"""Removes small nodes that a packed model can do without. On one short query, they are several percent of a run."""

from __future__ import annotations

import contextlib

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, Editor, NearMissError
from ortops._fusion.editing.measuring import is_check
from ortops._fusion.graph import dims
from ortops._fusion.graph.dims import Dim
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, blaming, op_of, operand, operands
from ortops._fusion.graph.symbols import BROADCAST, SLICE
from ortops._operators import UNPAD
from ortops._operators.signature import DOMAIN

_BROADCASTING = ("Add", "Sub", "Mul", "Div")


def tidy(model: ir.Model) -> None:
    """It builds on no size that is only assumed, because the check of that size may be among what goes."""
    editor = Editor(model)
    facts, agreed = editor.facts, _Agreed(editor.facts, model.graph)
    for node in [node for node in model.graph if not any(map(facts.assumptions, node.outputs))]:
        with blaming(node):
            if is_check(node) and agreed.passes(node):
                node.name = None
                editor.drop(node.outputs)
            elif op_of(node) == "Expand":
                _bypass_expand(editor, node)
            elif len(node.outputs) == 1:
                _shorten(editor, node)
    editor.finish()


class _Agreed:
    """The sizes that are equal in every run which gets past the `Unpad` nodes."""

    def __init__(self, facts: Facts, graph: ir.Graph) -> None:
        self._facts = facts
        self._same: dict[Dim, Dim] = {}
        pairs: list[tuple[Dim, Dim]] = []
        for node in graph:
            if op_of(node) == f"{DOMAIN}::{UNPAD.name}" and not facts.assumptions(node.outputs[0]):
                sizes = zip(*(facts.shape(operand(node, index)) or () for index in (0, 1)), strict=False)
                pairs += [pair for axis, pair in enumerate(sizes) if not attribute(node, "shared", 0) >> axis & 1]
        for pair in sorted(pairs, key=lambda pair: not self._is_plain(pair[0])):
            size, of_mask = map(self._canonical, pair)
            if dims.symbols_of(size) == [size] and size not in dims.symbols_of(of_mask) and self._is_plain(of_mask):
                self._same[size] = of_mask

    def passes(self, check: ir.Node) -> bool:
        """Whether a check, which is `Gather([0], Abs(Sub(left, right)))`, finds its two sides equal."""
        distance = operand(check, 1).producer()
        difference = distance and op_of(distance) == "Abs" and operand(distance).producer()
        if not difference or op_of(difference) != "Sub":
            return False
        left, right = map(self._elements, operands(difference))
        return bool(left) and None not in left and left == right

    def _elements(self, value: ir.Value) -> list[Dim | None]:
        """The facts do not follow the `Where` that computes a broadcast size."""
        node, known = value.producer(), self._facts.sizes(value) or [None]
        if node is not None and None in known:
            if op_of(node) == "Concat":
                return [size for part in operands(node) for size in self._elements(part)]
            if op_of(node) == "Where" and len(known) == 1:
                chosen, other = map(self._elements, operands(node)[1:])
                return chosen if chosen == other else [None]
        return [size and self._canonical(size) for size in known]

    def _is_plain(self, size: Dim) -> bool:
        return not any(map(self._facts.symbols.formula, dims.symbols_of(size)))

    def _canonical(self, size: Dim) -> Dim:
        return dims.substitute(size, self._canonical_symbol)

    def _canonical_symbol(self, symbol: Dim) -> Dim:
        if (formula := self._facts.symbols.formula(symbol)) is not None:
            op, args = formula.op, list(map(self._canonical, formula.args))
            if op == SLICE and args[1] == 0 and dims.at_most(0, args[2]):
                op, args = "Min", args[::2]
            if op in (BROADCAST, "Min"):
                args = sorted(set(args), key=dims.order)
            symbol = args[0] if len(args) == 1 else self._facts.unknown(op, *args)
        return self._canonical(self._same[symbol]) if symbol in self._same else symbol


def _bypass_expand(editor: Editor, node: ir.Node) -> None:
    """For the readers to which it makes no difference: it repeats nothing, or they broadcast as far themselves."""
    facts, source, result = editor.facts, operand(node), node.outputs[0]
    shape = facts.shape(result)
    for reader, index in result.uses() if shape is not None else ():
        other = operand(reader, 1 - index) if op_of(reader) in _BROADCASTING else result
        is_as_wide = other is not result and facts.shape(other) == shape and not facts.assumptions(other)
        if facts.shape(source) == shape or is_as_wide:
            reader.replace_input_with(index, source)
            editor.drop([result])


def _shorten(editor: Editor, node: ir.Node) -> None:
    """Measure the sizes that a chain of nodes ends in anew, if that takes fewer nodes."""
    facts, value = editor.facts, node.outputs[0]
    is_last = any(not _holds_sizes(facts, reader.outputs[0]) for reader in value.consumers() if reader.outputs)
    if not is_last or not _holds_sizes(facts, value) or len(facts.shape(value) or ()) != 1:
        return
    g, sizes = Edit(editor, node), [size for size in facts.sizes(value) or () if size is not None]
    with contextlib.suppress(NearMissError):
        new = g.sizes(sizes, ())
        cost = sum(op_of(written) != "Constant" for written in g.nodes)
        if cost < len(_chain(facts, node)) and not g.facts.assumptions(new):
            g.replace(value, new)
            editor.commit(g)
            return
    g.discard()


def _holds_sizes(facts: Facts, value: ir.Value) -> bool:
    sizes = facts.sizes(value) if facts.dtype(value) == ir.DataType.INT64 else None
    return sizes is not None and bool(sizes) and None not in sizes


def _chain(facts: Facts, last: ir.Node) -> list[ir.Node]:
    """The nodes that compute some sizes from the shapes of tensors. ONNX Runtime folds those of constants itself."""
    chain, measures = [last], False
    for node in chain:
        if op_of(node) in ("Shape", "Size"):
            measures = True
            continue
        sources = dict.fromkeys(filter(None, (value.producer() for value in operands(node))))
        chain += [source for source in sources if op_of(source) != "Constant" and source not in chain]
    return chain if measures else []
