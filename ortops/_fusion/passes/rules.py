"""The pass that tries the rules for attention, deformable attention and softmax at every node of a model."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortops._fusion.editing.editor import Editor, Rules
from ortops._fusion.editing.report import Report
from ortops._fusion.graph.nodes import op_of
from ortops._fusion.rules import deformable, softmax
from ortops._fusion.rules.attention import attention_nodes, spelled_attention, unfusable, vendor_attention
from ortops._operators.bodies import our_nodes
from ortops._operators.signature import DOMAIN
from ortops._options import Options

_RULES: Rules = {
    "Softmax": (spelled_attention.fuse, unfusable.softmax, softmax.fuse),
    "Attention": (attention_nodes.fuse_standard,),
    f"{DOMAIN}::Attention": (attention_nodes.improve_ours,),
    **deformable.RULES,
    **vendor_attention.RULES,
    **unfusable.RULES,
}


def apply_rules(model: ir.Model, _: Options) -> Report:
    return _through_functions(model) if _functions_with_anchors(model) else Editor(model).apply(_RULES)


def _through_functions(model: ir.Model) -> Report:
    """Shapes and masks come from a function's callers, so it is inlined, but only if a trial shows that this pays."""
    everything = frozenset(identifier for identifier in model.functions if identifier[0] != DOMAIN)
    choices = list(dict.fromkeys((frozenset(), _functions_with_anchors(model), everything)))
    # A clone shares the weights.
    trials = [Editor(_inline(model.clone(), chosen)).apply(_RULES) for chosen in choices]
    chosen, trial = max(zip(choices, trials, strict=True), key=lambda pair: len(pair[1].fused))
    if not trial.fused and not any(our_nodes(model)):
        return trials[-1]
    names = ", ".join(sorted(name for _, name, _ in chosen))
    inlined = Report(notes=(f"Inlined the local functions {names}.",) if chosen else ())
    return inlined + Editor(_inline(model, chosen)).apply(_RULES)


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
