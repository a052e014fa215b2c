"""Writes the node, and takes into it the softmax of the weights and the arithmetic that places the points.

ONNX Runtime is slow at broadcasts whose inner axis is an (x, y) pair, so these cost as much as the sampling itself.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.arranging import arrange
from ortops._fusion.editing.editor import Edit, Editor, NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim, product, typical
from ortops._fusion.graph.nodes import FLOATS, RESHAPES, attribute, op_of, operand, operands, readers
from ortops._fusion.graph.views import View
from ortops._fusion.rules.deformable import layout
from ortops._operators.bodies import attributes_of, why_library_is_needed
from ortops._operators.deformable_attention import DEFORMABLE_ATTENTION

OPERATOR = DEFORMABLE_ATTENTION.name
_ROLES = ("batch", "query", "head", "point", "xy")
_FLOAT32 = ir.DataType.FLOAT
_SOFTMAX_HAS_ONE_AXIS_SINCE = 13


class Sampling(NamedTuple):
    """The node's first six inputs, in order, and what is still to be applied to the locations."""

    value: ir.Value
    spatial_shapes: ir.Value
    level_start_index: ir.Value
    level_of_point: ir.Value
    locations: ir.Value
    weights: ir.Value
    scale: float = 1.0
    origin: float = 0.0
    is_discrete: bool = False


def improve_our_node(editor: Editor, node: ir.Node) -> None:
    """For a node that an export wrote. A backward node that shares its inputs counts as another use of them."""
    inputs, attributes = operands(node), attributes_of(node)
    if len(inputs) != len(DEFORMABLE_ATTENTION.inputs) or why_library_is_needed(node):
        return
    if attributes["softmax_weights"] or [editor.facts.scalar(value) for value in inputs[6:]] != [1, 0]:
        return
    with editor.attempt(OPERATOR, node) as g:
        output = emit(g, Sampling._make((*inputs[:6], 1.0, 0.0, bool(attributes["discrete"]))), {node})
        if g.absorbed:
            g.replace(node.outputs[0], output)


def emit(g: Edit, sampling: Sampling, replaced: Collection[ir.Node]) -> ir.Value:
    """Write the node. What only the nodes in `replaced` read is free to be absorbed."""
    dtype = g.facts.dtype(sampling.value)
    if dtype is not None and dtype not in FLOATS:
        raise NearMissError(f"its values are {dtype.name.lower()}")
    gone = {*replaced, *g.nodes}
    logits = _logits(g, sampling.weights, gone)
    locations, scale, origin = _offsets(g, sampling, gone)

    def accepted(value: ir.Value) -> ir.Value:
        return value if g.facts.dtype(value) == dtype else g.cast(value, _FLOAT32)

    values = (*sampling[:4], accepted(locations), accepted(logits or sampling.weights), scale, origin)
    inputs = dict(zip(DEFORMABLE_ATTENTION.inputs, values, strict=True))
    output: ir.Value = DEFORMABLE_ATTENTION.emit(
        g, inputs, discrete=sampling.is_discrete, softmax_weights=logits is not None
    )[0]
    return output


def _producer(value: ir.Value, gone: set[ir.Node]) -> ir.Node | None:
    """The node that makes `value`, if only nodes in `gone` need it. It then joins them."""
    node = value.producer()
    if node is None or value.is_graph_output() or not gone.issuperset(readers(value)):
        return None
    gone.add(node)
    return node


def _keeps_elements(g: Edit, node: ir.Node) -> bool:
    return op_of(node) in RESHAPES or views.is_float_cast(g.facts, node)


def _logits(g: Edit, weights: ir.Value, gone: set[ir.Node]) -> ir.Value | None:
    """The input of a softmax over all points of a head that gives `weights`, in their shape."""
    shape, chain = g.facts.shape(weights), [weights]
    while (node := _producer(chain[-1], gone)) is not None and _keeps_elements(g, node):
        chain.append(operand(node))
    rows = g.facts.shape(chain[-1])
    if node is None or op_of(node) != "Softmax" or not shape or not rows:
        return None
    flattens = g.facts.opset(node) < _SOFTMAX_HAS_ONE_AXIS_SINCE
    first, *rest = rows[attribute(node, "axis", 1 if flattens else -1) :]
    if first * product(rest) != shape[-1] or not (flattens or first == shape[-1]):
        return None
    try:
        logits = g.reshape(operand(node), shape)
    except NearMissError:
        return None
    g.release(chain, [operand(node)])
    g.absorbed.append("softmax")
    return logits


