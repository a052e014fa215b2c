"""Joins our nodes with each other and with the residual, so that what lies between them never reaches memory."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ortops._fusion.editing.editor import Editor
from ortops._fusion.graph.nodes import is_used, only_reader, op_of, operand, operands, readers
from ortops._fusion.rules.linear.constants import other_operand
from ortops._fusion.rules.linear.layers import Layer, Pending, layer_of
from ortops._operators import EMBEDDING, FEED_FORWARD, GATED_FEED_FORWARD, LINEAR, NORM, QUERY_KEY_VALUE

_BLOCKS = (LINEAR, FEED_FORWARD, GATED_FEED_FORWARD)


def _bare(pending: Pending, node: ir.Node | None) -> Layer | None:
    """A `Linear` of this pass that reads one axis and has neither a residual nor a norm."""
    layer = layer_of(node, LINEAR)
    if layer is None or layer.inputs["weight"] not in pending.weights or layer.inputs["residual"] is not None:
        return None
    return layer if layer.attributes["input_axes"] == 1 and not layer.attributes["norm"] else None


def _joined(pending: Pending, layers: dict[str, Layer]) -> dict[str, Any] | None:
    """The inputs of one node with all these products. Its weights have one type, which for quantized ones is int8."""
    if len({pending.weights[layer.inputs["weight"]].matrix.is_quantized for layer in layers.values()}) > 1:
        return None
    parts = {f"{name}_{part}": layer.inputs[part] for name, layer in layers.items() for part in ("weight", "bias")}
    return {"input": next(iter(layers.values())).inputs["input"], **parts}


def join_feed_forward(pending: Pending, editor: Editor, node: ir.Node) -> None:
    """From the block's last product."""
    down, middle = _bare(pending, node), operand(node)
    producer = middle.producer()
    if down is None or producer is None or down.attributes["activation"] or only_reader(middle) is not node:
        return
    sides = operands(producer) if op_of(producer) == "Mul" else [middle]
    found = [_bare(pending, side.producer()) for side in sides if side is middle or only_reader(side) is producer]
    first = sorted(filter(None, found), key=lambda layer: not layer.attributes["activation"])
    if [bool(layer.attributes["activation"]) for layer in first] != [True, False][: len(sides)]:
        return
    hidden, width = down.attributes["depth"], down.attributes["shape"]
    if len(width) > 1 or any(tuple(layer.attributes["shape"]) != (hidden,) for layer in first):
        return
    inputs = _joined(pending, dict(zip(("gate", "up", "down")[-len(first) - 1 :], (*first, down), strict=True)))
    if inputs is None or first[0].inputs["input"] is not first[-1].inputs["input"]:
        return
    signature = GATED_FEED_FORWARD if len(first) == 2 else FEED_FORWARD
    attributes = {name: first[0].attributes[name] for name in ("depth", "activation")}
    with editor.attempt(signature.name, node) as g:
        block = Layer(signature, inputs, {**attributes, "hidden": hidden, "width": width[0]})
        block.replace(g, node.outputs, [middle, *sides])


def join_query_key_value(pending: Pending, editor: Editor, node: ir.Node) -> None:
    """Any three products of one input, which is then normalised and quantized once."""
    siblings = {
        reader: layer
        for reader in readers(operand(node))
        if reader.graph is node.graph and is_used(reader.outputs[0]) and (layer := _bare(pending, reader)) is not None
        if not layer.attributes["activation"]
    }
    if node not in siblings or len(siblings) < len(QUERY_KEY_VALUE.outputs):
        return
    nodes = dict(zip(QUERY_KEY_VALUE.outputs, dict.fromkeys((node, *siblings)), strict=False))
    inputs = _joined(pending, {name: siblings[one] for name, one in nodes.items()})
    if inputs is not None:
        shapes = {f"{name}_shape": siblings[one].attributes["shape"] for name, one in nodes.items()}
        with editor.attempt(QUERY_KEY_VALUE.name, node) as g:
            layer = Layer(QUERY_KEY_VALUE, inputs, {"depth": siblings[node].attributes["depth"], **shapes})
            layer.replace(g, [one.outputs[0] for one in nodes.values()])


def join_residual(editor: Editor, add: ir.Node) -> None:
    """Only where it is proven that the sum has the layer's own shape, since a residual cannot widen the result."""
    for value in operands(add):
        layer = layer_of(value.producer(), *_BLOCKS, EMBEDDING)
        if layer is None or only_reader(value) is not add or not _keeps_shape(editor, add, value):
            continue
        is_last = not layer.attributes.get("norm") or layer.attributes["norm_first"]
        if is_last and layer.inputs["residual"] is None:
            with editor.attempt(layer.signature.name, add) as g:
                layer.changed({"residual": other_operand(add, value)}).replace(g, add.outputs, [value])
            return


def _keeps_shape(editor: Editor, add: ir.Node, value: ir.Value) -> bool:
    shape = editor.facts.shape(value)
    return add.inputs[0] is not add.inputs[1] and shape is not None and shape == editor.facts.shape(add.outputs[0])


def _plain_norm(node: ir.Node) -> tuple[Layer, dict[str, Any], dict[str, Any]] | None:
    """A `Norm` without a residual, and the inputs and attributes that give it to another node."""
    norm = layer_of(node, NORM)
    if norm is None or norm.inputs["residual"] is not None or any(map(is_used, node.outputs[1:])):
        return None
    return norm, {n: norm.inputs[n] for n in ("gain", "shift")}, {n: norm.attributes[n] for n in ("norm", "epsilon")}


def join_norm_to_reader(editor: Editor, node: ir.Node) -> None:
    value, found = node.outputs[0], _plain_norm(node)
    reader = only_reader(value)
    layer = layer_of(reader, *_BLOCKS, QUERY_KEY_VALUE)
    if found is None or reader is None or layer is None or layer.attributes["norm"]:
        return
    if [name for name, given in layer.inputs.items() if given is value] != ["input"]:
        return
    _, inputs, attributes = found
    if layer.attributes.get("input_axes", 1) == 1:
        side = {} if layer.signature is QUERY_KEY_VALUE else {"norm_first": 1}
        with editor.attempt(layer.signature.name, reader) as g:
            layer.changed({"input": operand(node), **inputs}, **attributes, **side).replace(g, reader.outputs, [value])


def join_norm_to_writer(editor: Editor, node: ir.Node) -> None:
    value, found = operand(node), _plain_norm(node)
    layer = layer_of(value.producer(), *_BLOCKS)
    if found is None or layer is None or only_reader(value) is not node or layer.attributes["norm"]:
        return
    _, inputs, attributes = found
    if len(layer.attributes.get("shape", [0])) == 1:
        with editor.attempt(layer.signature.name, node) as g:
            layer.changed(inputs, **attributes, norm_first=0).replace(g, node.outputs[:1], [value])


def join_sum_to_norm(editor: Editor, node: ir.Node) -> None:
    """A sum that no layer could take as its residual."""
    value, found = operand(node), _plain_norm(node)
    add = value.producer()
    if found is None or add is None or op_of(add) != "Add" or add.graph is not node.graph:
        return
    if wide := [x for x in operands(add) if _keeps_shape(editor, add, x)]:
        results = node.outputs[:1] if only_reader(value) is node else [node.outputs[0], value]
        inputs = {"input": wide[0], "residual": other_operand(add, wide[0])}
        with editor.attempt(NORM.name, add) as g:
            found[0].changed(inputs, wanted=2 ** len(results) - 1).replace(g, results, [value])
