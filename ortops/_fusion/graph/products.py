"""The operators that multiply two matrices, with those that ONNX Runtime's optimiser and quantizer write."""

from __future__ import annotations

import onnx_ir as ir

from ortops._fusion.graph.nodes import attribute, op_of, operand

# A `MatMul` that has taken in transposes and a scale, and its former name.
FUSED_PRODUCTS = ("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
FLOAT_PRODUCTS = ("MatMul", "Einsum", *FUSED_PRODUCTS)
INTEGER_PRODUCTS = (
    "MatMulInteger",
    "QLinearMatMul",
    "com.microsoft::MatMulIntegerToFloat",
    "com.microsoft::DynamicQuantizeMatMul",
    "com.microsoft::MatMulInteger16",
)


def equation_of(node: ir.Node) -> str:
    """A product as an `Einsum` would spell it."""
    if op_of(node) not in FUSED_PRODUCTS:
        return str(attribute(node, "equation", "...ik,...kj->...ij"))
    sides = []
    for side, axes in (("A", "ik"), ("B", "kj")):
        first, last = (axes[1], axes[0]) if attribute(node, f"trans{side}") else (axes[0], axes[1])
        sides.append(f"{first}...{last}" if attribute(node, f"transBatch{side}") else f"...{first}{last}")
    return f"{','.join(sides)}->...ij"


def factor_of(node: ir.Node) -> float:
    """What a product multiplies its result by."""
    return float(attribute(node, "alpha", 1.0)) if op_of(node) in FUSED_PRODUCTS else 1.0


def matrices_of(node: ir.Node) -> list[ir.Value]:
    """The two matrices, without the scales and zero points of a quantized product."""
    return [operand(node), operand(node, 3 if op_of(node) == "QLinearMatMul" else 1)] if len(node.inputs) > 1 else []
