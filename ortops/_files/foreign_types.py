"""Types that onnx-ir cannot hold: maps, as `ZipMap` returns, and opaque types.

Such a value goes through a rewrite untyped, with its type kept in its metadata.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

_KEY = "ortops.type"


def with_types_set_aside(proto: onnx.ModelProto) -> onnx.ModelProto:
    """`proto` itself if it has no such type, and otherwise a copy."""
    if not any(_is_foreign(info.type) for info in _value_infos(proto)):
        return proto
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for info in _value_infos(copy):
        if _is_foreign(info.type):
            info.metadata_props.add(key=_KEY, value=info.type.SerializeToString().hex())
            info.ClearField("type")
    return copy


def restore_types(proto: onnx.ModelProto) -> None:
    for info in _value_infos(proto):
        for entry in [entry for entry in info.metadata_props if entry.key == _KEY]:
            info.type.ParseFromString(bytes.fromhex(entry.value))
            info.metadata_props.remove(entry)


def _is_foreign(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _is_foreign(getattr(kind, field).elem_type)
    return field in ("map_type", "opaque_type")


def _value_infos(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    graphs = [proto.graph]
    for function in proto.functions:
        yield from function.value_info
        graphs += _subgraphs(function.node)
    while graphs:
        graph = graphs.pop()
        yield from (*graph.input, *graph.output, *graph.value_info)
        graphs += _subgraphs(graph.node)


def _subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs
