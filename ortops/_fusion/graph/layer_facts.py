"""The types and shapes of our layer nodes' outputs."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ortops._fusion.graph.knowledge import Fact, Knowledge
from ortops._fusion.graph.nodes import operand
from ortops._operators import EMBEDDING, FEED_FORWARD, GATED_FEED_FORWARD, LINEAR, NORM, QUERY_KEY_VALUE
from ortops._operators.bodies import attributes_of
from ortops._operators.signature import DOMAIN


def _layer(facts: Knowledge, node: ir.Node) -> list[Fact]:
    """Each replaces the input's last axes, of which `Norm` and `Embedding` have none, by its own."""
    given, shape = attributes_of(node), facts.shape(operand(node))
    if node.op_type == NORM.name:
        return [Fact(ir.DataType.FLOAT, shape)] * len(node.outputs)
    read = 0 if node.op_type == EMBEDDING.name else given.get("input_axes", 1)
    written = [(given["width"],)] if "width" in given else [given[name] for name in given if name.endswith("shape")]
    return [Fact(ir.DataType.FLOAT, None if shape is None else (*shape[: len(shape) - read], *own)) for own in written]


RULES: dict[str, Callable[[Knowledge, ir.Node], list[Fact]]] = {
    f"{DOMAIN}::{signature.name}": _layer
    for signature in (LINEAR, QUERY_KEY_VALUE, FEED_FORWARD, GATED_FEED_FORWARD, NORM, EMBEDDING)
}
