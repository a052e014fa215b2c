"""Names attention that no rule takes up, so that a report is never silent about it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

import onnx_ir as ir

from ortops._fusion.editing.editor import Editor
from ortops._fusion.editing.report import NearMiss
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import label, op_of, operand, operands, readers, stored_tensor
from ortops._fusion.graph.products import FLOAT_PRODUCTS, INTEGER_PRODUCTS, matrices_of

_RUNTIME_ATTENTION = (
    "PackedAttention PackedMultiHeadAttention DecoderAttention "
    "DecoderMaskedSelfAttention DecoderMaskedMultiHeadAttention LongformerAttention PagedAttention SparseAttention "
    "DynamicSparseAttention SparsePagedAttention QOrderedAttention QOrderedLongformerAttention"
)
_GEMMS = ("Gemm", "com.microsoft::FusedGemm", "com.microsoft::QGemm")
_PRODUCTS = (*FLOAT_PRODUCTS, *INTEGER_PRODUCTS, *_GEMMS)
# A search ends at these, which begin another layer or read no elements.
_BOUNDARIES = frozenset({"Softmax", "Conv", "LayerNormalization", "com.microsoft::MatMulNBits", "Shape", "Size"})
_MOST_STEPS = 12


def runtime_attention(editor: Editor, node: ir.Node) -> None:
    reason = f"it is ONNX Runtime's own {op_of(node)}, which ortops does not model"
    editor.near_misses.append(NearMiss("Attention", label(node), reason))


def cached_attention(editor: Editor, node: ir.Node) -> None:
    reason = f"it is ONNX Runtime's own {op_of(node)}, which can extend a shared cache in place and ours cannot"
    editor.near_misses.append(NearMiss("Attention", label(node), reason))


def why_quantized(product: ir.Node) -> str:
    """The reason for a product of integers. An option can undo the quantization only where the graph itself does it."""
    is_dynamic = op_of(matrices_of(product)[1].producer()) == "DynamicQuantizeLinear"
    cure = "; either of the options unpad and precision would take them in float32" if is_dynamic else ""
    return f"its products are quantized ({product.op_type}){cure}"


def softmax(editor: Editor, node: ir.Node) -> None:
    """A softmax between two products of computed tensors, about which the rule for attention has said nothing."""
    if any(miss.at == label(node) and miss.operator == "Attention" for miss in editor.near_misses):
        return
    before = _way_to_product(editor.facts, node, _producers)
    if (
        before is None
        or _way_to_product(editor.facts, node, lambda n: (r for v in n.outputs for r in readers(v))) is None
    ):
        return
    *between, product = before
    if op_of(product) in INTEGER_PRODUCTS:
        reason = why_quantized(product)
    elif op_of(node) != "Softmax":
        reason = f"its softmax is a {op_of(node)}"
    elif op_of(product) in _GEMMS:
        reason = f"its first product is a {op_of(product)}"
    else:
        reason = f"its scores pass through {', '.join(dict.fromkeys(map(op_of, between[::-1])))}"
    editor.near_misses.append(NearMiss("Attention", label(node), reason))


def _producers(node: ir.Node) -> list[ir.Node]:
    return [producer for value in operands(node) if (producer := value.producer()) is not None]


def _way_to_product(
    facts: Facts, start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> list[ir.Node] | None:
    """The shortest way from `start`, which is not part of it, to a product that is not a linear layer."""
    ways, seen = deque([[start]]), {start}
    while ways:
        way = ways.popleft()
        for node in neighbours(way[-1]):
            if node in seen:
                continue
            seen.add(node)
            if op_of(node) in _PRODUCTS:
                if not any(is_weight(facts, value) for value in matrices_of(node)):
                    return [*way[1:], node]
            elif op_of(node) not in _BOUNDARIES and len(way) < _MOST_STEPS:
                ways.append([*way, node])
    return None


def is_weight(facts: Facts, value: ir.Value) -> bool:
    """Whether this is the stored matrix of a linear layer."""
    passed = ("Transpose", "Cast", "Identity", "DequantizeLinear")
    while (node := value.producer()) is not None and op_of(node) in passed:
        value = operand(node)
    return (value.is_initializer() or stored_tensor(value) is not None) and len(facts.shape(value) or ()) <= 2


RULES: dict[str, tuple[Callable[[Editor, ir.Node], None], ...]] = {
    **dict.fromkeys((f"com.microsoft::{name}" for name in _RUNTIME_ATTENTION.split()), (runtime_attention,)),
    "com.microsoft::GroupQueryAttention": (cached_attention,),
    **dict.fromkeys(("com.microsoft::QLinearSoftmax", "com.microsoft::BiasSoftmax"), (softmax,)),
}
