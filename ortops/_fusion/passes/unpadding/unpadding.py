"""The pass for `--unpad`: tries each tensor that could be a mask, packs by the best, and reports."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ortops._fusion.editing.editor import Editor, NearMissError
from ortops._fusion.editing.report import Fused, NearMiss, Report
from ortops._fusion.graph import views
from ortops._fusion.graph.nodes import blaming, label, op_of
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BATCH, KEY
from ortops._fusion.passes.finishing import raise_opset
from ortops._fusion.passes.unpadding import flow
from ortops._fusion.passes.unpadding.attentions import hiding_terms, read_attention
from ortops._fusion.passes.unpadding.layouts import shape_of
from ortops._fusion.passes.unpadding.packing import Packer
from ortops._fusion.passes.unpadding.padding import MaskReader
from ortops._fusion.passes.unpadding.plan import Packed, PackedAttention, Plan, Planner
from ortops._fusion.passes.unpadding.reads import NO_TOKENS
from ortops._fusion.passes.unpadding.sequences import without_sequences
from ortops._fusion.passes.unpadding.tidying import tidy
from ortops._fusion.passes.unpadding.tokenwise import DYNAMIC_QUANTIZERS
from ortops._operators import UNPADDED_ATTENTION
from ortops._operators.signature import DOMAIN
from ortops._options import Options, Padding, record_padding, recorded_padding


def unpad(model: ir.Model, options: Options) -> Report:
    """A model with several towers has a mask for each."""
    if not options.unpad:
        return Report()
    has_attention = any(op_of(node) == f"{DOMAIN}::Attention" for node in model.graph)
    converted, report = raise_opset(model, options) if has_attention else Report(), Report()
    done = {padding.mask for padding in recorded_padding(model.metadata_props)}
    while True:
        editor = without_sequences(model)
        plans = [plan for plan in _plans(editor) if plan.is_worth_it or plan.mask.name not in done]
        best = max((plan for plan in plans if plan.is_worth_it), key=lambda plan: len(plan.steps), default=None)
        if best is None:
            return converted + report + _why_not(model, plans, report)
        packer = Packer(editor, best)
        try:
            report += _pack(editor, packer, best)
            done.add(best.mask.name)
        except NearMissError as miss:
            packer.g.discard()
            return converted + report + Report(notes=(f"{best.mask.name} was not unpadded, because {miss}.",))


def can_unpad(model: ir.Model) -> bool:
    """It may leave `model` with other nodes of the same meaning."""
    return any(plan.is_worth_it for plan in _plans(without_sequences(model)))


def _plans(editor: Editor) -> Iterator[Plan]:
    graph, facts = editor.model.graph, editor.facts
    attentions = {node: found for node in graph if (found := read_attention(facts, node))}
    varying = flow.variables(graph)
    masks = MaskReader(facts, editor.analysis(TermReader), flow.activations(facts, graph, varying))
    tried = set()
    for node, attention in attentions.items():
        roles = frozenset((BATCH, KEY) if attention.layouts["key"].batch else (KEY,))
        with blaming(node):
            guesses = list(masks.guesses(hiding_terms(masks, attention) or [], roles))
        for mask in guesses:
            key = frozenset(mask.known.items())
            if key in tried or mask.value not in varying:
                continue
            tried.add(key)
            with blaming(node):
                plan = Planner(graph, masks, attentions, varying, mask).plan()
            if plan is not None:
                yield plan
                if plan.is_worth_it and not plan.obstacles:
                    return


def _pack(editor: Editor, packer: Packer, plan: Plan) -> Report:
    origin, name = plan.mask.origin, plan.mask.name
    report = Report(tuple(_attentions(plan)), _obstacles(plan), tuple(_notes(plan)))
    axes = {value: (value.name, _axes_of_mask(editor, plan, value)) for value in plan.outputs}
    zeroed = dict(axes[value] for value in packer.write())
    tidy(editor.model)
    outputs = {output: found for output, found in zeroed.items() if output and found}
    if origin or outputs:
        record_padding(editor.model.metadata_props, Padding(name, outputs, origin[1] if origin else 0))
    return report + Report(notes=(f"Padded positions of {', '.join(map(str, zeroed))} are now zeros.",) * bool(zeroed))


def _axes_of_mask(editor: Editor, plan: Plan, output: ir.Value) -> tuple[int, ...]:
    """Which axes of an output the two of the mask are. Nothing if they are folded into others."""
    shape, (batch, token) = shape_of(editor.facts, output) or (), plan.outputs[output]
    if token is None or not all(place.is_alone(shape) for place in filter(None, (batch, token))):
        return ()
    if batch is None and 1 not in shape:
        return ()
    axes = (batch.axis if batch else shape.index(1), token.axis)
    return axes[::-1] if [part.role for part in views.in_memory(plan.mask.view)] == [KEY, BATCH] else axes


def _attentions(plan: Plan) -> Iterator[Fused]:
    for node, step in plan.steps.items():
        if isinstance(step, PackedAttention):
            is_pruned = step.queries is not None and not step.queries.real
            yield Fused(UNPADDED_ATTENTION.name, label(node), ("only the queries that are read",) * is_pruned)


def _obstacles(plan: Plan) -> tuple[NearMiss, ...]:
    return tuple(NearMiss("Unpad", label(node), reason) for node, reason in plan.obstacles.items())


def _notes(plan: Plan) -> Iterator[str]:
    packed = [node for node, step in plan.steps.items() if isinstance(step, Packed | PackedAttention)]
    yield f"Unpadded {len(packed)} nodes by {plan.mask.name}, from {label(packed[0])} to {label(packed[-1])}."
    if plan.blind != NO_TOKENS:
        yield "A sequence in which the token that is read is padding is computed whole: the model reads all of it then."
    if any(op_of(node) in DYNAMIC_QUANTIZERS for node in packed):
        yield "DynamicQuantizeLinear no longer sees the padding, which moves results within the file's own noise."


def _why_not(model: ir.Model, plans: list[Plan], done: Report) -> Report:
    if plans:
        plan = min(plans, key=lambda plan: (not plan.obstacles, len(plan.obstacles)))
        misses = tuple(miss for miss in _obstacles(plan) if miss not in done.near_misses)
        return Report(near_misses=misses, notes=() if done.notes else ("Nothing was unpadded.",))
    if done.notes or any(op_of(node) == f"{DOMAIN}::{UNPADDED_ATTENTION.name}" for node in model.graph):
        return Report()
    return Report(notes=("Nothing was unpadded, because no fused attention has a mask that hides padded tokens.",))
