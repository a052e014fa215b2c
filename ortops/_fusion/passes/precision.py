"""The pass of `--precision`. Each stage tries its rules at every node, and builds on the nodes of those before it."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortops._fusion.editing.editor import Editor, Rules
from ortops._fusion.editing.report import Fused, Report
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import is_used, label, op_of
from ortops._fusion.rules.linear import blocks, embeddings, layouts, norms, projections, rotary
from ortops._fusion.rules.linear.constants import fixed_values
from ortops._fusion.rules.linear.layers import WITH_WEIGHTS, Layer, Pending, layer_of, op_name
from ortops._fusion.rules.linear.products import PRODUCTS
from ortops._fusion.rules.linear.storing import Store
from ortops._fusion.rules.linear.widening import widen
from ortops._operators import ATTENTION, LINEAR, NORM, ROTARY, UNPADDED_ATTENTION
from ortops._operators.linear import Activation
from ortops._operators.norm import NormKind
from ortops._operators.signature import DOMAIN
from ortops._operators.weights import STORED_TYPES
from ortops._options import Options, Precision, recorded_options

_ATTENTIONS = (ATTENTION, UNPADDED_ATTENTION)
_LAYERS = (*WITH_WEIGHTS, NORM, ROTARY)
_ACTIVATIONS = {
    Activation.RELU: "ReLU",
    Activation.GELU: "GELU",
    Activation.GELU_TANH: "tanh GELU",
    Activation.SILU: "SiLU",
    Activation.QUICK_GELU: "quick GELU",
    Activation.TANH: "tanh",
}
_NORMS = {NormKind.LAYER: "layer norm", NormKind.RMS: "RMS norm"}


def apply_precision(model: ir.Model, options: Options) -> Report:
    precision = options.after(recorded_options(model.metadata_props)).precision
    if options.precision is None or precision is None:
        return Report()
    report = _inline_layers(model)
    if precision != options.precision:
        report += Report(notes=(f"The file stays in {precision}, because digits that were rounded away are gone.",))
    earlier = set(model.graph.all_nodes())
    layouts.bypass_copies(model)
    if widen(model, fixed_values(model.graph)):
        layouts.bypass_copies(model)
    pending = Pending(fixed_values(model.graph))
    for rules in _stages(pending):
        if any(op_of(node) in rules for node in model.graph.all_nodes()):
            report += Report(near_misses=Editor(model).apply(rules).near_misses)
    store = Store(model, pending, precision)
    store.fill()
    _set_attention(model, precision)
    facts = Facts(model)
    new = {node: layer for node in model.graph.all_nodes() if (layer := layer_of(node, *_LAYERS)) is not None}
    for value in (value for node in new for value in node.outputs if is_used(value)):
        facts.declare(value)
    fused = [
        _describe(node, layer, store) for node, layer in new.items() if node in store.written or node not in earlier
    ]
    return report + Report(tuple(fused), notes=_exceptions(store))


def _stages(pending: Pending) -> tuple[Rules, ...]:
    return (
        {
            **dict.fromkeys(norms.ANCHORS, (partial(norms.fuse, pending),)),
            **dict.fromkeys(rotary.ANCHORS, (partial(rotary.fuse, pending),)),
            "RotaryEmbedding": (rotary.fuse_standard,),
        },
        {
            **dict.fromkeys(PRODUCTS, (partial(projections.fuse, pending),)),
            "Gather": (partial(embeddings.fuse, pending),),
        },
        {
            op_name(NORM): (layouts.norm_before_transposing,),
            op_name(ROTARY): (layouts.rotate_before_transposing,),
            **dict.fromkeys(map(op_name, _ATTENTIONS), (layouts.read_in_place,)),
            op_name(LINEAR): (partial(blocks.join_feed_forward, pending),),
        },
        {"Add": (blocks.join_residual,)},
        {op_name(LINEAR): (partial(blocks.join_query_key_value, pending),)},
        {op_name(NORM): (blocks.join_sum_to_norm, blocks.join_norm_to_reader)},
        {op_name(NORM): (blocks.join_norm_to_writer,)},
    )


def _inline_layers(model: ir.Model) -> Report:
    """Inside a local function, a weight is an argument like any other."""
    foreign = [function for function in model.functions.values() if function.domain != DOMAIN]
    if not any(op_of(node) in PRODUCTS for function in foreign for node in function.all_nodes()):
        return Report()
    InlinePass(lambda function: function.domain != DOMAIN)(model)
    return Report(notes=("Inlined the local functions, to reach the weights of their layers.",))


def _set_attention(model: ir.Model, precision: Precision) -> None:
    def rule(editor: Editor, node: ir.Node) -> None:
        layer = layer_of(node, *_ATTENTIONS)
        if layer is not None and layer.attributes.get("precision", wanted) != wanted:
            with editor.attempt(layer.signature.name, node) as g:
                layer.changed({}, precision=wanted).replace(g, node.outputs)

    wanted = int(STORED_TYPES[precision])
    Editor(model).apply(dict.fromkeys(map(op_name, _ATTENTIONS), (rule,)))


def _describe(node: ir.Node, layer: Layer, store: Store) -> Fused:
    at, precision = store.written.get(node, (node.outputs[0].name or label(node), ""))
    given = layer.attributes
    norm = _NORMS.get(given.get("norm", 0), "")
    is_first = given.get("norm_first", "query_shape" in given)
    parts = (
        precision,
        norm if is_first else "",
        _ACTIVATIONS.get(given.get("activation", 0), ""),
        "" if layer.inputs.get("residual") is None else "residual",
        "" if is_first else norm,
        "interleaved" if given.get("interleaved") else "",
    )
    return Fused(layer.signature.name, at, tuple(filter(None, parts)))


def _exceptions(store: Store) -> tuple[str, ...]:
    return tuple(
        f"Kept in {precision}, because {reason}: {', '.join(names)}."
        if reason
        else f"Kept {len(names)} nodes in {precision}, because their weights were quantized already."
        for (precision, reason), names in store.kept.items()
    )
