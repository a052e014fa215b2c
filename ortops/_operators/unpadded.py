"""The nodes of an unpadded model: signatures and standard forms. docs/onnx.md describes each field.

A bool tensor `tokens` [B, S] says which tokens of a padded batch a packed tensor [1, T, ...] holds, row after row.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ortops._operators.attention import ATTENTION, BSHD, standard_attention
from ortops._operators.signature import ALL_VISIBLE, Signature, without

if TYPE_CHECKING:
    from onnx_ir import Value

    from ortops._operators.builder import Builder

# ONNX's numbers for these types.
_FLOAT32, _BOOL = 1, 9


def _zero_if(g: Builder, holds: Value, expectation: str) -> Value:
    """A scalar 0 if all of `holds` is true. ONNX has no assertion, so otherwise a node of that name fails."""
    failures = g.ReduceSum(g.int64(g.Not(holds)), keepdims=0)
    zero = g.Gather([0], failures)
    g.nodes[-1].name = f"{expectation} ({len(g.nodes)})"  # names may not repeat
    return zero


def _token_mask(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    mask = g.float32(inputs["mask"])
    real = g.Cast(mask, to=_BOOL)
    is_binary = g.Equal(g.Cast(real, to=_FLOAT32), mask)
    length = g.size(mask, 1)
    position = g.Add(g.Range(0, length, 1), _zero_if(g, is_binary, "expected a mask of only 0 and 1"))
    is_inner = g.And(
        g.GreaterOrEqual(position, attributes["keep_first"]), g.Less(position, g.Sub(length, attributes["keep_last"]))
    )
    return [g.Or(g.And(real, g.Cast(attributes["keep_real"], to=_BOOL)), g.Not(is_inner))]


def _pack(g: Builder, padded: Value, tokens: Value, shared: Any = 0) -> Value:
    sizes = g.Shape(padded, end=2)
    is_shared = g.Equal(g.Mod(g.Div(shared, [1, 2]), 2), 1)
    fits = g.Equal(sizes, g.Where(is_shared, 1, g.Shape(tokens)))
    last = g.Sub(sizes, g.Add(_zero_if(g, fits, "expected a mask with the shape of the tokens"), 1))
    places = g.Min(g.Transpose(g.NonZero(tokens), perm=(1, 0)), last)
    return g.Unsqueeze(g.GatherND(padded, places), [0])


def _pad(g: Builder, packed: Value, tokens: Value, mask: Value | None = None) -> Value:
    """Each place reads its row of `packed`, or a row of zeros that is put in front."""
    flat = g.Reshape(g.int64(tokens), [-1])
    fits = g.Equal(g.ReduceSum(flat), g.Shape(packed, start=1, end=2))
    counts = g.Reshape(g.CumSum(flat, 0), g.Shape(tokens), allowzero=1)
    zero = _zero_if(g, fits, "expected one row for each token of the mask")
    rows = g.Where(tokens if mask is None else g.And(tokens, mask), counts, zero)
    zeros = g.ConstantOfShape(g.Concat([1], g.Shape(packed, start=2), axis=0))
    return g.Gather(g.Concat(g.cast_like(zeros, packed), g.Squeeze(packed, [0]), axis=0), rows)


def _token_sum(g: Builder, inputs: Mapping[str, Any], _: Mapping[str, Any]) -> list[Value]:
    padded = _pad(g, g.float32(inputs["input"]), inputs["tokens"])
    return [g.round_like(g.ReduceSum(padded, [1], keepdims=0), inputs["input"])]


def _attention(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    """Attention on the padded batch, so memory is the original model's and not the square of all tokens."""
    dense = {**dict.fromkeys(ATTENTION.inputs), **inputs}
    for name, tokens in (("query", "query_tokens"), ("key", "key_tokens"), ("value", "key_tokens")):
        packed = g.permute(g.permute(g.float32(inputs[name]), attributes[f"{name}_perm"]), BSHD)
        dense[name] = _pad(g, packed, inputs[tokens])
    given = g.Unsqueeze(inputs["key_tokens"], [1, 2])
    dense["mask"] = given if inputs["mask"] is None else g.And(inputs["mask"], given)
    layouts = {f"{name}_perm": BSHD for name in ("query", "key", "value", "output")}
    output = standard_attention(g, dense, {**ATTENTION.attributes, **attributes, **layouts}, inputs["key_tokens"])[-1]
    output = g.permute(g.permute(_pack(g, output, inputs["query_tokens"]), BSHD), attributes["output_perm"])
    return [g.round_like(output, inputs["query"])]


TOKEN_MASK = Signature(
    "TokenMask",
    inputs=("mask",),
    outputs=("tokens",),
    attributes={"keep_real": 1, "keep_first": 0, "keep_last": 0},
    standard=_token_mask,
)

UNPAD = Signature(
    "Unpad",
    inputs=("input", "tokens"),
    outputs=("output",),
    attributes={"shared": 0},
    standard=lambda g, inputs, attributes: [_pack(g, inputs["input"], inputs["tokens"], attributes["shared"])],
)

REPAD = Signature(
    "Repad",
    inputs=("input", "tokens", "mask"),
    outputs=("output",),
    attributes={},
    neutral={"mask": ALL_VISIBLE},
    standard=lambda g, inputs, _: [_pad(g, inputs["input"], inputs["tokens"], inputs["mask"])],
)

TOKEN_SUM = Signature("TokenSum", inputs=("input", "tokens"), outputs=("output",), attributes={}, standard=_token_sum)

UNPADDED_ATTENTION = Signature(
    "UnpaddedAttention",
    inputs=("query", "key", "value", "query_tokens", "key_tokens", "mask", "bias", "alibi_slopes", "sinks"),
    outputs=("output",),
    attributes={
        **without(ATTENTION.attributes, "dropout_p", "offset", "wanted"),
        "precision": 1,
    },
    neutral={name: ATTENTION.neutral[name] for name in ("mask", "bias", "alibi_slopes", "sinks")},
    standard=_attention,
)
