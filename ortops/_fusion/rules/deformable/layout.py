"""Where the inputs of the sampling come from, before they were cut into levels and had their heads folded in.

Views here have the roles "image" (a batch entry and a head together), "channel", "pixel", "query", "point" and "xy".
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim, Shape, product, quotient
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, op_of, operand
from ortops._fusion.graph.shape_rules import slice_bounds
from ortops._fusion.graph.views import Part, View


@dataclass(frozen=True)
class Source:
    """A tensor from which another, the target, was made by rearranging it and cutting along one role."""

    value: ir.Value
    view: View
    # The target is `gain * value + shift`, from `start` on along the role that is cut.
    start: Dim = 0
    gain: float = 1.0
    shift: float = 0.0
    is_cut: bool = False


def extent(view: View, role: str) -> Dim:
    return product(part.size for axis in view for part in axis if part.role == role)


def regroup(view: View, shape: Shape | None) -> View | None:
    """As `views.regroup`, but one size may go by another name in `shape`: the number of elements ties the two."""
    if shape is None or (found := views.regroup(view, shape)) is not None:
        return None if shape is None else found
    parts = views.in_memory(view)
    for index, part in enumerate(parts):
        before, after = parts[:index], parts[index + 1 :]
        size = quotient(product(shape), product(other.size for other in before + after))
        is_alone = all(other.role != part.role for other in before + after)
        if size and is_alone and not (isinstance(size, int) and isinstance(part.size, int)):
            found = views.regroup(((*before, part._replace(size=size), *after),), shape)
            if found is not None:
                return found
    return None


def forward(facts: Facts, node: ir.Node, view: View) -> View | None:
    if op_of(node) == "Transpose":
        return views.forward(facts, node, view)
    return regroup(view, facts.shape(node.outputs[0])) if views.moves_elements(facts, node) else None


def trace(facts: Facts, value: ir.Value, view: View, role: str, scaled: bool = False) -> list[Source]:
    """`value` and each tensor before it, through rearrangements, cuts along `role` and, if `scaled`, `a * x + b`."""
    sources = [Source(value, view)]
    while (node := sources[-1].value.producer()) is not None:
        source, earlier = sources[-1], None
        if op_of(node) == "Transpose":
            earlier = _moved(source, node, views.backward(facts, node, source.view))
        elif views.moves_elements(facts, node):
            earlier = _moved(source, node, regroup(source.view, facts.shape(operand(node))))
        elif op_of(node) in ("Slice", "Split", "Gather"):
            earlier = _uncut(facts, source, node, role)
        elif scaled and op_of(node) in ("Add", "Sub", "Mul"):
            earlier = _unscaled(facts, source, node)
        if earlier is None:
            break
        sources.append(earlier)
    return sources


def _moved(source: Source, node: ir.Node, view: View | None) -> Source | None:
    return None if view is None else replace(source, value=operand(node), view=view)


def _uncut(facts: Facts, source: Source, node: ir.Node, role: str) -> Source | None:
    shape = facts.shape(operand(node))
    cut = _cut(facts, source.value, node, shape) if shape else None
    if shape is None or cut is None:
        return None
    axis, start = cut
    view = list(source.view)
    if len(view) < len(shape):
        view.insert(axis, ())
    # The axis has to be the outermost digit of the role, for the piece to be one run of it.
    total, parts = extent(source.view, role), views.in_memory((view[axis],))
    part = parts[0] if parts else Part(role, 1, total)
    if len(parts) > 1 or part.role != role or part.size * part.stride != total:
        return None
    view[axis] = () if shape[axis] == 1 else (part._replace(size=shape[axis]),)
    return replace(source, value=operand(node), view=tuple(view), start=source.start + start * part.stride, is_cut=True)


def _cut(facts: Facts, piece: ir.Value, node: ir.Node, shape: Shape) -> tuple[int, Dim] | None:
    """The axis along which `node` takes `piece`, and where on it the piece starts."""
    if op_of(node) == "Slice":
        if not (by_axis := slice_bounds(facts, node)):
            return None
        (axis, bounds), *others = by_axis.items()
        return None if others or bounds is None else (axis, bounds[0])
    axis = attribute(node, "axis", 0) % len(shape)
    if op_of(node) == "Split":
        before = [facts.shape(value) for value in node.outputs[: piece.index()]]
        return None if None in before else (axis, sum(sizes[axis] for sizes in before if sizes))
    index = facts.constant(operand(node, 1))
    if index is None or index.size != 1 or index.ndim > 1:
        return None
    return axis, int(index.item()) + (shape[axis] if index.item() < 0 else 0)


def _unscaled(facts: Facts, source: Source, node: ir.Node) -> Source | None:
    for index in (0, 1):
        value, number = operand(node, index), facts.scalar(operand(node, 1 - index))
        if number is None or facts.shape(value) != facts.shape(source.value):
            continue
        gain, shift = {"Mul": (number, 0.0), "Add": (1.0, number), "Sub": (-1.0, number) if index else (1.0, -number)}[
            op_of(node)
        ]
        return replace(source, value=value, gain=source.gain * gain, shift=source.gain * shift + source.shift)
    return None


def count_heads(traces: Sequence[Sequence[Source]]) -> int:
    """How many heads the graph folded into the batch. One head and a larger batch is always right, but needs copies."""
    candidates = (
        part.size
        for source in itertools.chain(*traces)
        for before, part in itertools.pairwise(views.in_memory(source.view))
        if before.role in ("pixel", "query") and (part.role, part.stride) == ("image", 1)
    )
    for heads in candidates:
        if isinstance(heads, int) and all(any(with_heads(s.view, heads) for s in trace) for trace in traces):
            return heads
    return 1


def with_heads(view: View, heads: int) -> View | None:
    """The view with "batch" and "head" in place of "image"."""

    def split(part: Part) -> Iterator[Part | None]:
        if part.role != "image":
            yield part
        elif (stride := quotient(part.stride, heads)) is not None:
            yield Part("batch", part.size, stride)
        elif quotient(heads, part.size * part.stride) is not None:
            yield part._replace(role="head")
        elif (inner := quotient(heads, part.stride)) is not None and (outer := quotient(part.size, inner)) is not None:
            yield from (Part("batch", outer), Part("head", inner, part.stride))
        else:
            yield None

    axes = [[piece for part in axis for piece in split(part)] for axis in view]
    return None if any(None in axis for axis in axes) else tuple(tuple(filter(None, axis)) for axis in axes)


def is_in_order(view: View, roles: Sequence[str]) -> bool:
    """Whether a `Reshape` is all that it takes to have one axis for each role."""
    present = [part.role for part in views.in_memory(view)]
    return present == [role for role in roles if role in present]
