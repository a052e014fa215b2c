"""`Attention` and `AttentionGrad`: signatures and the standard form. docs/onnx.md describes each field."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from ortops._operators.signature import ALL_VISIBLE, NO_BIAS, SEED_PLACEHOLDER, Signature, has_dropout, without

if TYPE_CHECKING:
    from onnx_ir import Value

    from ortops._operators.builder import Builder

# A window side with no limit. Negative sides are meaningful, so -1 cannot serve.
OPEN = 2**62
# Each `*_perm` of an input is the `Transpose` that takes it to [B, H, S, D]; `output_perm` leads back from there.
BHSD = (0, 1, 2, 3)
BSHD = (0, 2, 1, 3)


def standard_attention(
    g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any], key_tokens: Value | None = None
) -> list[Value]:
    """`key_tokens` [B, Skv] marks the values that count in a hidden row's mean, if the others are zeros of padding."""
    query, key, value = (g.permute(g.float32(inputs[n]), attributes[f"{n}_perm"]) for n in ("query", "key", "value"))
    if not _same_heads(inputs, attributes):
        heads = g.size(query, 1)
        key_head = g.Div(g.Mul(g.Range(0, heads, 1), g.size(key, 1)), g.Max(heads, 1))
        key, value = g.Gather(key, key_head, axis=1), g.Gather(value, key_head, axis=1)

    scale = g.choose(
        attributes["default_scale"],
        lambda: _default_scale(g, query, _known_size(inputs, attributes, "query", 3)),
        lambda: g.value(attributes["scale"]),
    )
    # Scaled afterwards, as in the formula: large logits would magnify the rounding of scaled queries.
    product = g.Mul(g.MatMul(query, g.Transpose(key, perm=(0, 1, 3, 2))), scale)
    cap = attributes["softcap"]
    scores = g.choose(cap, lambda: g.Mul(g.Tanh(g.Div(product, cap)), cap), lambda: product)
    penalty, visible, allowed = _penalty(g, inputs, attributes, g.size(query, 2), g.size(key, 2))
    if visible is not None:
        unseen: Value | float = -math.inf
        if inputs.get("faint_bias") is not None:
            unseen, scores = _faint_keys(g, inputs["faint_bias"], attributes, scores, visible, allowed)
        penalty = g.Where(visible, 0.0 if penalty is None else penalty, unseen)

    statistics: list[Value] = []
    if inputs["sinks"] is None and attributes["wanted"] == 1:
        output, hidden = _softmax_output(g, scores, penalty, value)
    else:
        if penalty is not None:
            # A sum alone would let a NaN in a hidden key through.
            scores = g.Where(g.Equal(penalty, -math.inf), -math.inf, g.Add(scores, penalty))
        output, hidden, statistics = _output_with_statistics(g, scores, inputs["sinks"], value)
    if hidden is not None:
        fill = g.choose(attributes["mean_of_hidden_rows"], lambda: _mean(g, value, key_tokens), lambda: _zero(g))
        output = g.Where(hidden, fill, output)
    output = g.permute(output, attributes["output_perm"])
    return [g.round_like(output, inputs["query"]), *statistics, output]


def _mean(g: Builder, value: Value, key_tokens: Value | None) -> Value:
    if key_tokens is None:
        return g.ReduceMean(value, [2])
    counts = g.Unsqueeze(g.ReduceSum(g.float32(key_tokens), [1]), [2, 3])
    return g.Div(g.ReduceSum(value, [2]), g.Max(counts, 1.0))


def _zero(g: Builder) -> Value:
    return g.constant(np.zeros((1, 1, 1, 1), np.float32))


def _known_size(inputs: Mapping[str, Any], attributes: Mapping[str, Any], name: str, axis: int) -> int | None:
    """An input's length along an axis of [B, H, S, D], if the graph fixes it."""
    shape = inputs[name].shape
    size = None if shape is None else shape[attributes[f"{name}_perm"][axis]]
    return size if isinstance(size, int) else None


def _same_heads(inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> bool:
    query, key = (_known_size(inputs, attributes, name, 1) for name in ("query", "key"))
    return query is not None and query == key


def _default_scale(g: Builder, query: Value, width: int | None) -> Value:
    """A constant where it can be, which engines fold into the product."""
    if width is not None:
        return g.value(1 / math.sqrt(max(width, 1)))
    return g.Reciprocal(g.Sqrt(g.float32(g.Max(g.size(query, 3), 1))))


def _penalty(
    g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any], queries: Value, keys: Value
) -> tuple[Value | None, Value | None, Value | None]:
    """What is added to the visible scores, where those are, and where the band is. Each is None if it does nothing."""
    penalty = None if inputs["bias"] is None else g.float32(inputs["bias"])
    visible, allowed = inputs["mask"], None
    is_banded = attributes["causal"] != 0 or attributes["window_left"] != OPEN or attributes["window_right"] != OPEN
    if is_banded or inputs["cu_seqlens_q"] is not None or inputs["alibi_slopes"] is not None:
        column = g.Range(0, keys, 1)
        position, first, end = _positions(g, inputs, attributes, queries, keys)
        distance = g.Sub(column, position)
        right = attributes["window_right"]
        right = g.choose(attributes["causal"], lambda: g.Where(g.Less(right, 0), right, 0), lambda: g.value(right))
        in_band = g.And(g.GreaterOrEqual(distance, g.Neg(attributes["window_left"])), g.LessOrEqual(distance, right))
        allowed = g.And(in_band, g.And(g.GreaterOrEqual(column, first), g.Less(column, end)))
        visible = allowed if visible is None else g.And(visible, allowed)
        if inputs["alibi_slopes"] is not None:
            slopes = g.Unsqueeze(g.Neg(g.float32(inputs["alibi_slopes"])), [-2, -1])
            alibi = g.Mul(slopes, g.Abs(g.float32(distance)))
            penalty = alibi if penalty is None else g.Add(penalty, alibi)
    return penalty, visible, allowed


