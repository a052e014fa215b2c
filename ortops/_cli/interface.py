"""What a model takes as input, as far as its file tells."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortops._cli.caches import dims_of_caches, growing_axis
from ortops._files import load_model
from ortops._files.tensors import tensors_of
from ortops._operators.signature import DOMAIN
from ortops._options import Options, Padding, recorded_options, recorded_padding

_CARRIERS = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Transpose", "Expand", "Where"}
_PICKERS = {"Gather", "GatherND", "GatherElements", "Compress"}
_LOOKUPS = {"Gather", "GatherBlockQuantized"}


class Role(enum.Enum):
    """What an input is for, going by the names that exporters and model libraries use. The first match counts."""

    SWITCH = r"use_cache"
    CACHE_POSITIONS = r"cache_position"
    MASK = r"mask"
    CACHE = r"past|cache"
    POSITIONS = r"position|pos_ids"
    SEGMENTS = r"token_type|segment"
    IMAGE_SIZES = r"(target|image|img|im|orig)_?(size|shape)"
    LENGTHS = r"length|(^|_)lens?$"
    AUDIO = r"input_values|audio|waveform"
    OTHER = r""


@dataclass(frozen=True)
class Input:
    name: str
    dtype: ir.DataType | None  # None for a sequence or a map
    dims: tuple[int | str | None, ...] | None
    # The rows of the smallest table that this input indexes.
    vocabulary: int | None
    role: Role
    # Of a cache: the axis that new tokens are appended to. None if they are written into it in place.
    grows_along: int | None = None
    # What marks padding, for token ids from which an unpadded model reads that.
    padding_id: int | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point()

    @property
    def marks_padding(self) -> bool:
        """Whether this mask is true for what is hidden, as PyTorch's `key_padding_mask` is."""
        return "padding_mask" in self.name and not self.is_float

    @property
    def is_image(self) -> bool:
        holds_pixels = self.is_float or self.dtype == ir.DataType.UINT8
        return holds_pixels and len(self.dims or ()) == 4 and self.role is Role.OTHER


@dataclass(frozen=True)
class Interface:
    path: str
    inputs: tuple[Input, ...]
    # Inputs that have an initializer: they may be given, and are never invented.
    optional: tuple[Input, ...]
    # The types of the model's weights, inputs and outputs.
    dtypes: frozenset[ir.DataType | None]
    # What `fuse` has recorded in the file.
    options: Options
    paddings: tuple[Padding, ...]


def read_interfaces(paths: Sequence[str]) -> list[Interface]:
    """The models' interfaces, each narrowed by what the others demand of an input of the same name."""
    interfaces = [_read(path) for path in paths]
    every = [item for interface in interfaces for item in interface.inputs]
    return [replace(one, inputs=tuple(_narrowed(item, every) for item in one.inputs)) for one in interfaces]


def _read(path: str) -> Interface:
    model = load_model(path)
    graph = model.graph
    paddings = recorded_padding(model.metadata_props)
    described = {value: _describe(value) for value in graph.inputs if not value.is_initializer()}
    caches = [value for value, item in described.items() if item.role is Role.CACHE and len(item.dims or ()) >= 3]
    for value, known in dims_of_caches(model, caches).items():
        dims = tuple(known.get(axis, dim) for axis, dim in enumerate(described[value].dims or ()))
        described[value] = replace(described[value], dims=dims, grows_along=growing_axis(value))
    marks = {padding.mask: int(padding.value) for padding in paddings}
    inputs = tuple(
        replace(item, padding_id=marks.get(item.name)) if item.vocabulary and item.role is not Role.MASK else item
        for item in _with_masks(described.values(), marks)
    )
    optional = tuple(_describe(value) for value in graph.inputs if value.is_initializer())
    dtypes = {value.dtype for value in (*graph.inputs, *graph.outputs)} | {t.dtype for t in tensors_of(model)}
    return Interface(path, inputs, optional, frozenset(dtypes), recorded_options(model.metadata_props), paddings)


def _with_masks(inputs: Iterable[Input], marks: Mapping[str, int]) -> Iterator[Input]:
    """Whatever an unpadded model takes for its mask is one, under any name."""
    for item in inputs:
        is_mask = marks.get(item.name) == 0 and (item.vocabulary or 0) <= 2
        yield replace(item, role=Role.MASK) if is_mask else item


def _describe(value: ir.Value) -> Input:
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    dims = None if value.shape is None else tuple(map(_dimension, value.shape))
    return Input(
        value.name or "", dtype, dims, _vocabulary(value) if dtype and dtype.is_integer() else None, _role(value)
    )


def _role(value: ir.Value) -> Role:
    role = next(role for role in Role if re.search(role.value, value.name or "", re.IGNORECASE))
    # Under any name, a cache is what the model appends to and hands back.
    grows = any(node.op_type == "Concat" and i == 0 and node.outputs[0].is_graph_output() for node, i in value.uses())
    return Role.CACHE if role is Role.OTHER and grows and len(value.shape or ()) >= 3 else role


def _dimension(dim: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in ("", "?") else dim.value


def _vocabulary(ids: ir.Value) -> int | None:
    sizes: list[int | ir.SymbolicDim] = []
    pending, seen = [ids], {ids}
    while pending:
        for node, index in pending.pop().uses():
            if (node.domain, node.op_type, index) == (DOMAIN, "Embedding", 0):
                sizes.append(node.attributes.get_int("count", 0))
            elif node.op_type in _LOOKUPS and index == 1 and (shape := _table_shape(node.inputs[0])):
                sizes.append(shape[node.attributes.get_int("axis", 0)])
            elif _carries(node, index):
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def _carries(node: ir.Node, index: int) -> bool:
    """Whether `node` hands on the token ids in this input without changing their range."""
    if node.op_type in _PICKERS or node.domain == DOMAIN:
        return index == 0
    return node.op_type in _CARRIERS


def _table_shape(table: ir.Value | None) -> ir.Shape | None:
    while table is not None and table.shape is None and (producer := table.producer()) is not None:
        if (tensor := ir.convenience.get_const_tensor(table)) is not None:
            return ir.Shape(tensor.shape.numpy())
        table = producer.inputs[0] if producer.op_type in ("Cast", "Identity", "DequantizeLinear") else None
    return None if table is None else table.shape


def _narrowed(item: Input, others: Sequence[Input]) -> Input:
    for other in others:
        if other.name != item.name:
            continue
        dims = item.dims if item.dims is not None else other.dims
        if dims is not None and other.dims is not None and len(dims) == len(other.dims):
            pairs = zip(dims, other.dims, strict=True)
            dims = tuple(b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs)
        item = replace(
            item,
            dims=dims,
            vocabulary=min(filter(None, (item.vocabulary, other.vocabulary)), default=None),
            # Inputs are the same for all models, so what one of them knows holds for the others.
            role=min(item.role, other.role, key=list(Role).index),
            grows_along=other.grows_along if item.grows_along is None else item.grows_along,
            padding_id=other.padding_id if item.padding_id is None else item.padding_id,
        )
    return item
