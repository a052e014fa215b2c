"""From a path or a `ModelProto` to an `ir.Model`, with the reason when that cannot be done."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ortops._files.foreign_types import with_types_set_aside
from ortops._files.tensors import SMALL_BYTES, bytes_of, forget_location, map_tensors, stored_at, tensors_of
from ortops._operators.bodies import root_graphs
from ortops._text import first_cause

# Keys in `model.meta`: the real paths of the files that a model was read from.
MODEL_FILE = "ortops.model_file"
DATA_FILES = "ortops.data_files"
DATA_LOCATIONS = "ortops.data_locations"  # the same files as the model names them

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "a Git LFS pointer, not the file itself; fetch it with `git lfs pull`"
_IR_VERSION_FIELD = b"\x08"
_OTHER_FORMATS = (
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint"),
    (0, b"\x1f\x8b", "a gzip archive"),
    (0, b"GGUF", "a GGUF file"),
    (0, b"<", "HTML or XML"),
    (4, b"ORTM", "ONNX Runtime's .ort format"),
    (8, b'{"', "a safetensors file"),
)


def load_model(source: onnx.ModelProto | str | os.PathLike[str]) -> ir.Model:
    """A sorted model that can be changed without changing `source`. External weights stay on disk."""
    if isinstance(source, onnx.ModelProto):
        model = _deserialize(source, "the model")
        map_tensors(model, _borrowed)
        return model
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"expected an onnx.ModelProto or a path, got {type(source).__name__}")
    path = Path(source)
    model = _deserialize(_parse(path), str(path))
    real_paths: dict[str, Path] = {}

    def locate(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location = os.fspath(tensor.location)
        if location not in real_paths:
            real_paths[location] = _data_file(path, location).resolve()
        return _checked(tensor, real_paths[location], f"{path}: its external data {location!r}")

    map_tensors(model, locate)
    model.meta.update(
        {MODEL_FILE: path.resolve(), DATA_FILES: set(real_paths.values()), DATA_LOCATIONS: list(real_paths)}
    )
    return model


def _head(path: Path, label: str) -> bytes:
    """The first bytes of a file that must be there."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"{label} is {'a folder' if path.is_dir() else 'not a regular file'}")
        with path.open("rb") as stream:
            head = stream.read(len(_LFS_POINTER))
    except FileNotFoundError:
        cause = "is a link to a file that does not exist" if path.is_symlink() else "is missing: no such file"
        raise FileNotFoundError(f"{label} {cause}") from None
    except OSError as error:
        raise type(error)(f"{label} cannot be read: {error.strerror}") from None
    if head == _LFS_POINTER:
        raise ValueError(f"{label} is {_LFS_ADVICE}")
    return head


def _parse(path: Path) -> onnx.ModelProto:
    head = _head(path, str(path))
    if not head:
        raise ValueError(f"{path} is empty")
    looks_right = head.startswith(_IR_VERSION_FIELD)
    for start, magic, name in _OTHER_FORMATS:
        if not looks_right and head.startswith(magic, start):
            raise ValueError(f"{path} is not an ONNX model: it looks like {name}")
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(f"{path} is not an ONNX model: over 2 GB, weights have to be in an external data file")
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = onnx.ModelProto()
    if proto.HasField("graph") and proto.opset_import:
        return proto
    raise ValueError(f"{path} is {'truncated or corrupt, so it is ' if looks_right else ''}not an ONNX model")


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.HasField("graph"):
        raise ValueError(f"{label} has no graph")
    if proto.graph.sparse_initializer or proto.training_info:
        raise ValueError(f"{label} has sparse initializers or training_info, which ortops cannot keep")
    try:
        with _silenced(logging.getLogger(ir.serde.__name__)):
            model = ir.serde.deserialize_model(with_types_set_aside(proto))
    except (ir.serde.SerdeError, ValueError) as error:
        if _is_unsupported(error):
            raise ValueError(f"{label} holds what ortops cannot keep: {first_cause(error).split('.')[0]}") from error
        raise ValueError(f"{label} is not a valid ONNX model: {first_cause(error)}") from error
    # The standard domain has two names. onnx-ir settles on one for the nodes, but not for the imports.
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        if "ai.onnx" in imports:
            imports.setdefault("", imports.pop("ai.onnx"))
    for tensor in tensors_of(model):
        if tensor.dtype == ir.DataType.UNDEFINED:
            raise ValueError(f"{label} is not a valid ONNX model: the tensor {tensor.name!r} has no type")
    _check_connected(model, label)
    _sort(model, label)
    return model


def _is_unsupported(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, NotImplementedError) or _is_unsupported(error.__cause__))


@contextmanager
def _silenced(logger: logging.Logger) -> Iterator[None]:
    """onnx-ir warns, with unescaped names, of the faults that we go on to report."""

    def never(_: logging.LogRecord) -> bool:
        return False

    logger.addFilter(never)
    try:
        yield
    finally:
        logger.removeFilter(never)


def _check_connected(model: ir.Model, label: str) -> None:
    nodes = ir.traversal.RecursiveGraphIterator(model.graph)
    for value in (*model.graph.outputs, *(value for node in nodes for value in node.inputs)):
        if value is not None and value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"{label} is not a valid ONNX model: nothing produces {value.name!r}")


def _sort(model: ir.Model, label: str) -> None:
    """Float16 converters append their casts at the end, and ONNX Runtime lets that pass."""
    try:
        for graph in root_graphs(model):
            graph.sort()
    except ValueError as error:
        raise ValueError(f"{label} is not a valid ONNX model: its nodes form a cycle") from error


def _borrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The caller's tensor, not copied, behind a name of its own: renaming it would write into their proto."""
    if isinstance(tensor, ir.ExternalTensor):
        raise ValueError(
            f"the model's external data {os.fspath(tensor.location)!r} was not loaded; pass the model's path instead"
        )
    if not isinstance(tensor, ir.serde.TensorProtoTensor):
        return tensor
    return ir.LazyTensor(
        lambda: tensor,
        tensor.dtype,
        tensor.shape,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
    )


def _data_file(model_path: Path, location: str) -> Path:
    label = f"{model_path}: its external data {location!r}"
    parsed = PureWindowsPath(location)  # which knows both kinds of separator
    if parsed.anchor or ".." in parsed.parts or "\0" in location:
        raise ValueError(f"{label} is refused: a location may not be absolute or leave the model's folder with '..'")
    # Behind a link, the data is beside the link (Hugging Face's cache) or beside the real model.
    candidates = [model_path.parent / location, model_path.resolve().parent / location]
    path = next(filter(os.path.lexists, candidates), candidates[0])
    _head(path, label)
    return path


def _checked(tensor: ir.ExternalTensor, file: Path, label: str) -> ir.TensorProtocol:
    offset, size = tensor.offset or 0, file.stat().st_size
    if tensor.length and tensor.length != tensor.nbytes:
        raise ValueError(f"{label} gives {tensor.length} bytes to {tensor.name!r}, which needs {tensor.nbytes}")
    if not 0 <= offset <= size - tensor.nbytes:
        end = offset + tensor.nbytes
        raise ValueError(f"{label} is truncated: it has {size} bytes, and {tensor.name!r} ends at {end}")
    # The real path with no base folder, because onnx-ir's own check would refuse the links of a download cache.
    located = stored_at(tensor, str(file), offset)
    if tensor.nbytes >= SMALL_BYTES:
        return located
    proto = ir.serde.serialize_tensor(located)
    forget_location(proto)
    proto.raw_data = bytes_of(located)
    return ir.serde.TensorProtoTensor(proto)
