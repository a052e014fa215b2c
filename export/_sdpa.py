"""The symbolic that turns PyTorch's own `scaled_dot_product_attention` into our node."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops._operators import ATTENTION, output_shapes
from ortops._operators.builder import Builder
from ortops.export._seeds import fresh_seed

# The key in `Value.meta` for the shape that a tensor had while it was traced. The TorchScript exporter soon loses
# track of sizes, and the example still tells which heads broadcast.
EXAMPLE_SHAPE = "example_shape"

_KERNEL_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def scaled_dot_product_attention(
    g: Builder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    attn_mask: ir.Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | ir.Value | None = None,
    enable_gqa: bool = False,
) -> list[ir.Value]:
    for name, flag in {"dropout_p": dropout_p, "is_causal": is_causal}.items():
        if isinstance(flag, ir.Value):
            raise ValueError(
                f"scaled_dot_product_attention: {name}: expected a constant, got one that depends on the model's inputs"
            )
    heads = [query, key, value]
    ranks_are_known = all(tensor is None or tensor.shape is not None for tensor in (*heads, attn_mask))
    if query.dtype not in _KERNEL_TYPES or not ranks_are_known:
        heads = _with_all_heads(g, heads) if enable_gqa else heads
        return [_in_standard_operators(g, heads, attn_mask, dropout_p, is_causal, scale)]

    rank = max(len(_example(tensor)) for tensor in heads)
    query_heads, key_heads, value_heads = ((1, *_example(tensor))[-3] for tensor in heads)
    if isinstance(scale, ir.Value):
        heads[0], scale = g.Mul(query, g.cast_like(scale, query)), 1.0
    heads = [
        _with_rank(g, tensor, len(_example(source)), max(rank, 4))
        for tensor, source in zip(heads, (query, key, value), strict=True)
    ]
    if key_heads != value_heads or (query_heads == 1 and key_heads != 1):
        heads = _with_all_heads(g, heads)
    mask_name = "mask" if attn_mask is None or attn_mask.dtype == ir.DataType.BOOL else "bias"
    if rank > 4:
        batch = functools.reduce(
            lambda one, other: g.Where(g.Equal(one, 1), other, one), [g.Shape(tensor, end=-3) for tensor in heads]
        )
        heads = [_merge_batch(g, tensor, batch) for tensor in heads]
        attn_mask = None if attn_mask is None else _mask_for_merged_batch(g, attn_mask, batch)
    (output,) = ATTENTION.emit(
        g,
        {
            **dict(zip(ATTENTION.inputs, heads, strict=False)),
            mask_name: attn_mask,
            "seed": fresh_seed(g) if dropout_p else None,
        },
        scale=1.0 if scale is None else scale,
        default_scale=scale is None,
        causal=is_causal,
        dropout_p=dropout_p,
    )
    output.dtype, output.shape = query.dtype, _output_shape(query, key, value)
    if rank > 4:
        return [g.Reshape(output, g.Concat(batch, g.Shape(output, start=1), axis=0), allowzero=1)]
    return [output if rank == 4 else g.Squeeze(output, list(range(4 - rank)))]


def _output_shape(*heads: ir.Value) -> ir.Shape:
    """The node's, as far as it is sure: nothing else can infer it."""
    shapes = {name: [1, 1, *(tensor.shape or ())] for name, tensor in zip(ATTENTION.inputs, heads, strict=False)}
    for shape in shapes.values():
        shape[:-3] = [shape[-4] if len(shape) <= 2 + 4 else None]  # several batch axes have become one
    if shapes["query"][1] == 1 and not shapes["key"][1] == shapes["value"][1] == 1:
        shapes["query"][1] = None  # its head has been repeated
    return ir.Shape(output_shapes.attention(shapes, ATTENTION.attributes, _sure_broadcast)[0])


def _sure_broadcast(shapes: list[output_shapes.Shape]) -> output_shapes.Shape:
    """Of shapes of one rank. Where sizes differ in name, either may be the 1."""
    longer = ({size for size in sizes if size != 1} or {1} for sizes in zip(*shapes, strict=True))
    return tuple(sizes.pop() if len(sizes) == 1 else None for sizes in longer)


def _example(tensor: ir.Value) -> Sequence[Any]:
    return list(tensor.meta.get(EXAMPLE_SHAPE, tensor.shape))


def _with_rank(g: Builder, tensor: ir.Value, own: int, rank: int) -> ir.Value:
    return tensor if own == rank else g.Unsqueeze(tensor, list(range(rank - own)))


def _with_all_heads(g: Builder, heads: Sequence[ir.Value]) -> list[ir.Value]:
    """Repeat heads until all three have the same number, which serves both broadcasting and grouping."""
    counts = [g.size(tensor, -3) for tensor in heads]
    most = g.Max(*counts)
    return [
        g.Gather(tensor, g.Div(g.Range(0, most, 1), g.Div(most, count)), axis=-3)
        for tensor, count in zip(heads, counts, strict=True)
    ]


def _merge_batch(g: Builder, tensor: ir.Value, batch: ir.Value) -> ir.Value:
    expanded = g.Expand(tensor, g.Concat(batch, [1, 1, 1], axis=0))
    return g.Reshape(expanded, g.Concat(g.ReduceProd(batch), g.Shape(tensor, start=-3), axis=0), allowzero=1)


def _mask_for_merged_batch(g: Builder, mask: ir.Value, batch: ir.Value) -> ir.Value:
    own_batch = list(mask.shape or ())[:-3]
    if any(size != 1 for size in own_batch):
        return _merge_batch(g, mask, batch)
    return g.Squeeze(mask, list(range(len(own_batch)))) if own_batch else mask


def _in_standard_operators(
    g: Builder, heads: Sequence[ir.Value], mask: ir.Value | None, dropout_p: float, is_causal: bool, scale: Any
) -> ir.Value:
    """For what has no kernel. The exporters' own translations lose the dropout, and a fully hidden row's zeros."""
    query, key, value = heads

    def number(item: Any) -> ir.Value:
        return g.cast_like(item if isinstance(item, ir.Value) else g.constant(np.array(item, np.float64)), query)

    factor = g.Reciprocal(g.Sqrt(number(g.size(query, -1)))) if scale is None else number(scale)
    scores = g.MatMul(g.Mul(query, factor), g.Einsum(key, equation="...kd->...dk"))
    if mask is not None:
        is_bool = mask.dtype == ir.DataType.BOOL
        scores = g.Where(mask, scores, number(-math.inf)) if is_bool else g.Add(scores, number(mask))
    if is_causal:
        rows, columns = (g.Range(0, g.size(tensor, -2), 1) for tensor in (query, key))
        scores = g.Where(g.LessOrEqual(columns, g.Unsqueeze(rows, [1])), scores, number(-math.inf))
    visible = g.ReduceSum(g.float32(g.Not(g.IsInf(scores, detect_positive=0))), [-1])
    weights = g.Where(g.Greater(visible, 0.0), g.Softmax(scores, axis=-1), number(0))
    if dropout_p:
        keep = g.GreaterOrEqual(g.RandomUniformLike(weights, dtype=ir.DataType.FLOAT), dropout_p)
        weights = g.Where(keep, g.Div(weights, number(1 - dropout_p)), number(0))
    return g.MatMul(weights, value)
