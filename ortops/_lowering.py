"""Replacing our nodes by standard ONNX."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedNodesPass

from ortops._fusion.editing.measuring import LOWERED, is_check
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import blaming, operands
from ortops._operators.bodies import our_nodes, root_graphs, standard_form, why_library_is_needed
from ortops._operators.builder import Builder
from ortops._operators.signature import DOMAIN, MIN_OPSET
from ortops._text import printable


def lower_model(model: ir.Model) -> Counter[str]:
    """Lower `model` in place, and count the replaced nodes by operator. Nothing changes if one is refused."""
    _refuse_what_needs_the_library(model)
    for identifier in [identifier for identifier in model.functions if identifier[0] == DOMAIN]:
        del model.functions[identifier]
    if any(node.domain == DOMAIN for function in model.functions.values() for node in function.all_nodes()):
        InlinePass()(model)  # A standard form is written for known attributes and constants.
    nodes = list(our_nodes(model))
    if nodes:
        opset = model.opset_imports.setdefault("", MIN_OPSET)
        if opset < MIN_OPSET:
            raise ValueError(f"ortops nodes need opset {MIN_OPSET} or later, got {opset}")
        # With types and shapes, a standard form leaves out casts and copies of heads.
        facts = Facts(model)
        for value in (value for node in nodes for value in operands(node)):
            facts.declare(value)
        for node in nodes:
            with blaming(node):
                _replace(node, Builder(opset))
        _remove_unused(model)
        _rename(model)
        NameFixPass()(model)
    for graph in root_graphs(model):
        graph.opset_imports.pop(DOMAIN, None)
    return Counter(node.op_type for node in nodes)


def _refuse_what_needs_the_library(model: ir.Model) -> None:
    refused: dict[tuple[str, str], list[ir.Node]] = {}
    for node in our_nodes(model):
        with blaming(node):
            reason = why_library_is_needed(node)
        if reason:
            refused.setdefault((node.op_type, reason), []).append(node)
    causes = [
        f"{op_type} node {first.name or first.outputs[0].name!r}{f' and {len(more)} more' if more else ''}: {reason}"
        for (op_type, reason), (first, *more) in refused.items()
    ]
    if causes:
        raise ValueError(printable(f"standard ONNX cannot express {'; '.join(causes)}"))


def _replace(node: ir.Node, g: Builder) -> None:
    results: list[ir.Value] = []
    for result in standard_form(node, g):
        results.append(g.Identity(result) if result in (*results, *node.inputs) else result)
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], g.nodes, node.outputs, results)


def _remove_unused(model: ir.Model) -> None:
    """Nothing reads the result of a check, so it is an output meanwhile."""
    checks = [(node.graph, node.outputs[0]) for node in model.graph.all_nodes() if node.graph and is_check(node)]
    for graph, result in checks:
        graph.outputs.append(result)
    RemoveUnusedNodesPass()(model)
    for graph, result in checks:
        graph.outputs.remove(result)


def _rename(model: ir.Model) -> None:
    """Take our domain out of the names that `fuse` gave."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        tensors = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)
        items = (node, *tensors, *(value for value in node.outputs if not value.is_graph_output()))
        if node.name and is_check(node):
            node.name = node.name.replace(DOMAIN, LOWERED)
        for item in items:
            if item.name and item.name.startswith(f"{DOMAIN}/"):
                item.name = LOWERED + item.name.removeprefix(DOMAIN)
