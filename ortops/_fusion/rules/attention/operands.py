"""Finds the tensors that an `Attention` node can read and write directly, past scales, transposes and repeats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortops._fusion.editing.arranging import arrange
from ortops._fusion.editing.editor import Edit
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim, quotient
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.idioms import constant_scale
from ortops._fusion.graph.nodes import only_reader, operand
from ortops._fusion.graph.views import View
from ortops._fusion.masks.terms import BATCH, HEAD, WIDTH

# The operators that touch every element, and what the report calls them.
_COPIES = {
    "Transpose": "transposes",
    "Expand": "repeated heads",
    "Tile": "repeated heads",
    "Mul": "scale",
    "Div": "scale",
}


@dataclass(frozen=True)
class Candidate:
    """One tensor on the way to or from an operand, and what lies between the two."""

    value: ir.Value
    view: View
    scale: float = 1.0
    # The `_COPIES` on the way.
    passed: tuple[str, ...] = ()
    trail: tuple[ir.Value, ...] = ()

    def then(self, node: ir.Node, value: ir.Value, view: View, scale: float = 1.0) -> Candidate:
        copies = (_COPIES[node.op_type],) if node.op_type in _COPIES else ()
        return Candidate(value, view, self.scale * scale, self.passed + copies, (*self.trail, self.value))


def upstream(facts: Facts, value: ir.Value, view: View, through_scales: bool) -> list[Candidate]:
    candidates = [Candidate(value, view)]
    while (node := candidates[-1].value.producer()) is not None and node.inputs:
        scaled = constant_scale(facts, node) if through_scales else None
        source, factor = scaled or (operand(node), 1.0)
        view = candidates[-1].view
        before = views.before_broadcast(view, facts.shape(source)) if scaled else views.backward(facts, node, view)
        if before is None:
            break
        candidates.append(candidates[-1].then(node, source, before, factor))
    return candidates


def downstream(facts: Facts, value: ir.Value, view: View) -> list[Candidate]:
    candidates = [Candidate(value, view)]
    while (node := only_reader(candidates[-1].value)) is not None and node.inputs[0] is candidates[-1].value:
        if (after := views.forward(facts, node, candidates[-1].view)) is None:
            break
        candidates.append(candidates[-1].then(node, node.outputs[0], after))
    return candidates


def key_heads(candidate: Candidate, heads: Dim) -> Dim | None:
    """How many heads a key or a value has, if each serves a run of neighbouring query heads."""
    parts = [part for part in views.in_memory(candidate.view) if part.role == HEAD]
    if len(parts) > 1:
        return None
    if not parts or views.is_whole(candidate.view, HEAD, heads):
        return heads if parts else 1
    return parts[0].size if quotient(heads, parts[0].size) == parts[0].stride else None


def is_usable(candidate: Candidate, sizes: Mapping[str, Dim], is_shared: bool = False) -> bool:
    """Whether a mere `Reshape` gives each role one axis. Keys and values may be shared by heads and by the batch."""
    roles = [part.role for part in views.in_memory(candidate.view)]
    if len(set(roles)) < len(roles) or not sizes.keys() >= set(roles):
        return False
    if is_shared and key_heads(candidate, sizes[HEAD]) is None:
        return False
    free = ((HEAD,) if BATCH in roles else (HEAD, BATCH)) if is_shared else ()
    return all(views.is_whole(candidate.view, role, size) for role, size in sizes.items() if role not in free)


def _is_direct(view: View) -> bool:
    """Whether a tensor already has four axes and one for each role."""
    return len(view) == 4 and sum(map(bool, view)) == sum(map(len, view)) == len(views.roles_of(view))


def merit(candidate: Candidate) -> tuple[int, ...]:
    """The kernel is fast when the width is last. After that, fewer copies are better, and then fewer new nodes."""
    roles = [part.role for part in views.in_memory(candidate.view)]
    return WIDTH not in roles[:-1], len(candidate.passed), _is_direct(candidate.view), -len(candidate.trail)


def axes(candidate: Candidate, roles: Sequence[str]) -> list[tuple[str, Dim]]:
    """The roles and sizes of a usable tensor as rank 4, in the order of its memory."""
    parts = views.in_memory(candidate.view)
    absent = [role for role in roles if all(part.role != role for part in parts)]
    if _is_direct(candidate.view):
        spare = iter(absent)
        layout = [(axis[0].role, axis[0].size) if axis else (next(spare), 1) for axis in candidate.view]
        if layout[-1][0] == WIDTH or WIDTH in absent:
            return layout
    return [*((role, 1) for role in absent), *((part.role, part.size) for part in parts)]


def as_input(
    g: Edit, candidate: Candidate, roles: Sequence[str], near: Sequence[ir.Value]
) -> tuple[ir.Value, tuple[int, ...]]:
    """A usable tensor at rank 4, and the `Transpose` that would take it to `roles`."""
    order, shape = zip(*axes(candidate, roles), strict=True)
    g.release(candidate.trail, [candidate.value])
    return g.reshape(candidate.value, shape, near), tuple(order.index(role) for role in roles)


def made_usable(g: Edit, candidate: Candidate, sizes: Mapping[str, Dim], near: Sequence[ir.Value]) -> Candidate:
    """A copy with every role in full, for a tensor that the kernel cannot read in place."""
    value = arrange(g, candidate.value, candidate.view, sizes, near, full="".join(sizes))
    return replace(candidate, value=value, view=views.named(sizes, g.facts.shape(value) or ()))
