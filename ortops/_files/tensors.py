"""Finding and swapping the tensors of a model, wherever they are kept."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from ortops._operators.bodies import root_graphs

# Smaller tensors always stay in the model file: shape inference cannot read external ones.
SMALL_BYTES = 1024
_LONGEST_LIST = 2**17


def map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Put `change(tensor)` in the place of every initializer and tensor attribute, in a fixed order."""
    for root in root_graphs(model):
        for graph in (root, *root.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = change(value.const_value)
            for node in graph:
                for name, old in list(node.attributes.items()):
                    if old.type == ir.AttributeType.TENSOR and not old.is_ref():
                        node.attributes[name] = ir.AttrTensor(name, change(old.value), old.doc_string)
                    elif old.type == ir.AttributeType.TENSORS and not old.is_ref():
                        node.attributes[name] = ir.AttrTensors(name, [change(t) for t in old.value], old.doc_string)


def tensors_of(model: ir.Model) -> list[ir.TensorProtocol]:
    found: list[ir.TensorProtocol] = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    map_tensors(model, note)
    return found


def tensors_read_on_loading(model: ir.Model) -> list[ir.TensorProtocol]:
    """The tensors that shape inference or a kernel may read from the model file itself, whatever their size."""
    # Sizes, axes and pads are lists of integers. Constant folding and functions hide which lists end up as such.
    found = [
        tensor
        for tensor in tensors_of(model)
        if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32)
        and len(tensor.shape) <= 1
        and tensor.size <= _LONGEST_LIST
    ]
    for node in (node for graph in root_graphs(model) for node in graph.all_nodes() if node.op_type != "Constant"):
        for attribute in (attribute for attribute in node.attributes.values() if not attribute.is_ref()):
            if attribute.type == ir.AttributeType.TENSOR:
                found.append(attribute.value)
            elif attribute.type == ir.AttributeType.TENSORS:
                found.extend(attribute.value)
    return found


def tensor_protos(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor in a serialized model."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto | onnx.StringStringEntryProto):
        for field, content in message.ListFields():
            if field.message_type is not None:
                for part in [content] if isinstance(content, Message) else content:
                    yield from tensor_protos(part)


def stored_at(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    """The same tensor as a reference into a file."""
    return ir.ExternalTensor(
        location,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def bytes_of(tensor: ir.TensorProtocol) -> bytes:
    if isinstance(tensor, ir.ExternalTensor):
        # Its `tobytes` would keep a memory map, and so an open file, for each tensor.
        buffer = io.BytesIO()
        tensor.tofile(buffer)
        return buffer.getvalue()
    data = tensor.tobytes()
    if len(data) != tensor.nbytes:
        raise ValueError(f"tensor {tensor.name!r} is corrupt: it has {len(data)} bytes and needs {tensor.nbytes}")
    return data


def forget_location(proto: onnx.TensorProto) -> None:
    proto.ClearField("external_data")
    proto.ClearField("data_location")
