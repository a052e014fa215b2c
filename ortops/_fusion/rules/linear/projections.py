"""Turns a product into `Linear` nodes, with the scales, biases, reshapes and the activation that follow it.

A result that is cut into pieces, such as query, key and value, gives one node for each, with those columns of the
weight. `blocks` joins them again, so that no piece is ever copied.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.editing.editor import Edit, Editor, NearMissError
from ortops._fusion.graph.dims import Shape, product, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import RESHAPES, label, only_reader, op_of, operand, readers
from ortops._fusion.rules.linear.activations import activation_after
from ortops._fusion.rules.linear.channels import CUTS, Channels, after_tokens, moved, regrouped, results_of
from ortops._fusion.rules.linear.constants import constant, other_operand
from ortops._fusion.rules.linear.layers import Layer, Pending, Weight, optional
from ortops._fusion.rules.linear.products import Product, product_at
from ortops._operators import LINEAR
from ortops._operators.linear import Activation

# A channel is `factor * (input @ weight)[column] + bias`.
_CHANNEL = np.dtype([("column", np.int64), ("factor", np.float64), ("bias", np.float64)])
_MOST_PIECES = 4
# For each shape of the tokens, the earliest tensor that is the input but for reshapes, and its axes of channels.
_Sources = dict[Shape, tuple[ir.Value, int]]


@dataclass(frozen=True)
class _Piece:
    value: ir.Value
    channels: Channels
    # The values from the product's result to this one.
    trail: tuple[ir.Value, ...] = ()

    def then(self, value: ir.Value, channels: Channels) -> _Piece:
        return _Piece(value, channels, (*self.trail, self.value))


def fuse(pending: Pending, editor: Editor, node: ir.Node) -> None:
    if node.outputs[0] in pending.fixed:
        return
    with editor.attempt(LINEAR.name, node) as g:
        if (found := product_at(editor.facts, node)) is not None:
            _write(g, pending, found, Weight(found.weight, label(node)))


def _write(g: Edit, pending: Pending, found: Product, weight: Weight) -> None:
    facts, (depth, columns) = g.facts, found.weight.shape
    start = np.zeros(columns, _CHANNEL)
    start["column"], start["factor"] = np.arange(columns), found.factor
    shape = facts.shape(found.input)
    channels = after_tokens(len(shape[:-1]) if shape else 0, start)
    addend = found.addend
    if addend is not None and (bias := _per_channel(facts, addend, channels)) is not None:
        start["bias"], addend = found.addend_factor * np.ravel(bias), None
    if shape and isinstance(shape[-1], int) and shape[-1] != depth:
        raise NearMissError(f"its input has {shape[-1]} channels and its weight {depth}")
    if not shape or addend is not None:
        inputs = {"input": found.input, **_parts(g, pending, weight, start)}
        result = Layer(LINEAR, inputs, {"depth": depth, "shape": (columns,)}).emit(g)[0]
        if addend is not None:
            result = g.Add(result, addend if found.addend_factor == 1 else g.Mul(addend, found.addend_factor))
        g.replace(found.result, result)
        return

    sources, passed = _sources(facts, found.input, shape, depth)
    whole = _follow(facts, _Piece(found.result, channels), sources)
    for piece in [_follow(facts, piece, sources) for piece in _pieces(facts, whole)] or [whole]:
        array, axes = piece.channels.array, piece.channels.axes
        source, input_axes = sources[_tokens(facts, piece)]
        activation, result, inner = activation_after(facts, piece.value) or (Activation.NONE, piece.value, [])
        output = Layer(
            LINEAR,
            {"input": source, **_parts(g, pending, weight, array.ravel())},
            {
                "depth": depth,
                "input_axes": input_axes,
                "shape": [array.shape[i] for i in axes],
                "activation": activation,
            },
        ).emit(g)[0]
        g.replace(result, g.permute(output, np.argsort((*piece.channels.tokens, *axes)).tolist()))
        g.release([*piece.trail, *inner, *passed[: passed.index(source)]], [source])


def _parts(g: Edit, pending: Pending, weight: Weight, channels: NDArray[Any]) -> dict[str, ir.Value | None]:
    held = pending.hold(weight.with_columns(channels["column"].copy(), channels["factor"].astype(np.float32)))
    return {"weight": held, "bias": optional(g, channels["bias"].astype(np.float32), 0)}


def _sources(facts: Facts, x: ir.Value, shape: Shape, depth: int) -> tuple[_Sources, list[ir.Value]]:
    """The sources of `x`, and all the tensors on the way back to them."""
    sources, passed = {shape[:-1]: (x, 1)}, [x]
    while (node := passed[-1].producer()) is not None and op_of(node) in RESHAPES:
        passed.append(operand(node))
        before = facts.shape(passed[-1]) or ()
        for axes in (2, 1):
            if len(before) >= axes and static(before[-axes:]) and product(before[-axes:]) == depth:
                sources[before[:-axes]] = passed[-1], axes
    return sources, passed


def _tokens(facts: Facts, piece: _Piece) -> Shape:
    shape = facts.shape(piece.value) or ()
    return tuple(shape[axis] for axis in piece.channels.tokens)


def _follow(facts: Facts, piece: _Piece, sources: _Sources) -> _Piece:
    """Go on for as long as one node reads the piece, and the weight or the bias can do that node's work."""
    while (further := _step(facts, piece, sources)) is not None and further.channels.axes:
        piece = further
    return piece


