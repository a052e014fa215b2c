"""Small questions about nodes, answered alike at every opset."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir

from ortops._text import printable

# Operators that keep the order of the elements in memory.
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
FLOATS = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
# TensorRT finds a plugin by its name alone, so exporters put this one in any domain.
TENSORRT_PLUGIN = "MultiscaleDeformableAttnPlugin_TRT"
VENDOR_DEFORMABLE_ATTENTION = (
    "npu::MultiScaleDeformableAttn",
    "mmdeploy::MMCVMultiScaleDeformableAttention",
    TENSORRT_PLUGIN,
)
# Attributes of `Constant` that hold no dense tensor of numbers.
_UNREAD_CONSTANTS = ("sparse_value", "value_string", "value_strings")


class MalformedNodeError(ValueError):
    """Says which node is at fault."""


def op_of(node: ir.Node | None) -> str:
    """The name of a standard operator, `domain::name` for any other, and "" for no node."""
    if node is None:
        return ""
    return f"{node.domain}::{node.op_type}" if node.domain and node.op_type != TENSORRT_PLUGIN else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator cannot do without."""
    value = optional_input(node, index)
    if value is None:
        raise MalformedNodeError(f"{_described(node)} lacks input {index}")
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read the elements of `value`, and not just its shape or its type."""
    return [node for node in value.consumers() if op_of(node) != "Shape" and not only_takes_type(node, value)]


def only_takes_type(node: ir.Node, value: ir.Value) -> bool:
    return op_of(node) == "CastLike" and node.inputs[0] is not value


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs the elements of `value`, if nothing else does."""
    nodes, producer = readers(value), value.producer()
    if len(nodes) != 1 or value.is_graph_output() or (producer is not None and producer.graph is not nodes[0].graph):
        return None
    return nodes[0]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind a constant, unread. An initializer that is also an input can be overridden, so it is none."""
    producer = value.producer()
    if value.is_graph_input() or (producer is not None and op_of(producer) != "Constant"):
        return None
    if producer is not None and any(a.is_ref() or a.name in _UNREAD_CONSTANTS for a in producer.attributes.values()):
        return None
    return ir.convenience.get_const_tensor(value)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH and not a.is_ref()]


def label(node: ir.Node) -> str:
    """How a report names a node. Nodes need not have names, but their outputs do."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


@contextmanager
def blaming(node: ir.Node) -> Iterator[None]:
    """Name `node` in what goes wrong while it is read. The rules take ONNX's own constraints on trust."""
    try:
        yield
    except MalformedNodeError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = printable(f"{type(error).__name__}: {error}")
        raise MalformedNodeError(
            f"{_described(node)} or one near it seems malformed; check the model with onnx.checker ({cause})"
        ) from error


def _described(node: ir.Node) -> str:
    return printable(f"node {label(node)!r} ({node.op_type})")