class _Factor(NamedTuple):
    """A tensor that multiplies or divides the offsets, or is added to them, by broadcasting."""

    op: str
    value: ir.Value
    view: View


def _offsets(g: Edit, sampling: Sampling, gone: set[ir.Node]) -> tuple[ir.Value, ir.Value | None, ir.Value | None]:
    """`sampling_locations`, `location_scale` and `location_origin`."""
    scale = None if sampling.scale == 1 else g.value(sampling.scale)
    origin = None if sampling.origin == 0 else g.value(sampling.origin)
    shape = g.facts.shape(sampling.locations)
    # Arithmetic that rounds differently would now and then move a discrete point to another pixel.
    if sampling.is_discrete or shape is None or len(shape) != len(_ROLES):
        return sampling.locations, scale, origin
    sizes = dict(zip(_ROLES, shape, strict=True))
    chain, view, factors = _peel(g, sampling.locations, views.named(_ROLES, shape), gone)
    if not factors:
        return sampling.locations, scale, origin
    try:
        offsets = g.reshape(chain[-1], [layout.extent(view, role) for role in _ROLES])
        spread = [(factor.op, _spread(g, factor, sizes)) for factor in factors]
    except NearMissError:
        return sampling.locations, scale, origin
    gains = [] if scale is None else [scale]
    for op, value in spread:
        if op in ("Mul", "Div"):
            gains.append(value)
        else:
            term = _multiplied(g, [value, *gains])
            origin = term if origin is None else g.Add(origin, term)
    g.release(chain[:-1], chain[-1:])
    g.absorbed.append("offsets")
    return offsets, _multiplied(g, gains) if gains else None, origin


def _peel(g: Edit, value: ir.Value, view: View, gone: set[ir.Node]) -> tuple[list[ir.Value], View, list[_Factor]]:
    """The tensors from `value` back to the raw offsets, the view of those, and what was applied, the last first."""
    chain, factors = [value], []
    found = [value], view
    while (node := _producer(chain[-1], gone)) is not None:
        if _keeps_elements(g, node) and (seen := layout.regroup(view, g.facts.shape(operand(node)))) is not None:
            chain.append(operand(node))
            view = seen
        elif op_of(node) in ("Add", "Sub", "Mul", "Div") and (step := _broadcast_step(g, node, view)) is not None:
            main, view, factor = step
            chain.append(main)
            factors.append(factor)
            found = chain[:], view
        else:
            break
        # A tensor in another layout is a layer's output, and what is added to it is that layer's bias.
        if len(view) < len(_ROLES) - 1:
            break
    return *found, factors


def _broadcast_step(g: Edit, node: ir.Node, view: View) -> tuple[ir.Value, View, _Factor] | None:
    """The operand of full size with its view, and the smaller one."""
    pair = [(value, views.before_broadcast(view, g.facts.shape(value))) for value in operands(node)]
    for (main, main_view), (other, other_view) in (pair, pair[::-1])[: 2 if op_of(node) in ("Add", "Mul") else 1]:
        if main_view is None or other_view is None:
            return None
        is_full = [all(views.is_whole(v, r, layout.extent(view, r)) for r in _ROLES) for v in (main_view, other_view)]
        if is_full == [True, False]:
            return main, main_view, _Factor(op_of(node), other, other_view)
    return None


def _spread(g: Edit, factor: _Factor, sizes: dict[str, Dim]) -> ir.Value:
    """The factor as float32 to multiply by or add, with five axes that are each whole or 1. Layers share it."""
    op, value, view = factor
    while (node := value.producer()) is not None and op_of(node) in RESHAPES:
        if (seen := views.regroup(view, g.facts.shape(operand(node)))) is None:
            break
        value, view = operand(node), seen

    def build() -> ir.Value:
        small = g.cast(value, _FLOAT32)
        small = g.Div(1.0, small) if op == "Div" else g.Neg(small) if op == "Sub" else small
        return folded(g, arrange(g, small, view, sizes))

    return g.once(("spread", op, value, view, *sizes.values()), build)


def _multiplied(g: Edit, values: list[ir.Value]) -> ir.Value:
    """The product, from the smallest tensors up."""
    result, *others = sorted(values, key=lambda value: typical(product(g.facts.shape(value) or ())))
    for other in others:
        result = folded(g, g.Mul(result, other))
    return result


def folded(g: Edit, value: ir.Value) -> ir.Value:
    """`value`, as a constant if it is a small one."""
    array = g.facts.constant(value)
    return value if array is None else g.constant(np.array(array))
