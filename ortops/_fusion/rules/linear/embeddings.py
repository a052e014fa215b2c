"""Turns a look-up in a constant table, plain or quantized, into an `Embedding` node."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.editor import Editor
from ortops._fusion.graph.dims import static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.idioms import constant_scale
from ortops._fusion.graph.nodes import RESHAPES, attribute, label, only_reader, op_of, operand, operands, readers
from ortops._fusion.rules.linear.constants import BYTES, Constant, constant, dequantized
from ortops._fusion.rules.linear.layers import Layer, Pending, Weight, op_name
from ortops._fusion.rules.linear.products import refuse_if_overridable
from ortops._operators import ATTENTION, EMBEDDING, REPAD, ROTARY, UNPAD, UNPADDED_ATTENTION

# A narrower row would mostly be padding.
_NARROWEST = 32
_MOVES = {*RESHAPES, "Transpose", "Slice", "Split", "Concat", "Expand", "Tile", "Cast", op_name(UNPAD), op_name(REPAD)}
_READ_POSITIONS = {op_name(ROTARY), op_name(ATTENTION), op_name(UNPADDED_ATTENTION), "RotaryEmbedding", "Einsum"}


def fuse(pending: Pending, editor: Editor, node: ir.Node) -> None:
    facts, result = editor.facts, node.outputs[0]
    table, gone = constant(facts, operand(node)), []
    shape = static(facts.shape(operand(node))) or ()
    if len(shape) != 2 or attribute(node, "axis", 0) not in (0, -2) or result in pending.fixed:
        return
    if not shape[0] or shape[1] < _NARROWEST or facts.constant(operand(node, 1)) is not None:
        return
    if table is None:
        with editor.attempt(EMBEDDING.name, node):
            refuse_if_overridable(operand(node))
        return
    if facts.dtype(result) in BYTES and (reader := only_reader(result)) is not None:
        table, result, gone = _dequantized(facts, reader, table), reader.outputs[0], [result]
    if table is None or facts.dtype(result) != ir.DataType.FLOAT or _holds_positions(facts, result):
        return
    count, width = shape
    factors, reader = None, only_reader(result)
    scaled = None if reader is None else constant_scale(facts, reader)
    if reader is not None and scaled and facts.shape(reader.outputs[0]) == facts.shape(result):
        factors, result, gone = np.full(count, scaled[1], np.float32), reader.outputs[0], [*gone, result]
    with editor.attempt(EMBEDDING.name, node) as g:
        inputs = {"indices": operand(node, 1), "table": pending.hold(Weight(table.transposed(), label(node), factors))}
        Layer(EMBEDDING, inputs, {"count": count, "width": width}).replace(g, [result], gone)


def _dequantized(facts: Facts, node: ir.Node, table: Constant) -> Constant | None:
    given = [constant(facts, value) for value in operands(node)[1:]]
    parts = [part for part in given if part is not None and part.shape in ((), (1,))]
    if op_of(node) != "DequantizeLinear" or len(parts) != len(given):
        return None
    origin = (table.origin, table.is_flipped, *(part.origin for part in parts))
    return Constant(
        lambda: dequantized(0, table.read(), *(part.read() for part in parts)), table.shape, origin, is_quantized=True
    )


def _holds_positions(facts: Facts, rows: ir.Value) -> bool:
    """Whether the rows become sines, cosines or biases of attention, which are small and must stay exact."""
    found = [rows]
    for value in found:
        for node in readers(value):
            widths = [(facts.shape(item) or [1])[-1] for item in operands(node) if facts.constant(item) is None]
            if op_of(node) in _READ_POSITIONS or (op_of(node) == "Mul" and len(widths) == 2 and 1 not in widths):
                return True
            if op_of(node) in _MOVES:
                found += [output for output in node.outputs if output not in found]
    return False