def _step(facts: Facts, piece: _Piece, sources: _Sources) -> _Piece | None:
    node = only_reader(piece.value)
    if node is None:
        return None
    channels = None
    if op_of(node) in ("Add", "Sub", "Mul", "Div"):
        channels = _with_constant(facts, node, piece)
    elif op_of(node) in (*RESHAPES, "Transpose"):
        channels = moved(facts, node.outputs[0], piece.channels)
    if channels is not None:
        return piece.then(node.outputs[0], channels)
    # The first of several reshapes may mix tokens and heads, which a later one takes apart again.
    choices = (_tokens(facts, piece), *sources)
    while node is not None and op_of(node) in RESHAPES:
        if (channels := regrouped(piece.channels, facts.shape(node.outputs[0]) or (), choices)) is not None:
            return piece.then(node.outputs[0], channels)
        piece = piece.then(node.outputs[0], piece.channels)
        node = only_reader(piece.value)
    return None


def _pieces(facts: Facts, whole: _Piece) -> list[_Piece]:
    """The pieces, if nothing else reads the whole and no channel would be computed twice."""
    nodes = readers(whole.value)
    if whole.value.is_graph_output() or any(node.graph is not whole.value.graph for node in nodes):
        return []
    pieces = []
    for value in (value for node in nodes for value in results_of(node)):
        is_cut = op_of(value.producer()) in CUTS
        channels = moved(facts, value, whole.channels) if is_cut else None
        if channels is None or not channels.axes or not channels.array.size:
            return []
        pieces.append(whole.then(value, channels))
    is_disjoint = sum(piece.channels.array.size for piece in pieces) <= whole.channels.array.size
    return pieces if is_disjoint and len(pieces) <= _MOST_PIECES else []


def _per_channel(facts: Facts, value: ir.Value, channels: Channels) -> NDArray[Any] | None:
    """A constant that is the same for all tokens, in the shape of the channels."""
    found, shape = constant(facts, value), channels.array.shape
    if found is None or len(found.shape) > len(shape):
        return None
    if any(size not in (1, own) for size, own in zip(found.shape[::-1], shape[::-1], strict=False)):
        return None
    return np.broadcast_to(found.read().astype(np.float64), shape)


def _with_constant(facts: Facts, node: ir.Node, piece: _Piece) -> Channels | None:
    op, numbers = op_of(node), _per_channel(facts, other_operand(node, piece.value), piece.channels)
    if numbers is None or (op in ("Sub", "Div") and operand(node) is not piece.value):
        return None
    array = piece.channels.array.copy()
    with np.errstate(all="ignore"):
        if op in ("Add", "Sub"):
            array["bias"] += numbers if op == "Add" else -numbers
        else:
            for name in ("factor", "bias"):
                array[name] *= numbers if op == "Mul" else 1 / numbers
        is_finite = all(np.isfinite(array[name].astype(np.float32)).all() for name in ("factor", "bias"))
    return replace(piece.channels, array=array) if is_finite else None
