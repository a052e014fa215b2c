"""Finds rotary positions by working out what each channel of the result is, whichever nodes cut and join the pairs."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.editing.editor import Editor
from ortops._fusion.graph.dims import static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import RESHAPES, attribute, is_used, op_of, operand, operands, optional_input
from ortops._fusion.rules.linear.activations import on_the_way, spread
from ortops._fusion.rules.linear.channels import Channels, after_tokens, moved
from ortops._fusion.rules.linear.layers import Layer, Pending
from ortops._operators import ROTARY

# The pairs are taken apart by one of these.
ANCHORS = ("Slice", "Split", "Reshape")
_TOKEN_AXES, _WIDEST = 3, 1024


class _Term(NamedTuple):
    """`sign * x[channel] * table[entry]`. A channel of a tensor is a set of these, which are added."""

    channel: int
    sign: int = 1
    table: ir.Value | None = None
    entry: int = 0


def fuse(pending: Pending, editor: Editor, node: ir.Node) -> None:
    facts, x = editor.facts, operand(node)
    shape, seen = facts.shape(x) or (), editor.analysis(_Seen)
    width = shape[-1] if len(shape) == _TOKEN_AXES + 1 else None
    if x in seen or x in pending.fixed or facts.dtype(x) != ir.DataType.FLOAT:
        return
    seen.add(x)
    if not isinstance(width, int) or not 2 <= width <= _WIDEST:
        return
    known = {x: after_tokens(_TOKEN_AXES, np.frompyfunc(lambda i: frozenset({_Term(i)}), 1, 1)(np.arange(width)))}
    for value, channels in spread(known, lambda value: _evaluate(facts, value, known)):
        result = facts.shape(value) or ()
        if facts.are_likely_equal(result, shape) and (found := _rotation(facts, x, channels.array.ravel().tolist())):
            inner = [item for item in on_the_way(value, known) if item is not x]
            seen.update(inner)
            with editor.attempt(ROTARY.name, node) as g:
                cos, sin = (facts.shape(found.inputs[name]) or () for name in ("cos", "sin"))
                for a, b in zip((*shape, *cos), (*result, *sin), strict=True):
                    g.require(a, b, "the rotary positions must fit the tokens")
                found.replace(g, [value], inner)
            return


class _Seen(set[ir.Value]):
    """The tensors that were tried as an input, or are part of a rotation that was found."""

    def __init__(self, _: Facts) -> None:
        super().__init__()


def _evaluate(facts: Facts, value: ir.Value, known: dict[ir.Value, Channels]) -> Channels | None:
    node = value.producer()
    assert node is not None
    op, inputs = op_of(node), operands(node)
    parts = [known[item] for item in inputs if item in known]
    first = parts[0]
    if op in (*RESHAPES, "Slice", "Split", "Gather") and inputs[0] in known:
        found = moved(facts, value, first)
        return found if found is not None and found.has_tokens_first else None
    if op == "Mul" and len(parts) == 1 and inputs[0] is not inputs[1]:
        other = inputs[1] if inputs[0] in known else inputs[0]
        is_negation = facts.scalar(other) == -1 and len(facts.shape(other) or ()) <= first.array.ndim
        return replace(first, array=_negated(first.array)) if is_negation else _times_table(facts, first, other)
    if len(parts) != len(inputs):
        return None
    arrays = [part.array for part in parts]
    if op == "Concat" and (axis := attribute(node, "axis") % first.array.ndim) >= _TOKEN_AXES:
        return replace(first, array=np.concatenate(arrays, axis))
    if op in ("Neg", "Sub"):
        arrays[-1] = _negated(arrays[-1])
    if op == "Neg":
        return replace(first, array=arrays[0])
    if op in ("Add", "Sub") and arrays[0].shape == arrays[1].shape and not np.any(arrays[0] & arrays[1]):
        return replace(first, array=arrays[0] | arrays[1])
    return None


def _negated(array: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.frompyfunc(lambda terms: frozenset(t._replace(sign=-t.sign) for t in terms), 1, 1)(array))


def _times_table(facts: Facts, channels: Channels, table: ir.Value) -> Channels | None:
    shape, array = facts.shape(table), channels.array
    if not shape or len(shape) > array.ndim or array.ndim != _TOKEN_AXES + 1 or shape[-1] != array.shape[-1]:
        return None
    if any(term.table is not None for terms in array.flat for term in terms):
        return None
    times = np.frompyfunc(lambda terms, entry: frozenset(t._replace(table=table, entry=entry) for t in terms), 2, 1)
    return replace(channels, array=times(array, np.arange(array.shape[-1])))


def _rotation(facts: Facts, x: ir.Value, channels: list[frozenset[_Term]]) -> Layer | None:
    """The node that computes exactly these channels."""
    tables = {term.channel == 0: term.table for term in channels[0]}
    cos, sin = tables.get(True), tables.get(False)
    turned = sum(len(terms) == 2 for terms in channels)
    if cos is None or sin is None or turned % 2 or not facts.are_likely_equal(facts.shape(cos), facts.shape(sin)):
        return None
    entries = (facts.shape(cos) or [0])[-1]
    if entries not in (turned, turned // 2):
        return None
    for interleaved in (False, True):
        pairs: NDArray[Any] = np.arange(turned).reshape(-1, 2) if interleaved else np.arange(turned).reshape(2, -1).T
        expected = [frozenset({_Term(channel)}) for channel in range(len(channels))]
        for (index, pair), member in itertools.product(enumerate(pairs.tolist()), (0, 1)):
            own, entry = pair[member], pair[member] if entries == turned else index
            expected[own] = frozenset({_Term(own, 1, cos, entry), _Term(pair[1 - member], 2 * member - 1, sin, entry)})
        if channels == expected:
            attributes = {"interleaved": interleaved, "half_tables": entries != turned}
            return Layer(ROTARY, {"input": x, "cos": cos, "sin": sin}, attributes)
    return None


def fuse_standard(editor: Editor, node: ir.Node) -> None:
    """Opset 23's `RotaryEmbedding`, whose input is [B, H, S, D] or [B, S, H * D]."""
    facts, x, positions = editor.facts, operand(node), optional_input(node, 3)
    shape, table = facts.shape(x), facts.shape(operand(node, 1))
    heads = attribute(node, "num_heads", 0) if shape and len(shape) == 3 else 1
    if not shape or not table or not heads or facts.dtype(x) != ir.DataType.FLOAT or not is_used(node.outputs[0]):
        return
    sizes = static((shape[-1], table[-1]))
    if sizes is None or 2 * sizes[1] != (attribute(node, "rotary_embedding_dim") or sizes[0] // heads):
        return
    with editor.attempt(ROTARY.name, node) as g:
        axis = 2 if len(shape) == 3 else 1

        def rows(cache: ir.Value) -> ir.Value:
            def build() -> ir.Value:
                return g.Unsqueeze(cache if positions is None else g.Gather(cache, positions), [axis])

            return g.once((ROTARY.name, cache, positions, axis), build)

        split = x if axis == 1 else g.reshape(x, (*shape[:2], heads, sizes[0] // heads))
        inputs = {"input": split, "cos": rows(operand(node, 1)), "sin": rows(operand(node, 2))}
        output = ROTARY.emit(g, inputs, interleaved=attribute(node, "interleaved", 0), half_tables=1)[0]
        g.replace(node.outputs[0], g.reshape(output, shape))
