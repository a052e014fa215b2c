"""Proves that an `Attention` node ignores padded keys, and finds what is left of its mask without them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import is_used, op_of, operands
from ortops._fusion.graph.views import View
from ortops._fusion.masks.bands import Band, Frame
from ortops._fusion.masks.filters import ScoreChange, possible_values
from ortops._fusion.masks.masking import Masking, resolve
from ortops._fusion.masks.terms import BATCH, HEAD, KEY, QUERY, Term
from ortops._fusion.passes.unpadding.layouts import Layout, Place, on_axes, shape_of
from ortops._fusion.passes.unpadding.padding import PADDED, REAL, Mask, MaskReader
from ortops._fusion.passes.unpadding.reads import Tokens
from ortops._operators.attention import ATTENTION, FAINT_ATTENTION, OPEN
from ortops._operators.bodies import attributes_of, why_library_is_needed
from ortops._operators.signature import DOMAIN
from ortops._operators.softmax_dropout import SWALLOWS


@dataclass(frozen=True, eq=False)
class Attention:
    """One of our nodes, on a padded batch and for inference."""

    node: ir.Node
    inputs: dict[str, ir.Value]
    attributes: dict[str, Any]
    # Of query, key, value and output.
    layouts: dict[str, Layout]
    # Of the scores.
    sizes: dict[str, Dim]
    band: Band
    # What hidden keys get, if they still count in a row that has no others.
    faint: ir.Value | None

    @property
    def view(self) -> View:
        return views.named(self.sizes, self.sizes.values())

    def packing(self, name: str) -> Layout:
        """One of `layouts`, with a place for the tokens even if there is just one."""
        perm = self.attributes[f"{name}_perm"]
        batch, token = self.layouts[name]
        return Layout(batch, token or Place(perm.index(2) if name == "output" else perm[2], 1))


def read_attention(facts: Facts, node: ir.Node) -> Attention | None:
    if op_of(node) != f"{DOMAIN}::Attention" or why_library_is_needed(node) or any(map(is_used, node.outputs[1:])):
        return None
    attributes = attributes_of(node)
    attributes.pop("revision", None)
    inputs = dict(zip(FAINT_ATTENTION.inputs, operands(node), strict=False))
    is_whole = len(inputs) == len(node.inputs) >= len(ATTENTION.inputs)
    if not is_whole or attributes.keys() - FAINT_ATTENTION.attributes.keys():
        return None
    if any(facts.shape(inputs[name]) != (1,) for name in ("cu_seqlens_q", "cu_seqlens_k")):
        return None
    perms = {name: attributes[f"{name}_perm"] for name in ("query", "key", "value")}
    perms["output"] = [attributes["output_perm"].index(axis) for axis in range(4)]
    layouts, shapes = {}, {}
    for name, perm in perms.items():
        value = inputs.get(name, node.outputs[0])
        shape, likely = facts.shape(value), shape_of(facts, value)
        if shape is None or likely is None or len(shape) != 4:
            return None
        layouts[name], shapes[name] = on_axes(likely, perm[0], perm[2]), [shape[axis] for axis in perm]
    sizes = dict(zip((BATCH, HEAD, QUERY, KEY), (*shapes["output"][:3], shapes["key"][2]), strict=True))
    right = min(attributes["window_right"], 0) if attributes["causal"] else attributes["window_right"]
    is_aligned = (attributes["window_left"], right) != (OPEN, OPEN) or facts.scalar(inputs["alibi_slopes"]) != 0
    band = Band(attributes["window_left"], right, bool(attributes["bottom_right"]) if is_aligned else None)
    faint = inputs.get("faint_bias") if facts.scalar(inputs.get("faint_bias")) != -math.inf else None
    return Attention(node, inputs, attributes, layouts, sizes, band, faint)


def hiding_terms(masks: MaskReader, attention: Attention) -> list[Term] | None:
    """The mask and the bias."""
    try:
        return [masks.reader.operand(attention.inputs[name], attention.view) for name in ("mask", "bias")]
    except NearMissError:
        return None


@dataclass(frozen=True)
class PaddedKeys:
    """An attention in which padded keys count for nothing, at least for a query that sees any key."""

    attention: Attention
    # What the node does to a real key, and to a real key of a real query. None where that cannot be written.
    for_any_query: Masking | None
    for_real_query: Masking | None
    # Whether a query that sees no key gets zeros. Otherwise it gets something of all the values, padded ones too.
    ignores_them_always: bool

    def shows_real_query_a_key(self, masks: MaskReader) -> bool:
        """Its own, if no other."""
        masking = self.for_real_query
        return masking is not None and _hides_by_band_only(masks, masking) and min(masking.band[:2]) >= 0

    def shows_a_key(self, masks: MaskReader, queries: Tokens) -> bool:
        """Whether these queries, padded or not, see a key in every sequence that has a real token."""
        masking = self.for_any_query
        if masking is None or not _hides_by_band_only(masks, masking):
            return False
        left, right, _ = masking.band
        is_last, is_first = queries == Tokens(last=1), queries == Tokens(first=1)
        return (left == OPEN or (is_first and left >= 0)) and (right == OPEN or (is_last and right >= 0))


def padded_keys(masks: MaskReader, attention: Attention, mask: Mask, is_self: bool) -> PaddedKeys | None:
    """`is_self` says that the queries are the same tokens as the keys."""
    found = hiding_terms(masks, attention)
    has_batch = BATCH in views.roles_of(mask.view)
    if found is None or any((layout.batch is None) == has_batch for layout in attention.layouts.values()):
        return None
    visible, bias = (masks.given(term, mask, {KEY: PADDED}) for term in found)
    if visible.number != 0 and not masks.hides(bias):
        return None
    keys = attention.sizes[KEY]
    frame = Frame(masks.facts, keys if is_self else attention.sizes[QUERY], keys)

    def rest(sides: dict[str, int]) -> Masking | None:
        left = [masks.given(term, mask, sides) for term in found]
        steps = [ScoreChange(left[1])] * (left[1].number != 0)
        steps += [ScoreChange(left[0], -math.inf)] * (left[0].number != 1)
        try:
            masking = resolve(steps, masks.reader, frame, attention.band, may_average=False)
        except NearMissError:
            return None
        return masking if all(map(_can_be_written, filter(None, (masking.mask, masking.bias)))) else None

    for_any = rest({KEY: REAL})
    for_real = rest({KEY: REAL, QUERY: REAL}) if is_self and not mask.is_counted else for_any
    gives_zeros = visible.number == 0 or bias.number == -math.inf
    gives_zeros = gives_zeros and not attention.attributes["mean_of_hidden_rows"] and attention.faint is None
    return PaddedKeys(attention, for_any, for_real, gives_zeros)


def can_be_dense(masks: MaskReader, attention: Attention) -> bool:
    """Whether one bias can say what faint keys get. A sum is the same as a fill only if it swallows the scores."""
    if attention.faint is None or not attention.attributes["faint_fills"]:
        return True
    levels = possible_values(masks.reader.operand(attention.faint, attention.view))
    return levels is not None and max(levels) <= SWALLOWS


def _hides_by_band_only(masks: MaskReader, masking: Masking) -> bool:
    return masking.mask is None and (masking.bias is None or not masks.reader.may_hide(masking.bias))


def _can_be_written(term: Term) -> bool:
    if term.source is not None and not term.is_repeated:
        return True
    return term.op not in ("limit", "ramp") and all(map(_can_be_written, term.args))
