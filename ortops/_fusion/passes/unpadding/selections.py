"""Writes the nodes that choose tokens, and those that take a tensor between its padded and its packed form."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ortops._fusion.editing.arranging import arrange
from ortops._fusion.editing.editor import Edit
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim
from ortops._fusion.masks.terms import BATCH, BOOL
from ortops._fusion.passes.unpadding.layouts import Digits, Layout, target
from ortops._fusion.passes.unpadding.plan import Plan
from ortops._fusion.passes.unpadding.reads import REAL_TOKENS, Tokens, picked
from ortops._operators import REPAD, TOKEN_MASK, UNPAD


class Selections:
    """Bool tensors [B, S], each written once."""

    def __init__(self, g: Edit, plan: Plan) -> None:
        self._g, self._plan, mask = g, plan, plan.mask
        sizes: dict[str, Dim] = {BATCH: 1} | {part.role: part.size for part in views.in_memory(mask.view)}
        self.shown = self.real = self._nonzero(arrange(g, mask.value, mask.view, sizes), mask.marks_real)
        if mask.is_counted and mask.origin is not None:
            self.real = self._nonzero(mask.origin[0], True)
        self._known = {REAL_TOKENS: self.real if self.real is self.shown else g.Or(self.real, self.shown)}

    def of(self, tokens: Tokens) -> ir.Value:
        """With the real tokens come all those that attention may then read."""
        g = self._g
        if tokens not in self._known:
            ends = {"keep_real": tokens.real, "keep_first": tokens.first, "keep_last": tokens.last}
            (chosen,) = TOKEN_MASK.emit(g, {"mask": self._known[REAL_TOKENS]}, **ends)
            self._known[tokens] = functools.reduce(self._with_pick, tokens.picks, chosen)
        return self._known[tokens]

    def with_blind_sequences(self, chosen: ir.Value) -> ir.Value:
        g = self._g
        padded = g.Cast(g.And(self.of(self._plan.blind), g.Not(self.real)), to=ir.DataType.INT32)
        return g.Or(chosen, g.Cast(g.ReduceSum(padded, [1]), to=BOOL))

    def _nonzero(self, value: ir.Value, marks_real: bool) -> ir.Value:
        if self._g.facts.dtype(value) != BOOL:
            is_wide = self._g.facts.dtype(value) in (ir.DataType.DOUBLE, ir.DataType.INT16, ir.DataType.UINT16)
            (value,) = TOKEN_MASK.emit(self._g, {"mask": self._g.float32(value) if is_wide else value})
        return value if marks_real else self._g.Not(value)

    def _with_pick(self, chosen: ir.Value, pick: ir.Node) -> ir.Value:
        g, shape = self._g, self._g.Shape(self.real)
        places = g.Reshape(g.Range(0, g.Size(self.real), 1), shape, allowzero=1)
        read = g.Reshape(picked(g, pick, self._plan.picks[pick], places), [-1])
        marked = g.ScatterElements(g.Reshape(chosen, [-1]), read, g.Expand(True, g.Shape(read)))
        return g.Reshape(marked, shape, allowzero=1)


def unpad(g: Edit, value: ir.Value, split: Digits, layout: Layout, tokens: ir.Value, has_batch: bool) -> ir.Value:
    """The packed form of a padded tensor: the same axes, for one sequence of all the chosen tokens."""
    if len(set(split.axes)) < len(split.axes):
        value = g.reshape(value, split.split(*(place.size if place else 1 for place in layout)), [tokens])
    elif None in split.axes:
        value = g.Unsqueeze(value, [0])
    shared = int(has_batch and layout.batch is None) + 2 * (not layout.has_tokens)
    (rows,) = UNPAD.emit(g, {"input": g.permute(value, split.order), "tokens": tokens}, shared=shared)
    return _from_rows(g, rows, split)


def repack(g: Edit, value: ir.Value, split: Digits, tokens: ir.Value, fewer: ir.Value) -> ir.Value:
    among = g.once((tokens, fewer), lambda: UNPAD.emit(g, {"input": fewer, "tokens": tokens})[0])
    return _from_rows(g, UNPAD.emit(g, {"input": as_rows(g, value, split), "tokens": among})[0], split)


def repad(g: Edit, value: ir.Value, split: Digits, tokens: ir.Value, mask: ir.Value | None = None) -> ir.Value:
    """The padded form of a packed tensor, with zeros where `tokens` or `mask` is false."""
    (padded,) = REPAD.emit(g, {"input": as_rows(g, value, split), "tokens": tokens, "mask": mask})
    return arranged(g, padded, split)


def as_rows(g: Edit, packed: ir.Value, split: Digits) -> ir.Value:
    """[1, T, ...]."""
    if not _is_plain(split):
        packed = g.Reshape(packed, target(split.split(1, -1)))
    return g.permute(packed, split.order)


def arranged(g: Edit, leading: ir.Value, split: Digits) -> ir.Value:
    """A tensor [B, S, ...] with its axes where `split` has them."""
    batch, length = (g.facts.shape(leading) or ())[:2]
    value = g.permute(leading, _inverse(split.order))
    return value if _is_plain(split) else g.reshape(value, split.joined(batch, length), [leading])


def _from_rows(g: Edit, rows: ir.Value, split: Digits) -> ir.Value:
    value = g.permute(rows, _inverse(split.order))
    return value if _is_plain(split) else g.Reshape(value, target(split.joined(1, -1)))


def _is_plain(split: Digits) -> bool:
    return split.axes == tuple(range(len(split.axes)))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
