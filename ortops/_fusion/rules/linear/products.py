"""Finds a product with a constant weight, in each of its spellings."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, only_reader, op_of, operand, operands, optional_input
from ortops._fusion.graph.shape_rules import product_labels
from ortops._fusion.rules.linear.constants import Constant, constant, dequantized, other_operand

PRODUCTS = ("MatMul", "Gemm", "Einsum", "MatMulInteger")


@dataclass(frozen=True)
class Product:
    """`result = factor * input @ weight + addend_factor * addend`."""

    input: ir.Value
    weight: Constant
    result: ir.Value
    factor: float = 1.0
    addend: ir.Value | None = None
    addend_factor: float = 1.0


def product_at(facts: Facts, node: ir.Node) -> Product | None:
    """None if the node has no weight at all. Raises `NearMissError` if it has one that cannot be taken."""
    if op_of(node) == "Einsum" and len(node.inputs) != 2:
        return None
    x, stored = operand(node), operand(node, 1)
    left = constant(facts, x)
    is_on_the_left = left is not None and len(left.shape) == 2 and 1 not in left.shape
    if is_on_the_left and op_of(node) == "Einsum":
        x, stored = stored, x
    weight = constant(facts, stored)
    if weight is None:
        refuse_if_overridable(stored)
        if is_on_the_left:
            raise NearMissError("its weight stands on the left, so that a token is a column")
        return None
    if op_of(node) == "Einsum" and len(weight.shape) < 2:
        return None  # such as the frequencies of rotary positions
    if op_of(node) == "MatMul" and set(weight.shape[:-2]) == {1} and len(weight.shape) <= len(facts.shape(x) or ()):
        weight = weight.reshaped(weight.shape[-2:])
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise NearMissError(f"its weight has the shape {list(weight.shape)}")
    if op_of(node) == "MatMulInteger":
        return _quantized(facts, node, weight)
    if (dtype := facts.dtype(stored)) != ir.DataType.FLOAT:
        raise NearMissError(f"it computes in {dtype.name if dtype else 'an unknown type'}")
    if op_of(x.producer()) == "DequantizeLinear":
        raise NearMissError("its input is quantized with a calibrated scale, for the engine's own integer product")
    if op_of(node) == "MatMul":
        return Product(x, weight, node.outputs[0])
    if op_of(node) == "Einsum":
        return Product(x, _as_multiplied(facts, node, x, weight), node.outputs[0])
    if attribute(node, "transA"):
        raise NearMissError("its input is transposed")
    weight = weight.transposed() if attribute(node, "transB") else weight
    alpha, beta = (float(attribute(node, name, 1.0)) for name in ("alpha", "beta"))
    return Product(x, weight, node.outputs[0], alpha, optional_input(node, 2) if beta else None, beta)


def _as_multiplied(facts: Facts, einsum: ir.Node, x: ir.Value, weight: Constant) -> Constant:
    """The matrix [K, N] of an `Einsum` that replaces the last axis of `x`."""
    labels = product_labels(facts, einsum)
    if labels is not None:
        (rows, matrix), result = labels[:2] if x is einsum.inputs[0] else labels[1::-1], labels[2]
        keeps_tokens = rows and result and rows[:-1] == result[:-1] and len({*rows, *result}) == len(rows) + 1
        if keeps_tokens and {*matrix} == {rows[-1], result[-1]}:
            weight = weight if matrix[0] == rows[-1] else weight.transposed()
            # An axis of 1 would be broadcast.
            if (facts.shape(x) or [0])[-1] == weight.shape[0]:
                return weight
    raise NearMissError("its equation does not just replace the last axis of its input")


def refuse_if_overridable(value: ir.Value) -> None:
    while (node := value.producer()) is not None and op_of(node) in ("Transpose", "Cast", "Identity"):
        value = operand(node)
    if value.is_initializer() and value.is_graph_input():
        raise NearMissError("its weight is also an input of the model, which a caller may override")


def _quantized(facts: Facts, node: ir.Node, stored: Constant) -> Product:
    """`Cast(MatMulInteger(q, w)) * (scale * weight_scale)`, where `q` and `scale` come from `DynamicQuantizeLinear`."""
    quantizer = operand(node).producer()
    if quantizer is None or op_of(quantizer) != "DynamicQuantizeLinear":
        raise NearMissError("its input is not quantized by DynamicQuantizeLinear")
    cast = only_reader(node.outputs[0])
    result = cast.outputs[0] if cast is not None and op_of(cast) == "Cast" else None
    mul = only_reader(result) if result is not None and facts.dtype(result) == ir.DataType.FLOAT else None
    factors = [other_operand(mul, result)] if result is not None and mul is not None and op_of(mul) == "Mul" else []
    if factors and (inner := factors[0].producer()) is not None and op_of(inner) == "Mul":
        factors = operands(inner)
    others = [value for value in factors if value is not quantizer.outputs[1]]
    given = [constant(facts, value) for value in (*others, *operands(node)[3:])]
    parts = [part for part in given if part is not None and part.shape in ((), (1,), stored.shape[1:])]
    is_plain = optional_input(node, 2) is quantizer.outputs[2] and len(others) == 1 and len(factors) == 2
    if mul is None or not is_plain or len(parts) != len(given):
        raise NearMissError("its scales and zero points are not those of a dynamically quantized layer")
    weight = Constant(
        lambda: dequantized(1, stored.read(), *(part.read() for part in parts)),
        stored.shape,
        (stored.origin, stored.is_flipped, *(part.origin for part in parts)),
        is_quantized=True,
    )
    return Product(operand(quantizer), weight, mul.outputs[0])
