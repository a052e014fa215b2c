"""Which tokens are needed, and the nodes that read only a few."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.editor import Edit
from ortops._fusion.graph.dims import Dim, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, op_of, operand
from ortops._fusion.graph.shape_rules import slice_bounds
from ortops._fusion.passes.unpadding.layouts import Layout, Place, shape_of
from ortops._fusion.passes.unpadding.tokenwise import cut_axes

END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Tokens:
    """Of each sequence: the real ones, so many from either end, and those that some gathers pick at run time."""

    real: bool = False
    first: int = 0
    last: int = 0
    picks: tuple[ir.Node, ...] = ()

    def __or__(self, other: Tokens) -> Tokens:
        picks = tuple(dict.fromkeys(self.picks + other.picks))
        return Tokens(self.real or other.real, max(self.first, other.first), max(self.last, other.last), picks)


NO_TOKENS, REAL_TOKENS = Tokens(), Tokens(real=True)


class FixedRead(NamedTuple):
    """A `Gather` or a `Slice` at one end of the sequences."""

    tokens: Tokens
    # Its inputs after the first, in a form that does not depend on the length.
    arguments: tuple[object, ...]


def fixed_read(facts: Facts, node: ir.Node, layout: Layout) -> FixedRead | None:
    """What a node reads of its first input, which has this layout."""
    shape, place = shape_of(facts, operand(node)), layout.token
    if shape is None or place is None or not place.is_alone(shape):
        return None
    if op_of(node) == "Gather" and attribute(node, "axis", 0) % len(shape) == place.axis:
        indices, form = facts.sizes(operand(node, 1)), static(facts.shape(operand(node, 1)))
        if not indices or form is None or None in indices:
            return None
        absolute = [i + place.size if isinstance(i, int) and i < 0 else facts.likely(i or 0) for i in indices]
        if found := _from_one_end(absolute, place.size):
            tokens = Tokens(last=-min(found)) if min(found) < 0 else Tokens(first=max(found) + 1)
            return FixedRead(tokens, (np.array(found, np.int64).reshape(form),))
    if op_of(node) == "Slice" and cut_axes(facts, node) == [place.axis]:
        edges = (slice_bounds(facts, node) or {}).get(place.axis)
        found = edges and _from_one_end([facts.likely(edges[0]), facts.likely(edges[1]) - 1], place.size)
        if found and found[0] <= found[1] and (found[0] < 0) == (found[1] < 0):
            tokens = Tokens(last=-found[0]) if found[0] < 0 else Tokens(first=found[1] + 1)
            return FixedRead(tokens, ([found[0]], [found[1] + 1 or END], [place.axis]))
    return None


def _from_one_end(positions: list[Dim], length: Dim) -> tuple[int, ...] | None:
    """As indices from the nearer end."""
    front, back = static(positions), static(position - length for position in positions)
    front = front if front and min(front) >= 0 else None
    back = back if back and max(back) < 0 else None
    return back if front is None or (back and -min(back) <= max(front)) else front


def is_pick(facts: Facts, node: ir.Node, layout: Layout) -> bool:
    """Whether a node gathers whole tokens from its first input, by indices that `picked` can follow."""
    shape, op, (batch, token) = shape_of(facts, operand(node)), op_of(node), layout
    if shape is None or token is None or op not in ("Gather", "GatherND", "GatherElements"):
        return False
    indices, axis = shape_of(facts, operand(node, 1)), attribute(node, "axis", 0) % len(shape)
    if op == "Gather":
        is_flat = (
            batch == Place(axis, batch.size, token.size) and shape[axis] == batch.size * token.size if batch else False
        )
        return token.axis == axis and (token.is_alone(shape) or is_flat)
    is_leading = token == Place(1, shape[1:2][0]) and shape[0] == (batch.size if batch else 1) if shape[1:] else False
    if not is_leading or not indices or (batch and batch.axis):
        return False
    return bool(axis == 1 if op == "GatherElements" else indices[-1] + attribute(node, "batch_dims", 0) == 2)


def picked(g: Edit, node: ir.Node, layout: Layout, places: ir.Value) -> ir.Value:
    """Which of `places` [B, S] a pick reads, in any shape."""
    indices = operand(node, 1)
    if op_of(node) == "GatherND":
        return g.GatherND(places, indices, batch_dims=attribute(node, "batch_dims", 0))
    if op_of(node) == "GatherElements":
        return g.GatherElements(places, g.Flatten(indices, axis=1), axis=1)
    is_flat = layout.batch and layout.token and layout.batch.axis == layout.token.axis
    return g.Gather(g.Reshape(places, [-1]), indices) if is_flat else g.Gather(places, indices, axis=1)
