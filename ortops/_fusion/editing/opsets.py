"""Brings a model from opset 11 or later to 18, in place.

`onnx.version_converter` works on a serialised copy, so it cannot take large models, and it skips local functions.
Between these versions few operators changed in a way that an existing node would notice.
"""

from __future__ import annotations

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, Editor
from ortops._fusion.graph.nodes import attribute, blaming, op_of, operand, optional_input
from ortops._operators.bodies import root_graphs
from ortops._operators.signature import MIN_OPSET

_OLDEST_OPSET = 11

_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
# The attribute that became the second input.
_NOW_AN_INPUT = {
    **{f"Reduce{kind}": "axes" for kind in _REDUCTIONS},
    "Squeeze": "axes",
    "Unsqueeze": "axes",
    "Split": "split",
    "Dropout": "ratio",
}


def why_not_convertible(model: ir.Model) -> str | None:
    opset = model.opset_imports.get("", MIN_OPSET)
    if opset < _OLDEST_OPSET:
        return f"the model has opset {opset}; convert it to {_OLDEST_OPSET} or later first"
    for node in _old_nodes(model) if opset < MIN_OPSET else ():
        if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            return f"a Resize uses tf_half_pixel_for_nn, which opset {MIN_OPSET} lacks"
        if op_of(node) == "BatchNormalization" and len(node.outputs) > 1 and opset < 14:
            return f"a BatchNormalization in training mode has other outputs at opset {MIN_OPSET}"
    return None


def convert(editor: Editor) -> None:
    model, opset = editor.model, editor.model.opset_imports[""]
    for node in _old_nodes(model):
        with blaming(node):
            _convert_node(editor, node, opset)
    for graph in root_graphs(model):
        if "" in graph.opset_imports:
            graph.opset_imports[""] = MIN_OPSET


def _convert_node(editor: Editor, node: ir.Node, opset: int) -> None:
    g, op = Edit(editor, node), op_of(node)
    if (moved := node.attributes.pop(_NOW_AN_INPUT.get(op, ""), None)) is not None:
        _set_input(node, 1, g.node("Constant", [], {f"value_{moved.type.name.lower()}": _renamed(moved)})[0])
    if op == "Split" and optional_input(node, 1) is None:
        node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
    elif op == "RoiAlign" and opset < 16:
        name = "coordinate_transformation_mode"
        node.attributes[name] = ir.AttrString(name, "output_half_pixel")
    elif op == "Resize" and opset < 13 and optional_input(node, 3) is not None:
        # The scales had to be given, as an empty tensor, and now must not be.
        _set_input(node, 2, None)
    elif op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        _flatten_first(g, node)
    if g.nodes:
        editor.commit(g)


def _old_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = (node for graph in root_graphs(model) for node in graph.all_nodes())
    return [node for node in nodes if not node.domain and (node.version or 0) < MIN_OPSET]


def _renamed(moved: ir.Attr) -> object:
    """An attribute's value, or the reference that `Builder` expects for one of the enclosing function."""
    return ir.RefAttr(moved.ref_attr_name, moved.ref_attr_name, moved.type) if moved.ref_attr_name else moved.value


def _set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def _flatten_first(g: Edit, node: ir.Node) -> None:
    """Before opset 13, these operators took all axes from `axis` on as one."""
    data = operand(node)
    given = node.attributes.get("axis")
    axis = 1 if given is None else _renamed(given)
    # The facts of a function's values are those of its last call only.
    shape = g.facts.shape(data) if node.graph is g.model.graph else None
    if axis == -1 or (shape is not None and axis == len(shape) - 1):
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
        return
    rows = g.node(node.op_type, [g.Flatten(data, axis=axis)], {"axis": -1})[0]
    g.replace(node.outputs[0], g.Reshape(rows, g.Shape(data), allowzero=1))
