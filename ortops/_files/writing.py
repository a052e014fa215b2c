"""From an `ir.Model` to a file or a `ModelProto`, one tensor at a time."""

from __future__ import annotations

import itertools
import os
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import onnx
import onnx_ir as ir

from ortops._files.atomic import atomic_write, check_replaceable, drafting
from ortops._files.data_files import own_data_files, publish_pair, remove
from ortops._files.foreign_types import restore_types
from ortops._files.reading import DATA_FILES, MODEL_FILE
from ortops._files.tensors import (
    SMALL_BYTES,
    bytes_of,
    forget_location,
    map_tensors,
    stored_at,
    tensor_protos,
    tensors_of,
    tensors_read_on_loading,
)
from ortops._text import first_cause, printable

_LIMIT = onnx.checker.MAXIMUM_PROTOBUF
# Offsets in a data file are multiples of a page, so that a runtime can map the weights instead of copying them.
_PAGE = 4096

_LeftOut = list[tuple[onnx.TensorProto, ir.TensorProtocol]]


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now, before any long work, if a model could not be written to `path` and loaded from there."""
    name = os.fspath(path)
    if any("\ud800" <= character <= "\udfff" for character in name):
        raise ValueError(f"cannot write {printable(name)}: ONNX Runtime cannot open a path that is not UTF-8")
    check_replaceable(path)
    suffix = Path(name).suffix
    if name.lower().endswith(".ort"):
        raise ValueError(f"cannot write {name}: ONNX Runtime would take it for its own .ort format; end it in .onnx")
    if onnx.serialization.registry.get_format_from_file_extension(suffix) not in (None, "protobuf"):
        raise ValueError(f"cannot write {name}: onnx.load would take a {suffix} file for text; end it in .onnx")


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all of its weights inside."""
    proto, left_out = _skeleton(model)
    if not _fits(proto, left_out):
        raise ValueError("the model is over 2 GB, more than a ModelProto can hold; pass `output` to write it to a file")
    for stub, tensor in left_out:
        _fill(stub, tensor)
    return proto


def save_model(
    model: ir.Model, path: str | os.PathLike[str], *, external_data: bool = False, data_name: str | None = None
) -> Path | None:
    """Write `model` atomically, and return the data file written beside it, if any. `model` stays usable.

    The weights go into `<path>.data` if that is asked for, or they came from external data or do not fit into 2 GB.
    No file that another model uses is written to; a model that replaces its own file goes on using its data file.
    `data_name` is a free name to give the data file instead, in a folder that nobody reads yet.
    """
    check_writable(path)
    target = Path(path)
    proto, left_out = _skeleton(model)
    protected = {*_files_behind(left_out), *model.meta.get(DATA_FILES, ())}
    if any(_is_same_entry(target.resolve(), path) for path in protected):
        raise ValueError(f"cannot write {target}: it holds the weights of the input")
    if target.resolve() == model.meta.get(MODEL_FILE):
        left_out = _keep_in_place(target.parent.resolve(), left_out)
    if source := model.meta.get(MODEL_FILE):
        protected.add(source)
    # Weights that are converted as they are written still come from the data files.
    is_streamed = model.meta.get(DATA_FILES) and any(isinstance(tensor, ir.LazyTensor) for _, tensor in left_out)
    if external_data or is_streamed or _files_behind(left_out) or not _fits(proto, left_out):
        return _write_external(target, proto, left_out, protected, data_name)
    outdated = own_data_files(target) - protected
    with atomic_write(target) as stream:
        _write_inline(stream, proto, left_out)
    remove(outdated)
    return None


def _is_same_entry(first: Path, second: Path) -> bool:
    """Windows and macOS give one file several real paths. A hard link elsewhere is an entry of its own."""
    try:
        is_named_alike = first.name.lower() == second.name.lower()
        return is_named_alike and first.samefile(second) and first.parent.samefile(second.parent)
    except OSError:
        return first == second


def _files_behind(left_out: _LeftOut) -> set[Path]:
    paths = {tensor.path for _, tensor in left_out if isinstance(tensor, ir.ExternalTensor)}
    return {Path(path).resolve() for path in paths}


def _skeleton(model: ir.Model) -> tuple[onnx.ModelProto, _LeftOut]:
    """The model with a stub for each large tensor, and each stub with the tensor that it stands for."""
    originals = tensors_of(model)
    needed = {id(tensor) for tensor in tensors_read_on_loading(model)}
    numbers = itertools.count()

    def stub(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        number = next(numbers)
        if isinstance(tensor, ir.ExternalTensor) or _is_large(tensor):
            return stored_at(tensor, str(number), 0)
        return tensor

    try:
        map_tensors(model, stub)
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise ValueError(f"the model is corrupt and cannot be written: {first_cause(error)}") from error
    finally:
        restored = iter(originals)
        map_tensors(model, lambda _: next(restored))
    restore_types(proto)
    left_out = []
    for placeholder in list(filter(onnx.external_data_helper.uses_external_data, tensor_protos(proto))):
        tensor = originals[int(placeholder.external_data[0].value)]
        if id(tensor) in needed:
            _fill(placeholder, tensor)
        else:
            left_out.append((placeholder, tensor))
    return proto, left_out


def _fill(stub: onnx.TensorProto, tensor: ir.TensorProtocol) -> None:
    forget_location(stub)
    stub.raw_data = bytes_of(tensor)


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
        if isinstance(tensor, ir.ExternalTensor) and (location := _location_in(folder, Path(tensor.path))):
            _point(stub, location, tensor.offset or 0, tensor.nbytes)
        else:
            others.append((stub, tensor))
    return others


def _location_in(folder: Path, file: Path) -> str | None:
    location = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else None
    return location if location and not PureWindowsPath(location).anchor else None


def _write_external(
    target: Path, proto: onnx.ModelProto, left_out: _LeftOut, protected: set[Path], data_name: str | None
) -> Path:
    offsets: list[int] = []

    def model_naming(location: str) -> bytes:
        for (stub, tensor), offset in zip(left_out, offsets, strict=True):
            _point(stub, location, offset, tensor.nbytes)
        content: bytes = proto.SerializeToString()
        return content

    with drafting(target) as draft:
        data = draft.stream
        for _, tensor in left_out:
            data.write(bytes(-data.tell() % _PAGE))
            offsets.append(data.tell())
            if isinstance(tensor, ir.ExternalTensor):
                tensor.tofile(data)
            else:
                data.write(bytes_of(tensor))
        draft.flush_to_disk()
        if data_name is None:
            return publish_pair(target, draft, model_naming, protected)
        draft.publish(target.with_name(data_name))
    with atomic_write(target) as stream:
        stream.write(model_naming(data_name))
    return target.with_name(data_name)


def _point(stub: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    stub.ClearField("external_data")
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        stub.external_data.add(key=key, value=str(value))
