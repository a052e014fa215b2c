"""Removes the copies between our nodes: those that change nothing, and transposes that attention reads in place."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, Editor
from ortops._fusion.graph import views
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import is_used, only_reader, op_of, operand
from ortops._fusion.graph.shape_rules import permutation
from ortops._fusion.rules.linear.layers import layer_of
from ortops._operators import ATTENTION, NORM, ROTARY, UNPADDED_ATTENTION

_RANK = 4


def bypass_copies(model: ir.Model) -> None:
    """Exporters leave an `Identity` for each shared weight, and a `Cast` for each `.float()`."""
    facts = Facts(model)
    for node in list(model.graph.all_nodes()):
        is_copy = op_of(node) in ("Identity", "Cast", "CastLike") and views.moves_elements(facts, node)
        if not is_copy or node.graph is None:
            continue
        source, copy = operand(node), node.outputs[0]
        if copy.is_graph_output():
            if source.producer() is None or source.graph is not node.graph or source.is_graph_output():
                continue
            source.name, source.type, source.shape, source.doc_string = (
                copy.name,
                copy.type,
                copy.shape,
                copy.doc_string,
            )
            source.metadata_props.update(copy.metadata_props)
        copy.replace_all_uses_with(source, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)


def _transposed(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]] | None:
    """The input of the `Transpose` that gives `value`, and its order, if it leaves the channels last."""
    node = value.producer()
    if node is None or op_of(node) != "Transpose":
        return None
    perm = permutation(node, _RANK)
    return (operand(node), perm) if len(perm) == _RANK and perm[-1] == _RANK - 1 else None


def norm_before_transposing(editor: Editor, node: ir.Node) -> None:
    """A norm of each head, which would else stand between a transpose and the attention that can absorb it."""
    layer = layer_of(node, NORM)
    found = _transposed(operand(node)) if only_reader(operand(node)) is node else None
    if layer is None or found is None or layer.inputs["residual"] is not None or len(node.outputs) > 1:
        return
    source, perm = found
    with editor.attempt(NORM.name, node) as g:
        g.replace(node.outputs[0], g.Transpose(layer.changed({"input": source}).emit(g)[0], perm=perm))
        g.release([operand(node), node.outputs[0]], [source])


def rotate_before_transposing(editor: Editor, node: ir.Node) -> None:
    """The small tables are transposed instead, once for all layers."""
    layer, facts = layer_of(node, ROTARY), editor.facts
    found = _transposed(operand(node)) if only_reader(operand(node)) is node else None
    if layer is None or found is None or any(facts.shape(layer.inputs[name]) is None for name in ("cos", "sin")):
        return
    source, perm = found
    with editor.attempt(ROTARY.name, node) as g:
        tables = {name: _untransposed(g, layer.inputs[name], perm) for name in ("cos", "sin")}
        g.replace(node.outputs[0], g.Transpose(layer.changed({"input": source, **tables}).emit(g)[0], perm=perm))
        g.release([operand(node), node.outputs[0]], [source])


def _untransposed(g: Edit, table: ir.Value, perm: tuple[int, ...]) -> ir.Value:
    if (found := _transposed(table)) is not None and found[1] == perm:
        return found[0]

    def build() -> ir.Value:
        missing = list(range(_RANK - len(g.facts.shape(table) or ())))
        return g.Transpose(g.Unsqueeze(table, missing) if missing else table, perm=np.argsort(perm).tolist())

    return g.once((table, perm), build)


def read_in_place(editor: Editor, node: ir.Node) -> None:
    """Let an attention node read query, key and value from before their transposes."""
    layer = layer_of(node, ATTENTION, UNPADDED_ATTENTION)
    if layer is None:
        return
    passed = []
    for name in ("query", "key", "value"):
        while (found := _transposed(layer.inputs[name])) is not None:
            passed.append(layer.inputs[name])
            perm = tuple(found[1][axis] for axis in layer.attributes[f"{name}_perm"])
            layer = layer.changed({name: found[0]}, **{f"{name}_perm": perm})
    if passed and not any(map(is_used, node.outputs[1:])):
        with editor.attempt(layer.signature.name, node) as g:
            layer.replace(g, node.outputs[:1], passed)
