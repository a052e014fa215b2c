"""What the rules for ONNX Runtime's own operators share."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph.nodes import is_used


def check_modelled(
    node: ir.Node, inputs: int, outputs: Collection[int] = (0,), read: Collection[str] = (), **only: object
) -> None:
    """Leave a node alone unless its rule has `read` each attribute, or it has the `only` value that the rule knows."""
    for name, given in node.attributes.items():
        if name not in read and (name not in only or given.value != only[name]):
            raise NearMissError(f"ortops does not model the attribute {name} of its {node.op_type}")
    for index, value in enumerate(node.inputs):
        if index >= inputs and value is not None:
            raise NearMissError(f"ortops does not model input {index} of its {node.op_type}")
    for index, value in enumerate(node.outputs):
        if index not in outputs and is_used(value):
            raise NearMissError(f"ortops does not model output {index} of its {node.op_type}")
