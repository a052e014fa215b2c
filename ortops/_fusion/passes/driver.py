"""Runs the rules over every graph of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortops._fusion.editing import opsets
from ortops._fusion.editing.editor import Editor
from ortops._fusion.editing.report import Report
from ortops._fusion.graph.nodes import blaming, op_of
from ortops._fusion.rules import deformable, softmax
from ortops._fusion.rules.attention import attention_nodes, spelled_attention, unfusable
from ortops._operators.bodies import attach_bodies, our_nodes, root_graphs
from ortops._operators.signature import DOMAIN, MIN_OPSET
from ortops._options import PLAIN, Options, record_options

# The rules that start from a node of each operator, in the order in which they are tried.
_RULES: dict[str, tuple[Callable[[Editor, ir.Node], None], ...]] = {
    "Softmax": (spelled_attention.fuse, unfusable.softmax, softmax.fuse),
    "Attention": (attention_nodes.fuse_standard,),
    f"{DOMAIN}::Attention": (attention_nodes.improve_ours,),
    **deformable.RULES,
    **unfusable.RULES,
}


def fuse_model(model: ir.Model, options: Options = PLAIN) -> Report:
    """Rewrite `model`, whose nodes are in order, in place and without reading its large weights."""
    if obstacle := opsets.why_not_convertible(model):
        return Report(notes=(f"Nothing was tried, because {obstacle}.",))
    domains = _domains(model)
    report = _fuse_through_functions(model) if _functions_with_anchors(model) else _fuse(model)
    for domain in domains - _domains(model) - {""}:
        model.opset_imports.pop(domain, None)
    attach_bodies(model)
    record_options(model.metadata_props, options)
    return report


def _domains(model: ir.Model) -> set[str]:
    return {node.domain for graph in root_graphs(model) for node in graph.all_nodes()}


def _fuse(model: ir.Model) -> Report:
    editor = Editor(model)
    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        done = len(editor.fused)
        for rule in _RULES.get(op_of(node), ()):
            if len(editor.fused) == done:
                with blaming(node):
                    rule(editor, node)
    editor.finish()
    notes = []
    opset = model.opset_imports.get("", MIN_OPSET)
    if opset < MIN_OPSET and any(our_nodes(model)):
        opsets.convert(editor)
        editor.finish()
        notes.append(f"Converted the model from opset {opset} to {MIN_OPSET}, which ortops nodes need.")
    return Report(tuple(editor.fused), tuple(editor.near_misses), tuple(notes))


def _fuse_through_functions(model: ir.Model) -> Report:
    """Shapes and masks come from a function's callers, so it is inlined, but only if a trial shows that this pays."""
    everything = frozenset(identifier for identifier in model.functions if identifier[0] != DOMAIN)
    choices = list(dict.fromkeys((frozenset(), _functions_with_anchors(model), everything)))
    # A clone shares the weights.
    trials = [_fuse(_inline(model.clone(), chosen)) for chosen in choices]
    chosen, trial = max(zip(choices, trials, strict=True), key=lambda pair: len(pair[1].fused))
    if not trial.fused and not any(our_nodes(model)):
        return trials[-1]
    report = _fuse(_inline(model, chosen))
    names = ", ".join(sorted(name for _, name, _ in chosen))
    return replace(report, notes=(f"Inlined the local functions {names}.", *report.notes)) if chosen else report


def _functions_with_anchors(model: ir.Model) -> frozenset[ir.OperatorIdentifier]:
    """The local functions that hold a node from which a rule starts, or that call one that does."""
    found: set[ir.OperatorIdentifier] = set()
    while True:
        more = {
            identifier
            for identifier, function in model.functions.items()
            if identifier[0] != DOMAIN
            and any(op_of(node) in _RULES or node.op_identifier() in found for node in function.all_nodes())
        }
        if more == found:
            return frozenset(found)
        found = more


def _inline(model: ir.Model, chosen: Iterable[ir.OperatorIdentifier]) -> ir.Model:
    if chosen:
        InlinePass(lambda function: function.identifier() in chosen)(model)
    return model