def _faint_keys(
    g: Builder, bias: Value, attributes: Mapping[str, Any], scores: Value, visible: Value, allowed: Value | None
) -> tuple[Value, Value]:
    """What is added to the scores that are not visible, and all scores before that."""
    band, fills = (g.Cast(attributes[name], to=ir.DataType.BOOL) for name in ("faint_band", "faint_fills"))
    bias = g.float32(bias) if allowed is None else g.Where(g.Or(allowed, band), g.float32(bias), -math.inf)
    return bias, g.Where(g.Or(visible, g.Not(fills)), scores, 0.0)


def _positions(
    g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any], queries: Value, keys: Value
) -> tuple[Value, Value, Value]:
    """For each query, as a column: where it stands among all keys, and its sequence's range of keys."""
    row = g.Unsqueeze(g.Range(0, queries, 1), [1])
    if inputs["cu_seqlens_q"] is None:
        first_query, end_query, first_key, end_key = g.value(0), queries, g.value(0), keys
    else:
        starts = [g.int64(inputs[name]) for name in ("cu_seqlens_q", "cu_seqlens_k")]
        following = g.ReduceSum(g.int64(g.GreaterOrEqual(row, starts[0])), [1])
        own = g.Sub(following, 1)
        # The appended total ends the one sequence that the neutral [0] begins.
        query_edges, key_edges = (
            g.Concat(edges, g.Unsqueeze(total, [0]), axis=0)
            for edges, total in zip(starts, (queries, keys), strict=True)
        )
        first_query, end_query = g.Gather(query_edges, own), g.Gather(query_edges, following)
        first_key, end_key = g.Gather(key_edges, own), g.Gather(key_edges, following)
    shift = g.choose(
        attributes["bottom_right"], lambda: g.Sub(end_key, end_query), lambda: g.Sub(first_key, first_query)
    )
    return g.Add(row, shift), first_key, end_key


def _softmax_output(g: Builder, scores: Value, penalty: Value | None, value: Value) -> tuple[Value, Value | None]:
    """The `MatMul Add Softmax MatMul` that other engines recognise, and which rows are fully hidden."""
    if penalty is None:
        return g.MatMul(g.Softmax(scores, axis=-1), value), None
    penalty = g.Expand(penalty, [1, 1, 1, 1])
    hidden = g.Not(g.Greater(g.ReduceSum(g.float32(g.Not(g.Equal(penalty, -math.inf))), [-1]), 0.0))
    return g.MatMul(g.Softmax(g.Add(scores, g.Where(hidden, 0.0, penalty)), axis=-1), value), hidden


def _output_with_statistics(
    g: Builder, scores: Value, sinks: Value | None, value: Value
) -> tuple[Value, Value, list[Value]]:
    sink = g.value(-math.inf) if sinks is None else g.Unsqueeze(g.float32(sinks), [-2, -1])
    row_max = g.Max(g.ReduceMax(scores, [3]), sink)
    shift = g.Where(g.Equal(row_max, -math.inf), 0.0, row_max)
    weights = g.Exp(g.Sub(scores, shift))
    row_sum = g.Add(g.ReduceSum(weights, [3]), g.Exp(g.Sub(sink, shift)))
    output = g.Div(g.MatMul(weights, value), row_sum)
    return output, g.Equal(row_sum, 0.0), [g.Squeeze(row_max, [3]), g.Squeeze(row_sum, [3])]


ATTENTION = Signature(
    "Attention",
    inputs=("query", "key", "value", "mask", "bias", "alibi_slopes", "sinks", "cu_seqlens_q", "cu_seqlens_k", "seed"),
    outputs=("output", "row_max", "row_sum", "unrounded"),
    attributes={
        "query_perm": BHSD,
        "key_perm": BHSD,
        "value_perm": BHSD,
        "output_perm": BHSD,
        "scale": 1.0,
        "default_scale": 1,
        "softcap": 0.0,
        "causal": 0,
        "window_left": OPEN,
        "window_right": OPEN,
        "bottom_right": 0,
        "mean_of_hidden_rows": 0,
        "dropout_p": 0.0,
        "offset": 0,
        "wanted": 0b1,
    },
    neutral={
        "mask": ALL_VISIBLE,
        "bias": NO_BIAS,
        "alibi_slopes": np.array([0], np.float32),
        "sinks": np.array([-np.inf], np.float32),
        "cu_seqlens_q": np.array([0], np.int64),
        "cu_seqlens_k": np.array([0], np.int64),
        "seed": SEED_PLACEHOLDER,
    },
    standard=standard_attention,
    is_random=has_dropout,
)

# The whole node. The backward pass has no use for its later revisions, and the standard form none for `precision`.
FAINT_ATTENTION = replace(
    ATTENTION,
    inputs=(*ATTENTION.inputs, "faint_bias"),
    attributes={**ATTENTION.attributes, "faint_band": 0, "faint_fills": 0, "precision": 1},
    neutral={**ATTENTION.neutral, "faint_bias": np.array(-np.inf, np.float32)},
    since={"faint_bias": 2, "faint_band": 2, "faint_fills": 2, "precision": 3},
)

ATTENTION_GRAD = Signature(
    "AttentionGrad",
    inputs=("grad", "output", "row_max", "row_sum", *ATTENTION.inputs),
    outputs=("grad_query", "grad_key", "grad_value", "grad_bias", "grad_sinks"),
    attributes={**without(ATTENTION.attributes, "mean_of_hidden_rows"), "wanted": 0b111},
    neutral=ATTENTION.neutral,
)
