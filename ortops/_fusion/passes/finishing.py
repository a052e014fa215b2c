"""The last two passes, which make a model with our nodes a valid file that also runs without the library."""

from __future__ import annotations

import onnx_ir as ir

from ortops._fusion.editing import opsets
from ortops._fusion.editing.editor import Editor
from ortops._fusion.editing.report import Report
from ortops._operators.bodies import attach_bodies, our_nodes
from ortops._operators.signature import MIN_OPSET
from ortops._options import Options


def raise_opset(model: ir.Model, _: Options) -> Report:
    opset = model.opset_imports.get("", MIN_OPSET)
    is_edited = any(not node.domain and (node.version or 0) >= MIN_OPSET for node in model.graph.all_nodes())
    if opset >= MIN_OPSET or not (is_edited or any(our_nodes(model))):
        return Report()
    editor = Editor(model)
    opsets.convert(editor)
    editor.finish()
    return Report(notes=(f"Converted the model from opset {opset} to {MIN_OPSET}, which ortops nodes need.",))


def add_bodies(model: ir.Model, _: Options) -> Report:
    attach_bodies(model)
    return Report()
