"""`chunk` and `unbind` can be exported through a sequence, which has no axes to follow. Slices do the same."""

from __future__ import annotations

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, Editor
from ortops._fusion.graph.dims import static
from ortops._fusion.graph.nodes import attribute, blaming, op_of, operand, optional_input


def without_sequences(model: ir.Model) -> Editor:
    """An editor of the model, after each piece with constant bounds has become a `Slice` or a `Gather`."""
    editor, is_changed = Editor(model), False
    for node in [node for node in model.graph if op_of(node) == "SequenceAt"]:
        g = Edit(editor, node)
        with blaming(node):
            piece = _piece(g, node) if model.opset_imports[""] >= g.opset else None
        if piece is not None:
            g.replace(node.outputs[0], piece)
            editor.commit(g)
            is_changed = True
    editor.finish()
    return Editor(model) if is_changed else editor


def _piece(g: Edit, node: ir.Node) -> ir.Value | None:
    split, position = operand(node).producer(), g.facts.scalar(operand(node, 1))
    if split is None or op_of(split) != "SplitToSequence" or position is None or position < 0:
        return None
    index, axis, given = int(position), attribute(split, "axis", 0), optional_input(split, 1)
    if given is None:
        return g.Gather(operand(split), [index] if attribute(split, "keepdims", 1) else index, axis=axis)
    sizes = static(g.facts.sizes(given))
    if sizes is None:
        return None
    sizes = sizes if g.facts.shape(given) else sizes * (index + 1)
    return g.Slice(operand(split), [sum(sizes[:index])], [sum(sizes[: index + 1])], [axis])
