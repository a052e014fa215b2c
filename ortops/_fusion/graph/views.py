"""Follows the meaning of axes through `Reshape`, `Transpose`, `Expand` and their kin, in either direction.

A rule names the axes of one tensor by roles, such as "head". A view of a related tensor then says which parts of which
roles make up each of its axes. How the graph got from one to the other no longer matters.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from ortops._fusion.graph.dims import Dim, Shape, product, quotient
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import FLOATS, RESHAPES, op_of, operand
from ortops._fusion.graph.shape_rules import permutation


class Part(NamedTuple):
    """One digit of an index: it is `(index of role // stride) % size`."""

    role: str
    size: Dim
    stride: Dim = 1


# For each axis, its parts from the outermost. An axis of size 1 has none.
View: TypeAlias = tuple[tuple[Part, ...], ...]


def named(roles: Iterable[str], shape: Iterable[Dim]) -> View:
    """The view that gives each axis a role of its own."""
    return tuple(() if size == 1 else (Part(role, size),) for role, size in zip(roles, shape, strict=True))


def roles_of(view: View) -> frozenset[str]:
    return frozenset(part.role for axis in view for part in axis)


def in_memory(view: View) -> list[Part]:
    """All parts from the outermost, with neighbours joined where they continue each other."""
    parts: list[Part] = []
    for part in (part for axis in view for part in axis):
        if parts and parts[-1].role == part.role and parts[-1].stride == part.size * part.stride:
            parts[-1] = Part(part.role, parts[-1].size * part.size, part.stride)
        else:
            parts.append(part)
    return parts


def regroup(view: View, shape: Shape | None) -> View | None:
    """The view after a `Reshape` to `shape`, if the new axes can be shown to consist of whole parts."""
    if shape is None:
        return None
    waiting = in_memory(view)[::-1]
    axes = []
    for size in shape:
        parts = []
        while size != 1:
            if not waiting:
                return None
            part = waiting.pop()
            if (rest := quotient(size, part.size)) is not None and rest != 0:
                parts.append(part)
                size = rest
            elif (inner := quotient(part.size, size)) is not None:
                parts.append(Part(part.role, size, part.stride * inner))
                waiting.append(Part(part.role, inner, part.stride))
                size = 1
            else:
                return None
        axes.append(tuple(parts))
    return None if waiting else tuple(axes)


def before_broadcast(view: View, shape: Shape | None) -> View | None:
    """The view of a tensor of `shape` that is broadcast to one seen as `view`."""
    if shape is None or len(shape) > len(view):
        return None
    axes: list[tuple[Part, ...]] = []
    for parts, size in zip(view[len(view) - len(shape) :], shape, strict=True):
        if size == 1 or size == product(part.size for part in parts):
            axes.append(() if size == 1 else parts)
        elif len(parts) == 1:
            # It is the same size, or 1 and then broadcast.
            axes.append((parts[0]._replace(size=size),))
        elif (renamed := _with_other_symbol(parts, size)) is not None:
            axes.append(renamed)
        else:
            return None
    return tuple(axes)


def _with_other_symbol(parts: tuple[Part, ...], size: Dim) -> tuple[Part, ...] | None:
    """For one dynamic part among fixed ones that divide `size`. That cannot be 1, so it is the whole axis."""
    fixed = [part.size for part in parts if isinstance(part.size, int)]
    rest = quotient(size, product(fixed)) if len(fixed) == len(parts) - 1 else None
    return None if rest is None else tuple(p if isinstance(p.size, int) else p._replace(size=rest) for p in parts)


def moves_elements(facts: Facts, node: ir.Node | None) -> bool:
    """Whether a node only rearranges its first input."""
    if node is not None and op_of(node) in ("Cast", "CastLike"):
        return facts.dtype(operand(node)) is not None and facts.dtype(operand(node)) == facts.dtype(node.outputs[0])
    return op_of(node) in RESHAPES or op_of(node) == "Transpose"


def is_float_cast(facts: Facts, node: ir.Node) -> bool:
    """Whether a node at most rounds its first input."""
    if op_of(node) not in ("Cast", "CastLike"):
        return False
    return {facts.dtype(operand(node)), facts.dtype(node.outputs[0])} <= {*FLOATS, ir.DataType.DOUBLE}


def backward(facts: Facts, node: ir.Node, view: View) -> View | None:
    """The view of the first input of a node that rearranges or repeats it, given that of its output."""
    op, shape = op_of(node), facts.shape(operand(node)) if node.inputs and node.inputs[0] else None
    if shape is None:
        return None
    if op == "Transpose":
        perm = permutation(node, len(view))
        return tuple(view[perm.index(axis)] for axis in range(len(view)))
    if op == "Expand":
        return before_broadcast(view, shape)
    if op == "Tile":
        axes = []
        for parts, size in zip(view, shape, strict=True):
            copies = quotient(product(part.size for part in parts), size)
            split = None if copies is None else regroup((parts,), (copies, size))
            if split is None:
                return None
            axes.append(split[1])
        return tuple(axes)
    return regroup(view, shape) if moves_elements(facts, node) else None


def forward(facts: Facts, node: ir.Node, view: View) -> View | None:
    """The view of the output of a node that rearranges its first input, given that of the input."""
    if op_of(node) == "Transpose":
        return tuple(view[axis] for axis in permutation(node, len(view)))
    return regroup(view, facts.shape(node.outputs[0])) if moves_elements(facts, node) else None


def is_whole(view: View, role: str, size: Dim) -> bool:
    """Whether a view has all of a role, in however many parts."""
    parts = [part for axis in view for part in axis if part.role == role]
    total = product(part.size for part in parts)
    # A lone part that is not a proper divisor is the same size under another name.
    return total == size or (len(parts) == 1 and parts[0].stride == 1 and quotient(size, total) is None)
