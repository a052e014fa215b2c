"""The types and shapes of ONNX Runtime's own operators, whose schemas onnx does not have."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortops._fusion.graph.dims import Dim, Shape, quotient
from ortops._fusion.graph.knowledge import Fact, Knowledge
from ortops._fusion.graph.nodes import attribute, operand, optional_input

VENDOR = "com.microsoft"


def _shape(facts: Knowledge, node: ir.Node, index: int, *ranks: int) -> Shape | None:
    value = optional_input(node, index)
    shape = None if value is None else facts.shape(value)
    return shape if shape and (not ranks or len(shape) in ranks) else None


def _rows(facts: Knowledge, node: ir.Node, width: Dim | None, dtype: ir.DataType | None) -> Fact:
    """A row of `width` for each token of the first input."""
    tokens = _shape(facts, node, 0, 2, 3)
    batch, length = tokens[:2] if tokens else (facts.unknown(), facts.unknown())
    return Fact(dtype, (batch, length, width or facts.unknown()))


def _projecting_attention(facts: Knowledge, node: ir.Node) -> list[Fact]:
    weight, widths = _shape(facts, node, 1, 2), attribute(node, "qkv_hidden_sizes")
    width = widths[-1] if widths else weight and quotient(weight[1], 3)
    return [_rows(facts, node, width or None, facts.dtype(operand(node, 2 if node.op_type == "QAttention" else 0)))]


def _multi_head_attention(facts: Knowledge, node: ir.Node) -> list[Fact]:
    value = _shape(facts, node, 2, 3, 4)
    width = None if value is None else value[2] if len(value) == 3 else value[1] * value[3]
    return [_rows(facts, node, width, facts.dtype(operand(node)))]


def _group_query_attention(facts: Knowledge, node: ir.Node) -> list[Fact]:
    query, heads = _shape(facts, node, 0, 3), attribute(node, "num_heads", 0)
    packed_heads = 0 if optional_input(node, 1) else 2 * attribute(node, "kv_num_heads", 0)
    dtype = facts.dtype(operand(node))
    return [_rows(facts, node, quotient(query[2] * heads, heads + packed_heads), dtype) if query else Fact(dtype)]


def _embedding_norm(facts: Knowledge, node: ir.Node) -> list[Fact]:
    table = _shape(facts, node, 2, 2)
    dtype = facts.dtype(operand(node, 8 if node.op_type == "QEmbedLayerNormalization" else 2))
    rows = _rows(facts, node, table[1] if table else None, dtype)
    return [rows, Fact(ir.DataType.INT32, rows.shape and rows.shape[:1]), rows]


def _skip_norm(facts: Knowledge, node: ir.Node) -> list[Fact]:
    like = Fact(facts.dtype(operand(node)), facts.shape(operand(node)))
    return [like, Fact(), Fact(), like]


def _quantized_product(facts: Knowledge, node: ir.Node) -> list[Fact]:
    left, right, dtype = _shape(facts, node, 0), _shape(facts, node, 1), facts.dtype(operand(node, 2))
    if left is None or right is None or len(right) < 2:
        return [Fact(dtype)]
    return [Fact(dtype, (*facts.broadcast([left[:-2], right[:-2]]), *left[-2:-1], right[-1]))]


def _gemm(facts: Knowledge, node: ir.Node) -> list[Fact]:
    left, right = _shape(facts, node, 0, 2), _shape(facts, node, 1, 2)
    rows, columns = bool(attribute(node, "transA")), not attribute(node, "transB")
    return [Fact(facts.dtype(operand(node)), (left[rows], right[columns]) if left and right else None)]


def _block_gather(facts: Knowledge, node: ir.Node) -> list[Fact]:
    table, indices = _shape(facts, node, 0, 2), facts.shape(operand(node, 1))
    dtype = facts.dtype(operand(node, 2))
    if table is None or indices is None or attribute(node, "gather_axis", 0) != 0:
        return [Fact(dtype)]
    per_byte = 8 // attribute(node, "bits", 4) if facts.dtype(operand(node)) == ir.DataType.UINT8 else 1
    return [Fact(dtype, (*indices, table[1] * per_byte))]


_BY_NAME: dict[str, Callable[[Knowledge, ir.Node], Sequence[Fact]]] = {
    **dict.fromkeys(("Attention", "QAttention"), _projecting_attention),
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embedding_norm),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _quantized_product),
    "FusedGemm": _gemm,
    "GatherBlockQuantized": _block_gather,
}
RULES = {f"{VENDOR}::{name}": rule for name, rule in _BY_NAME.items()}
