"""Moves the layers of a 16-bit model to float32, in which our nodes compute, with casts only where they begin and end.

A stretch begins at a weight or a norm, and takes in the token-wise work that follows. A key-value cache ends it, since
converting the whole cache in every step would cost more than anything gains.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortops._fusion.editing.editor import Editor
from ortops._fusion.graph.nodes import RESHAPES, attribute, blaming, is_used, label, op_of, operand, operands
from ortops._fusion.rules.linear.constants import constant
from ortops._fusion.rules.linear.layers import op_name
from ortops._operators import ATTENTION, REPAD, UNPAD, UNPADDED_ATTENTION

_HALVES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
_NORMS = frozenset({"LayerNormalization", "RMSNormalization"})
_ATTENTIONS = frozenset(map(op_name, (ATTENTION, UNPADDED_ATTENTION)))
_FOLLOWERS = frozenset(
    {
        *RESHAPES,
        *("Transpose", "Slice", "Split", "Gather", "Concat", "Cast", "CastLike", "RotaryEmbedding"),
        *("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "ReduceMean", "ReduceSum"),
        *("Erf", "Tanh", "Sigmoid", "Relu", "Gelu", "Swish"),
        *map(op_name, (UNPAD, REPAD)),
        *_ATTENTIONS,
    }
)


def widen(model: ir.Model, fixed: set[ir.Value]) -> bool:
    """Whether anything changed."""
    editor = Editor(model)
    # For each value of the stretch, the one that holds it in float32, which may be itself.
    wide: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph.all_nodes()):
        with blaming(node):
            if node.outputs and node.outputs[0] not in fixed and _belongs(editor, node, wide):
                _widen(editor, node, wide)
    return bool(editor.finish().fused)


def _belongs(editor: Editor, node: ir.Node, wide: dict[ir.Value, ir.Value]) -> bool:
    op, facts = op_of(node), editor.facts
    if facts.dtype(node.outputs[0]) not in (*_HALVES, ir.DataType.FLOAT):
        return False
    if op in ("MatMul", "Gemm", "Gather"):
        weight = constant(facts, operand(node, 0 if op == "Gather" else 1))
        if weight is not None and len(weight.shape) == 2 and (op != "Gather" or not attribute(node, "axis")):
            return True
    if op in _NORMS or op in _ATTENTIONS:
        is_whole = op in _NORMS or all(value in wide for value in node.inputs[:3])
        return is_whole and not any(map(is_used, node.outputs[1:]))
    if op == "Concat":
        return all(value in wide for value in node.inputs)
    data = node.inputs[:1] if op == "CastLike" else node.inputs
    return op in _FOLLOWERS and any(value in wide for value in data)


def _widen(editor: Editor, node: ir.Node, wide: dict[ir.Value, ir.Value]) -> None:
    facts = editor.facts
    if all(facts.dtype(value) not in _HALVES for value in (*operands(node), *node.outputs)):
        wide.update({value: value for value in node.outputs})
        return
    name = label(node)
    with editor.attempt(node.op_type, node) as g:

        def widened(value: ir.Value | None) -> ir.Value | None:
            if value is None or facts.dtype(value) not in _HALVES:
                return value
            source = value.producer()
            if source is not None and op_of(source) == "Cast" and facts.dtype(operand(source)) == ir.DataType.FLOAT:
                return operand(source)
            return wide.get(value) or g.once(value, lambda: g.float32(value))

        if op_of(node) in ("Cast", "CastLike"):
            results: Sequence[ir.Value] = [g.Identity(widened(operand(node)))]
        else:
            inputs = [widened(value) for value in node.inputs]
            results = g.node(node.op_type, inputs, node.attributes, len(node.outputs), node.domain)
            # An operator of an older opset keeps its older form, until the whole model is converted.
            g.settle()
            g.nodes[-1].version = node.version
            g.facts.learn(g.nodes[-1:])
        for old, new in zip(node.outputs, results, strict=True):
            if is_used(old):
                narrow = g.cast(new, facts.dtype(old) or ir.DataType.FLOAT)
                wide[narrow] = new
                g.replace(old, narrow)
                g.release([old], [new])
    # So that the report can name it.
    if (twin := results[0].producer()) is not None:
        twin.name = name
