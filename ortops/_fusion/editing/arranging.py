"""Writes the nodes that bring a tensor into a wanted order of axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit
from ortops._fusion.graph.dims import Dim, product, quotient, typical
from ortops._fusion.graph.views import View, in_memory, is_whole


def arrange(
    g: Edit, value: ir.Value, view: View, sizes: Mapping[str, Dim], near: Sequence[ir.Value] = (), full: str = ""
) -> ir.Value:
    """Write `value` with one axis for each role of `sizes`, in that order.

    A role that it lacks gets size 1, unless it is in `full`. One that it has in part is completed by repeating.
    """
    parts = in_memory(view)
    order: list[int] = []
    before: list[Dim] = []
    after: list[Dim] = []
    final: list[Dim] = []
    for role, size in sizes.items():
        own = sorted((i for i, part in enumerate(parts) if part.role == role), key=lambda i: -typical(parts[i].stride))
        start = len(after)
        has_gaps = not is_whole(view, role, size) and (bool(own) or role in full)
        for index in own:
            part = parts[index]
            if has_gaps:
                before.append(1)
                after.append(quotient(size, part.size * part.stride) or 1)
            before.append(part.size)
            after.append(part.size)
            size = part.stride
        if has_gaps:
            before.append(1)
            after.append(size)
        order += own
        final.append(product(after[start:]))
    if order != sorted(order):
        value = g.Transpose(g.reshape(value, [part.size for part in parts], near), perm=order)
    if before != after:
        repeats = [1 if old == new else new for old, new in zip(before, after, strict=True)]
        value = g.Expand(g.reshape(value, before, near), g.sizes(repeats, near))
    return g.reshape(value, final, near)
