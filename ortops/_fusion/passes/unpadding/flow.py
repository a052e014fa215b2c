"""Follows values through the main graph: which come from layers, and which hold the tokens of one batch."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir

from ortops._fusion.editing.measuring import is_check
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import op_of, operands, subgraphs
from ortops._fusion.passes.unpadding.attentions import Attention
from ortops._fusion.passes.unpadding.layouts import Layout
from ortops._fusion.passes.unpadding.tokenwise import PRODUCTS, input_layouts, output_layout, token_outputs
from ortops._operators.signature import DOMAIN


def roots(graph: ir.Graph) -> list[ir.Value]:
    """What a run must compute."""
    return [*graph.outputs, *(node.outputs[0] for node in graph if is_check(node))]


def captured_by(node: ir.Node) -> list[ir.Value]:
    """The values that the subgraphs of a node use."""
    inner = [value for graph in subgraphs(node) for other in graph.all_nodes() for value in operands(other)]
    return inner + [value for graph in subgraphs(node) for value in graph.outputs]


def data_of(node: ir.Node) -> list[ir.Value]:
    """The values whose elements a node reads, in its subgraphs too."""
    if op_of(node) in ("Shape", "Size"):
        return []
    return operands(node)[: 1 if op_of(node) == "CastLike" else None] + captured_by(node)


def variables(graph: ir.Graph) -> frozenset[ir.Value]:
    """The values that depend on what the inputs hold, and not just on their shapes."""
    found = {value for value in graph.inputs if not value.is_initializer()}
    for node in graph:
        if not found.isdisjoint(data_of(node)):
            found.update(node.outputs)
    return frozenset(found)


def activations(facts: Facts, graph: ir.Graph, varying: Collection[ir.Value]) -> frozenset[ir.Value]:
    """The values that have been through an embedding table or a layer, unlike ids, masks and positions."""
    found: set[ir.Value] = set()
    for node in graph:
        op, dtype = op_of(node), facts.dtype(node.outputs[0]) if node.outputs else None
        is_lookup = op == "Gather" and node.inputs[0] not in varying and dtype not in (ir.DataType.INT64, None)
        is_layer = is_lookup or op in PRODUCTS or op in (f"{DOMAIN}::Attention", f"{DOMAIN}::Embedding")
        if (is_layer and node.outputs[0] in varying) or not found.isdisjoint(data_of(node)):
            found.update(node.outputs)
    return frozenset(found)


def spread_back(
    facts: Facts,
    graph: ir.Graph,
    layouts: dict[ir.Value, Layout],
    attentions: Mapping[ir.Node, Attention],
    varying: Collection[ir.Value],
) -> None:
    """Add the values from which those of `layouts` are computed token by token."""
    for node in reversed(graph):
        layout = next((layouts[value] for value in node.outputs if value in layouts), None)
        if layout is None:
            continue
        if node in attentions:
            found = [attentions[node].layouts["query"]] if layout == attentions[node].layouts["output"] else None
        else:
            found = input_layouts(facts, node, layout)
        for value, own in zip(node.inputs, found or (), strict=False):
            if value is not None and value in varying and own.has_tokens and bool(own.batch) == bool(layout.batch):
                layouts.setdefault(value, own)


def spread(
    facts: Facts, graph: ir.Graph, layouts: dict[ir.Value, Layout], attentions: Mapping[ir.Node, Attention]
) -> None:
    """Add the values that are computed token by token from those of `layouts`.

    Sizes do not tell which axes are the tokens: with static shapes, a decoder may be as long as its encoder.
    """
    for node in graph:
        if node in attentions:
            attention = attentions[node]
            if layouts.get(attention.inputs["query"]) == attention.layouts["query"]:
                layouts.setdefault(node.outputs[0], attention.layouts["output"])
            continue
        known = [(index, layouts[value]) for index, value in enumerate(node.inputs) if value in layouts]
        layout = next(filter(None, (output_layout(facts, node, *pair) for pair in known)), None)
        inputs = layout and input_layouts(facts, node, layout)
        if layout and inputs and all(inputs[i] == own for i, own in known if node.inputs[i] in data_of(node)):
            for value in token_outputs(node):
                layouts.setdefault(value, layout)
