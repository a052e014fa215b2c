"""Which keys ONNX Runtime's own attention nodes hide.

Their kernel adds one tensor to the scores: `mask_filter_value` at padding, the lowest float in the future whether it is
padding or not, and the bias on top. Both are finite, which decides what a fully hidden row gives.
"""

from __future__ import annotations

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, NearMissError
from ortops._fusion.graph.nodes import attribute, op_of, operand
from ortops._fusion.graph.vendor_facts import VENDOR
from ortops._fusion.masks.bands import Band
from ortops._fusion.masks.filters import ScoreChange
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BATCH, KEY, QUERY
from ortops._fusion.rules.attention.attention import AttentionMatch
from ortops._fusion.rules.attention.standard_masks import in_band, term_of

_LOWEST = float(ir.DataType.FLOAT.min)
_CAUSAL = Band(right=0)
_EMBEDDINGS = (f"{VENDOR}::EmbedLayerNormalization", f"{VENDOR}::QEmbedLayerNormalization")


def read(
    g: Edit,
    reader: TermReader,
    found: AttentionMatch,
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: ir.Value | None,
) -> None:
    """Give `found` the band and the steps of the node at which `g` is anchored."""
    level, sizes = attribute(g.anchor, "mask_filter_value", -1e4), tuple(found.sizes.values())
    shown = mask and _shown(g, found, mask)
    added = shown and g.once(("penalty", shown, level), lambda: g.Where(shown, 0.0, level))
    bias_term = None if bias is None else term_of(g, reader, bias, found)
    # The kernel shows all keys to the last query, however many there are.
    if attribute(g.anchor, "unidirectional") == 1 and found.sizes[QUERY] != 1:
        cached = 0 if past is None else (g.facts.shape(past) or (None,) * 4)[2]
        new_keys = None if cached is None else found.sizes[KEY] - cached
        is_aligned = new_keys is not None and g.facts.are_likely_equal([new_keys], [found.sizes[QUERY]])
        if new_keys is not None and is_aligned:
            g.require(new_keys, found.sizes[QUERY], "the new keys of a causal attention must go with its queries")
        is_future_lower = (shown is None or level > _LOWEST) and not (bias_term and reader.may_hide(bias_term))
        if is_aligned and is_future_lower:
            found.band = _CAUSAL._replace(bottom_right=past is not None)
        else:
            key = ("causal penalty", added, past if cached is None else cached, *sizes)
            padding = added or 0.0
            added = g.once(key, lambda: g.Where(_not_future(g, found, past, is_aligned), padding, _LOWEST))
    terms = [None if added is None else term_of(g, reader, added, found), bias_term]
    found.steps += [ScoreChange(term) for term in terms if term is not None]


def _length(g: Edit, found: AttentionMatch, role: str) -> ir.Value:
    near = [*g.model.graph.inputs, found.query[0].value, found.key[0].value]
    return g.Squeeze(g.sizes([found.sizes[role]], near))


def _not_future(g: Edit, found: AttentionMatch, past: ir.Value | None, is_aligned: bool) -> ir.Value:
    queries, keys = _length(g, found, QUERY), _length(g, found, KEY)
    first = g.value(0) if past is None else g.size(past, 2)
    if not is_aligned:
        first = g.Unsqueeze(g.Where(g.Equal(g.Range(0, queries, 1), g.Sub(queries, 1)), keys, first), [1])
    return in_band(g, _CAUSAL, first, queries, keys)


def _shown(g: Edit, found: AttentionMatch, mask: ir.Value) -> ir.Value | None:
    """The mask as bools of rank 4."""
    shape = g.facts.shape(mask)
    if shape is None or len(shape) not in (1, 2, 3):
        raise NearMissError("its mask is not known to be of rank 1, 2 or 3")
    if len(shape) == 1:
        return g.once(("within ends", mask, found.sizes[KEY]), lambda: _within_ends(g, found, mask))
    if len(shape) == 2 and shape[1] == 1:
        # The kernel ignores a mask that holds for all keys alike.
        return None
    axes = [1, 2] if len(shape) == 2 else [1]
    return g.once(("shown", mask), lambda: g.Unsqueeze(g.Greater(g.int64(mask), 0), axes))


def _within_ends(g: Edit, found: AttentionMatch, mask: ir.Value) -> ir.Value:
    """A vector begins with the end of each sequence. If it is twice as long as the batch, their starts follow."""
    key, numbers = g.Range(0, _length(g, found, KEY), 1), g.Unsqueeze(g.int64(mask), [1, 2, 3])
    if g.facts.shape(mask) == (found.sizes[BATCH],) or _counts_tokens(g, mask):
        return g.Less(key, numbers)
    batch = g.Unsqueeze(_length(g, found, BATCH), [0])
    has_starts = g.int64(g.Equal(g.Shape(mask), g.Mul(batch, 2)))
    ends, starts = g.Slice(numbers, [0], batch), g.Slice(numbers, g.Neg(batch), g.Shape(mask))
    return g.And(g.Less(key, ends), g.GreaterOrEqual(key, g.Mul(starts, has_starts)))


def _counts_tokens(g: Edit, mask: ir.Value) -> bool:
    """Whether this is a count for each row of a padding mask. Our kernel checks that those are the batch."""
    while (node := mask.producer()) is not None and op_of(node) == "Cast":
        mask = operand(node)
    if node is not None and op_of(node) == "ReduceSum":
        return len(g.facts.shape(operand(node)) or ()) == 2 and g.facts.integers(node, 1, "axes") in ((1,), (-1,))
    return op_of(node) in _EMBEDDINGS
