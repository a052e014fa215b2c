"""The passes that spell out what an optimiser or a quantizer wrote, so that `unpad` and `precision` apply to it.

Each spelling is on trial: `fold_back` restores those that no pass in between has taken over.
"""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from ortops._fusion.editing.editor import Editor, NearMissError
from ortops._fusion.editing.report import NearMiss, Report
from ortops._fusion.graph.nodes import blaming, label, op_of
from ortops._fusion.rules.vendor import activations, norms, positions, products
from ortops._fusion.rules.vendor.spelling import Folding, Rules, Spelling
from ortops._operators.bodies import our_nodes
from ortops._options import PLAIN, Options

# The key in a model's `meta`, which is never saved, of the ways to fold each spelling.
_ON_TRIAL = "ortops.spellings"


def normalise(model: ir.Model, options: Options) -> Report:
    """What stands in the way of attention or of packed tokens."""
    return Report() if options == PLAIN else _spell_out(model, {**positions.RULES, **products.OF_ACTIVATIONS})


def normalise_layers(model: ir.Model, options: Options) -> Report:
    """What the nodes for linear layers can take over. A model in which nothing fused stays as it is."""
    if options.precision is not None:
        return _spell_out(model, {**norms.RULES, **activations.RULES, **products.OF_WEIGHTS}) + _kept_in_blocks(model)
    return _spell_out(model, norms.FASTER_IN_PARTS) if any(our_nodes(model)) else Report()


def fold_back(model: ir.Model, _: Options) -> Report:
    on_trial: list[list[Folding]] = model.meta.pop(_ON_TRIAL, [])
    left = [next(filter(Folding.is_whole, foldings), None) for foldings in on_trial]
    notes = {foldings[0].note for foldings in on_trial if foldings[0].note and not foldings[0].is_whole()}
    if any(left):
        editor = Editor(model)
        for folding in filter(None, left):
            folding.apply(editor)
        editor.finish()
    return Report(notes=tuple(sorted(notes)))


def _kept_in_blocks(model: ir.Model) -> Report:
    counts = Counter(node.op_type for node in model.graph.all_nodes() if op_of(node) in products.IN_BLOCKS)
    reason = "because weights that are quantized in blocks would gain nothing from being rounded again"
    return Report(notes=tuple(f"Kept {count} x {name}, {reason}." for name, count in counts.items()))


def _spell_out(model: ir.Model, rules: Rules) -> Report:
    nodes = [node for node in ir.traversal.RecursiveGraphIterator(model.graph) if op_of(node) in rules]
    if not nodes:
        return Report()
    editor = Editor(model)
    shared: dict[object, ir.Value] = {}
    for node in nodes:
        g = Spelling(editor, node, shared)
        try:
            with blaming(node):
                rules[op_of(node)](g, node)
        except NearMissError as miss:
            editor.near_misses.append(NearMiss("Linear", label(node), str(miss)))
            g.discard()
        if g.replacements:
            editor.commit(g)
            shared.update(g.new_shared)
            if g.foldings:
                model.meta.setdefault(_ON_TRIAL, []).append(g.foldings)
    return editor.finish()
