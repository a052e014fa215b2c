"""The file that `training_step` and `Trainer.save` write: an ONNX model that takes one step.

A graph input `x` with an output `following(x)` is state. It starts from its initializer, or from zeros without one.
The model's metadata holds a `Header` and a checksum.

With accumulation, the graph has two parts. One adds a batch's gradients to their sums. The other reads those sums and
gives the state in `Header.updated`; the trainer runs it after every nth batch, and then clears the sums.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._files.tensors import bytes_of

FORMAT = 2
LOSS = "loss"
EVALUATION_LOSS = "ortops/evaluation_loss"
STEPS = "ortops/steps"
BATCHES = "ortops/batches"
SEED = "ortops/seed"
LEARNING_RATES = "ortops/learning_rates"

_KEY = "ortops.training"


@dataclass(frozen=True)
class Header:
    """Format 1 has `weights` alone."""

    format: int
    # For each key of PyTorch's `state_dict`, its initializer.
    weights: Mapping[str, str]
    # For each of those initializers, the fingerprint of its values at export.
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    # The same for each row of the small ones, from which an exporter may pick rows once and for all.
    row_fingerprints: Mapping[str, Sequence[str]] = field(default_factory=dict)
    accumulate: int = 1
    updated: Sequence[str] = ()
    # Empty if the graph has the output `EVALUATION_LOSS`.
    why_no_evaluation: str = (
        "an earlier ortops exported this training step; it needs a new export by ortops.export.training_step, "
        "and state_dict() takes the trained weights to the PyTorch model"
    )


def following(name: str) -> str:
    return f"ortops/next/{name}"


def optimizer_tensor(parameter: str, kind: str) -> str:
    return f"ortops/{kind}/{parameter}"


def gradient_sum(parameter: str) -> str:
    return optimizer_tensor(parameter, "gradient_sum")


def fingerprint(array: NDArray[Any]) -> str:
    """Of the type and the values in order, but not of the shape, which an exporter may change."""
    digest = hashlib.sha256(array.dtype.name.encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


def row_fingerprints(array: NDArray[Any]) -> list[str]:
    return [fingerprint(row) for row in array.reshape(-1, array.shape[-1])]


def seal(model: ir.Model, header: Header) -> None:
    """Mark `model` as complete. A checkpoint stays in the format of its step, so whatever read that reads it."""
    fields = asdict(header) if header.format > 1 else {"format": 1, "weights": header.weights}
    model.metadata_props[_KEY] = json.dumps({**fields, "sha256": _checksum(model, fields)})


def unseal(model: ir.Model, source: str) -> Header:
    """Check `model`, and return the header that it was sealed with."""
    if _KEY not in model.metadata_props:
        raise ValueError(
            f"{source} is not a training step or a checkpoint; write one with ortops.export.training_step, "
            "which needs the PyTorch model"
        )
    version = None
    try:
        fields = json.loads(model.metadata_props[_KEY])
        if (version := fields["format"]) in range(1, FORMAT + 1):
            checksum = fields.pop("sha256")
            if checksum == _checksum(model, fields):
                return Header(**fields)
    except (ValueError, KeyError, TypeError) as error:
        stated = "" if version is None else f", of format version {version!r},"
        raise ValueError(f"{source} is damaged: its header{stated} or its tensors cannot be read") from error
    if version in range(1, FORMAT + 1):
        raise ValueError(f"{source} is damaged: its content does not match its checksum")
    raise ValueError(f"{source} has format version {version!r}, and this ortops reads 1 to {FORMAT}; upgrade ortops")


def _checksum(model: ir.Model, fields: Mapping[str, Any]) -> str:
    """Covers what the graph means and not its bytes, which another version of protobuf may lay out differently."""
    digest = hashlib.sha256()

    def add(*facts: Any) -> None:
        digest.update(json.dumps(facts).encode())

    def add_tensor(tensor: Any) -> None:
        add(int(tensor.dtype), tensor.shape.numpy())
        digest.update(bytes_of(tensor))

    graph = model.graph
    add(fields if fields["format"] > 1 else fields["weights"], sorted(model.opset_imports.items()))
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
