"""From an `ir.Model` to a file or a `ModelProto`, one tensor at a time."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from ortops._files.atomic import atomic_write, check_writable, flush_to_disk
from ortops._files.reading import DATA_FILES, MODEL_FILE
from ortops._files.tensors import (
    SMALL_BYTES,
    bytes_of,
    forget_location,
    map_tensors,
    stored_at,
    tensor_protos,
    tensors_of,
)
from ortops._text import first_cause

_LIMIT = onnx.checker.MAXIMUM_PROTOBUF
# Offsets in a data file are multiples of a page, so that a runtime can map the weights instead of copying them.
_PAGE = 4096

_LeftOut = list[tuple[onnx.TensorProto, ir.TensorProtocol]]


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all of its weights inside."""
    proto, left_out = _skeleton(model)
    if not _fits(proto, left_out):
        raise ValueError("the model is over 2 GB, more than a ModelProto can hold; pass `output` to write it to a file")
    for stub, tensor in left_out:
        forget_location(stub)
        stub.raw_data = bytes_of(tensor)
    return proto


def save_model(model: ir.Model, path: str | os.PathLike[str], *, external_data: bool = False) -> Path | None:
    """Write `model` atomically, and return the data file written beside it, if any. `model` stays usable.

    The weights go into `<path>.data` if that is asked for, or they came from external data or do not fit into 2 GB.
    A data file that the model was read from is never written to; a model that replaces its own file goes on using it.
    """
    check_writable(path)
    target = Path(path)
    proto, left_out = _skeleton(model)
    protected = {*_files_behind(left_out), *model.meta.get(DATA_FILES, ())}
    if target.resolve() in protected:
        raise ValueError(f"cannot write {target}: it holds the weights of the input")
    if target.resolve() == model.meta.get(MODEL_FILE):
        left_out = _keep_in_place(target.parent.resolve(), left_out)
    if not external_data and not _files_behind(left_out) and _fits(proto, left_out):
        with atomic_write(target) as stream:
            _write_inline(stream, proto, left_out)
        return None
    protected.add(model.meta.get(MODEL_FILE))
    names = (target.with_name(f"{target.name}{f'.{n}' if n else ''}.data") for n in itertools.count())
    data_file = next(name for name in names if name.resolve() not in protected)
    _write_external(target, data_file, proto, left_out)
    return data_file


def _files_behind(left_out: _LeftOut) -> set[Path]:
    paths = {tensor.path for _, tensor in left_out if isinstance(tensor, ir.ExternalTensor)}
    return {Path(path).resolve() for path in paths}


def _skeleton(model: ir.Model) -> tuple[onnx.ModelProto, _LeftOut]:
    """The model with a stub for each large tensor, and each stub with the tensor that it stands for."""
    originals = tensors_of(model)
    numbers = itertools.count()

    def stub(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        number = next(numbers)
        return (
            stored_at(tensor, str(number), 0) if isinstance(tensor, ir.ExternalTensor) or _is_large(tensor) else tensor
        )

    try:
        map_tensors(model, stub)
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise ValueError(f"the model is corrupt and cannot be written: {first_cause(error)}") from error
    finally:
        restored = iter(originals)
        map_tensors(model, lambda _: next(restored))
    stubs = filter(onnx.external_data_helper.uses_external_data, tensor_protos(proto))
    return proto, [(stub, originals[int(stub.external_data[0].value)]) for stub in stubs]


def _is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= SMALL_BYTES


def _fits(proto: onnx.ModelProto, left_out: _LeftOut) -> bool:
    size: int = proto.ByteSize() + sum(tensor.nbytes for _, tensor in left_out)
    return size <= _LIMIT


def _write_inline(stream: BinaryIO, proto: onnx.ModelProto, left_out: _LeftOut) -> None:
    """Write one file. `SerializeToString` would need three more copies of the weights, so frame them here."""
    # A stub is the same Python object each time that it is read from `proto`, for as long as `left_out` holds it.
    tensors = {id(stub): tensor for stub, tensor in left_out}
    initializers = [(initializer, tensors.pop(id(initializer), None)) for initializer in proto.graph.initializer]
    for stub, tensor in left_out:
        forget_location(stub)
        if id(stub) in tensors:
            stub.raw_data = bytes_of(tensor)
    pieces = []
    for initializer, weights in initializers:
        head, size = initializer.SerializeToString(), 0 if weights is None else weights.nbytes
        if weights is not None:
            head += _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, size)
        pieces.append((_field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + size) + head, weights, size))
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    # The opsets go behind the graph, as in any other model, so that a file cut short is never a valid one.
    ending = onnx.ModelProto(opset_import=proto.opset_import).SerializeToString()
    proto.ClearField("opset_import")
    total = len(graph) + sum(len(head) + size for head, _, size in pieces)
    stream.write(proto.SerializeToString() + _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, total) + graph)
    for head, weights, _ in pieces:
        stream.write(head)
        if weights is not None:
            stream.write(bytes_of(weights))
    stream.write(ending)


def _field(number: int, length: int) -> bytes:
    """What protobuf puts before `length` bytes of a field: its key, then the length in groups of seven bits."""
    encoded = bytearray([number << 3 | 2])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _keep_in_place(folder: Path, left_out: _LeftOut) -> _LeftOut:
    """Point the stubs at the data files that are in `folder` already, and return the others."""
    others = []
    for stub, tensor in left_out:
        if isinstance(tensor, ir.ExternalTensor) and Path(tensor.path).is_relative_to(folder):
            _point(stub, Path(tensor.path).relative_to(folder).as_posix(), tensor.offset or 0, tensor.nbytes)
        else:
            others.append((stub, tensor))
    return others


def _write_external(target: Path, data_file: Path, proto: onnx.ModelProto, left_out: _LeftOut) -> None:
    # Both files are complete on disk before either takes its place, the data first.
    with atomic_write(target) as stream, atomic_write(data_file) as data:
        for stub, tensor in left_out:
            data.write(bytes(-data.tell() % _PAGE))
            _point(stub, data_file.name, data.tell(), tensor.nbytes)
            if isinstance(tensor, ir.ExternalTensor):
                tensor.tofile(data)
            else:
                data.write(bytes_of(tensor))
        stream.write(proto.SerializeToString())
        flush_to_disk(stream)


def _point(stub: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    stub.ClearField("external_data")
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        stub.external_data.add(key=key, value=str(value))
