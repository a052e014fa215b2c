"""Which keys ONNX's `Attention` node hides, at each of its opsets.

ONNX Runtime has a kernel for opsets 23 and 24, in float32 and float16. Anything else it runs as the specification's
function body. Where the two differ, the fused node does what the file did.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim, at_most, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, operand, optional_input
from ortops._fusion.masks import terms
from ortops._fusion.masks.bands import Band
from ortops._fusion.masks.filters import ScoreChange, possible_values
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BOOL, KEY, QUERY, Term, apply, scalar
from ortops._fusion.rules.attention.attention import AttentionMatch
from ortops._operators.attention import OPEN

_MASK, _PAST_KEY, _LENGTHS = 3, 4, 6
_FLOAT = ir.DataType.FLOAT


def has_kernel(facts: Facts, node: ir.Node) -> bool:
    """Whether ONNX Runtime runs its own kernel for this node."""
    mask = optional_input(node, _MASK)
    dtypes = {facts.dtype(value) for value in (*node.inputs[:3], mask) if value is not None} - {BOOL, None}
    return facts.opset(node) < 25 and dtypes in ({_FLOAT}, {ir.DataType.FLOAT16})


def read(g: Edit, reader: TermReader, node: ir.Node, found: AttentionMatch, new_keys: Dim) -> None:
    """Give `found` the band and the steps of `node`, which has `new_keys` beside those in its cache."""
    if (mask := optional_input(node, _MASK)) is not None:
        found.steps.append(_mask(g, reader, node, mask, found))
    left, right = (min(attribute(node, f"{side}_window_size", -1), OPEN) for side in ("left", "right"))
    band = Band(OPEN if left < 0 else left, 0 if attribute(node, "is_causal") else OPEN if right < 0 else right)
    lengths, past = optional_input(node, _LENGTHS), optional_input(node, _PAST_KEY)
    shown = None
    if lengths is not None and past is not None:
        raise NearMissError("it has both a cache and nonpad_kv_seqlen, which the standard forbids")
    if lengths is not None:
        shown = _within_lengths(g, found, band, lengths)
    elif band == Band():
        return
    elif past is None:
        found.band = band._replace(bottom_right=False)
    elif (aligned := _after_cache(g, node, band, new_keys, found.sizes[QUERY])) is not None:
        found.band = aligned
    else:
        shown = _after_any_cache(g, node, found, band, past)
    if shown is not None:
        found.steps.append(ScoreChange(term_of(g, reader, shown, found), -math.inf))


def term_of(g: Edit, reader: TermReader, value: ir.Value, found: AttentionMatch, keys: Dim | None = None) -> Term:
    """The term of a tensor that is broadcast to the scores, or to their first `keys`."""
    sizes = {**found.sizes, KEY: found.sizes[KEY] if keys is None else keys}
    g.settle()
    return reader.operand(value, views.named(sizes, sizes.values()))


def _mask(g: Edit, reader: TermReader, node: ir.Node, mask: ir.Value, found: AttentionMatch) -> ScoreChange:
    shape, dtype, keys = g.facts.shape(mask), g.facts.dtype(mask), found.sizes[KEY]
    if shape is None or dtype is None:
        raise NearMissError("the rank or the type of its mask is unknown")
    if dtype != BOOL and not dtype.is_floating_point():
        raise NearMissError(f"its mask is of type {dtype.name}")
    # The kernel gives zeros for a row of the type's lowest number, as for minus infinity. The function body averages.
    hides = float(dtype.min) if dtype != BOOL and has_kernel(g.facts, node) else -math.inf
    length = shape[-1] if shape else keys
    if length == keys:
        term = term_of(g, reader, mask, found)
    elif g.facts.opset(node) >= 24:
        term = _padded(g, reader, node, term_of(g, reader, mask, found, length), found, length, hides)
    elif static((length, keys)) is None:
        term = term_of(g, reader, mask, found)
    else:
        raise NearMissError("its mask is not as long as its keys, which runtimes read differently at opset 23")
    if term.dtype == BOOL:
        return ScoreChange(term, -math.inf)
    if (own := g.facts.dtype(operand(node))) is not None and own.itemsize < term.dtype.itemsize:
        # The standard rounds the mask to the type of the queries, in which a finite constant can become infinite.
        return ScoreChange(apply("Cast", term, dtype=own))
    if hides == -math.inf or not reader.may_hide(term):
        return ScoreChange(term)
    is_lowest = apply("LessOrEqual", term, scalar(hides, term.dtype))
    return ScoreChange(apply("Where", is_lowest, scalar(-math.inf, term.dtype), term))


def _padded(
    g: Edit, reader: TermReader, node: ir.Node, term: Term, found: AttentionMatch, length: Dim, hides: float
) -> Term:
    """From opset 24, the keys beyond the end of a mask are hidden, even if it has length 1 and could be broadcast."""
    keys, near = found.sizes[KEY], [found.query[0].value, found.key[0].value, operand(node, _MASK)]
    # The kernel refuses a short mask. Elsewhere one is rare, and padding it would hide the band in it.
    is_expected_whole = term.has_limit or (has_kernel(g.facts, node) and optional_input(node, _LENGTHS) is None)
    is_open = not isinstance(length, int) and not isinstance(keys - length, int)
    if is_expected_whole and is_open and g.facts.is_measurable(keys - length, node.graph):
        g.check(length, keys, "the mask of an Attention must be as long as its keys, cache included")
        return term_of(g, reader, operand(node, _MASK), found)
    if term.dtype != BOOL and all(level == 0 or level <= hides for level in possible_values(term) or [1]):
        term = apply("Equal", apply("Cast", term, dtype=_FLOAT), scalar(0, _FLOAT))
    elif term.dtype == ir.DataType.BFLOAT16:
        # ONNX Runtime has hardly any kernel for this type but `Cast`.
        term = apply("Cast", term, dtype=_FLOAT)

    def build() -> ir.Value:
        own = g.sizes([length], near)
        value = terms.write(g, term, {**found.sizes, KEY: length}, near)
        if KEY not in term.roles or term.source is None or term.is_repeated:
            value = g.Expand(value, g.Concat([1, 1, 1], own, axis=0))
        fill = g.constant(scalar(False if term.dtype == BOOL else -math.inf, term.dtype).data)
        return g.Pad(value, g.Concat([0] * 7, g.Sub(g.sizes([keys], near), own), axis=0), fill)

    return term_of(g, reader, g.once(("padded", operand(node, _MASK), hides, *found.sizes.values()), build), found)


def _after_cache(g: Edit, node: ir.Node, band: Band, new_keys: Dim, queries: Dim) -> Band | None:
    """The standard counts positions from the end of the cache, and our node from the end of the keys."""
    extra = g.facts.likely(new_keys) - g.facts.likely(queries)
    if not isinstance(extra, int) or (extra > 0 and not at_most(2, queries) and has_kernel(g.facts, node)):
        return None
    g.require(new_keys, queries + extra, "the new keys of a causal Attention must go with its queries")
    left, right, _ = band
    return Band(left if left == OPEN else left + extra, right if right == OPEN else right - extra, bottom_right=True)


def _after_any_cache(g: Edit, node: ir.Node, found: AttentionMatch, band: Band, past: ir.Value) -> ir.Value:
    """The band as a tensor, where the new keys may be more or fewer than the queries."""
    is_kernel, near = has_kernel(g.facts, node), [found.query[0].value, found.key[0].value]

    def build() -> ir.Value:
        queries, keys = (g.Squeeze(g.sizes([found.sizes[role]], near)) for role in (QUERY, KEY))
        first = g.size(past, 2)
        if is_kernel:
            # The kernel shows all keys to a lone query behind a cache.
            first = g.Where(g.And(g.Equal(queries, 1), g.Greater(first, 0)), keys, first)
        return in_band(g, band, first, queries, keys)

    cached = (g.facts.shape(past) or (past,) * 4)[2]
    return g.once(("after cache", band, is_kernel, cached, found.sizes[QUERY], found.sizes[KEY]), build)


def _within_lengths(g: Edit, found: AttentionMatch, band: Band, lengths: ir.Value) -> ir.Value:
    """Each sequence has its own number of keys, and its last query stands at the last of them."""
    near = [found.query[0].value, found.key[0].value]
    if len(g.facts.shape(lengths) or ()) != 1:
        raise NearMissError("its nonpad_kv_seqlen is not known to be a vector")
    # A lone query stands at the last key, so nothing to its right is left to hide.
    band = band._replace(right=OPEN) if found.sizes[QUERY] == 1 else band

    def build() -> ir.Value:
        queries, keys = (g.Squeeze(g.sizes([found.sizes[role]], near)) for role in (QUERY, KEY))
        ends = g.Unsqueeze(lengths, [1, 2, 3])
        parts = [] if band == Band() else [in_band(g, band, g.Sub(ends, queries), queries, keys)]
        parts += [] if band.right == 0 else [g.Less(g.Range(0, keys, 1), ends)]
        return g.And(*parts) if len(parts) == 2 else parts[0]

    return g.once(("within lengths", band, lengths, found.sizes[QUERY], found.sizes[KEY]), build)


def in_band(g: Edit, band: Band, first: ir.Value, queries: ir.Value, keys: ir.Value) -> ir.Value:
    """`first` is the position of the first query. Only the comparisons are as large as the scores, and are bools."""
    position, key = g.Add(g.Unsqueeze(g.Range(0, queries, 1), [1]), first), g.Range(0, keys, 1)
    sides = [] if band.left == OPEN else [g.GreaterOrEqual(key, g.Sub(position, band.left))]
    sides += [] if band.right == OPEN else [g.LessOrEqual(key, g.Add(position, band.right))]
    return g.And(*sides) if len(sides) == 2 else sides[0]
