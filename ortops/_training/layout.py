"""The file that `training_step` and `Trainer.save` write: an ONNX model that takes one step.

A graph input `x` with an output `following(x)` is state. It starts from its initializer, or from zeros without one.
The model's metadata holds the format version, PyTorch's names for the weights, and a checksum.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops._files.tensors import bytes_of

FORMAT = 1
LOSS = "loss"
STEPS = "ortops/steps"
SEED = "ortops/seed"
LEARNING_RATES = "ortops/learning_rates"

_KEY = "ortops.training"


def following(name: str) -> str:
    return f"ortops/next/{name}"


def optimizer_tensor(parameter: str, kind: str) -> str:
    return f"ortops/{kind}/{parameter}"


def seal(model: ir.Model, weights: Mapping[str, str]) -> None:
    """Mark `model` as complete. `weights` maps each key of PyTorch's `state_dict` to an initializer."""
    header = {"format": FORMAT, "weights": dict(weights), "sha256": _checksum(model, weights)}
    model.metadata_props[_KEY] = json.dumps(header)


def unseal(model: ir.Model, source: str) -> dict[str, str]:
    """Check `model`, and return the `weights` that it was sealed with."""
    if _KEY not in model.metadata_props:
        raise ValueError(
            f"{source} is not a training step or a checkpoint; write one with ortops.export.training_step, "
            "which needs the PyTorch model"
        )
    try:
        header = json.loads(model.metadata_props[_KEY])
        version = header["format"]
        is_whole = version != FORMAT or header["sha256"] == _checksum(model, header["weights"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{source} is damaged: its header or its tensors cannot be read") from error
    if version != FORMAT:
        raise ValueError(f"{source} has format version {version!r}, and this ortops reads {FORMAT}; upgrade ortops")
    if not is_whole:
        raise ValueError(f"{source} is damaged: its content does not match its checksum")
    return dict(header["weights"])


def _checksum(model: ir.Model, weights: Mapping[str, str]) -> str:
    """Covers what the graph means and not its bytes, which another version of protobuf may lay out differently."""
    digest = hashlib.sha256()

    def add(*facts: Any) -> None:
        digest.update(json.dumps(facts).encode())

    def add_tensor(tensor: Any) -> None:
        add(int(tensor.dtype), tensor.shape.numpy())
        digest.update(bytes_of(tensor))

    graph = model.graph
    add(weights, sorted(model.opset_imports.items()))
    for value in (*graph.inputs, *graph.outputs):
        add(value.name, int(value.dtype or 0), [str(size) for size in value.shape or ()])
    for name in sorted(graph.initializers):
        add(name)
        add_tensor(graph.initializers[name].const_value)
    for node in graph.all_nodes():
        add(node.domain, node.op_type, [value.name if value else "" for value in (*node.inputs, *node.outputs)])
        for name, attribute in sorted(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                add_tensor(attribute.value)
            elif attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
                add(name, np.asarray(attribute.value, "<f4").tobytes().hex())
            elif attribute.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
                add(name, np.asarray(attribute.value, np.int64).tolist())
            elif attribute.type == ir.AttributeType.STRING:
                add(name, attribute.value)
    return digest.hexdigest()
