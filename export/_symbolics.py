"""The ONNX nodes for a call of one of our PyTorch operators, written once for both exporters.

A symbolic writes into a `Builder` of its own, and `replay` copies the result into the exporter's graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops._operators.builder import Builder, constant_of
from ortops._operators.signature import MIN_OPSET, SEED_PLACEHOLDER, Signature

# Takes a builder and the call's arguments, with an `ir.Value` for each tensor, and returns the outputs.
Symbolic = Callable[..., Sequence[ir.Value]]
# Adds a copy of a node, with these inputs, to an exporter's graph, and returns its outputs there.
Writer = Callable[[ir.Node, Sequence[Any]], Sequence[Any]]


def symbolic_for(signature: Signature) -> Symbolic:
    def symbolic(g: Builder, *arguments: Any) -> Sequence[ir.Value]:
        inputs = dict(zip(signature.inputs, arguments, strict=False))
        attributes = dict(zip(signature.attributes, arguments[len(inputs) :], strict=True))
        for name, attribute in attributes.items():
            if isinstance(attribute, ir.Value):
                raise ValueError(
                    f"{signature.name}: {name}: expected a constant, as ONNX attributes are, "
                    "got a number that depends on the model's inputs"
                )
        if "seed" in inputs and inputs["seed"] is None:
            inputs["seed"] = g.constant(SEED_PLACEHOLDER)
        if "level_start_index" in inputs and inputs["level_start_index"] is None:
            inputs["level_start_index"] = _levels_end_to_end(g, inputs["spatial_shapes"])
        outputs = list(signature.emit(g, inputs, **attributes))
        # The PyTorch operator has every output. Nothing reads these, so the exporter drops them.
        return outputs + [g.constant(np.zeros(0, np.float32)) for _ in signature.outputs[len(outputs) :]]

    return symbolic


def _levels_end_to_end(g: Builder, spatial_shapes: ir.Value) -> ir.Value:
    if (known := constant_of(spatial_shapes)) is not None:
        sizes = known.astype(np.int64).prod(axis=1)
        return g.constant(sizes.cumsum() - sizes)
    shapes = g.int64(spatial_shapes)
    return g.CumSum(g.Mul(g.Gather(shapes, 0, axis=1), g.Gather(shapes, 1, axis=1)), 0, exclusive=1)


def replay(symbolic: Symbolic, arguments: Sequence[Any], natives: Mapping[ir.Value, Any], write: Writer) -> list[Any]:
    """Run `symbolic` for an exporter. `natives` has the exporter's own value for each `ir.Value` in `arguments`."""
    g = Builder(MIN_OPSET)
    results = symbolic(g, *arguments)
    written: dict[ir.Value | None, Any] = {None: None}
    written.update(natives.items())
    for node in g.nodes:
        written.update(zip(node.outputs, write(node, [written[value] for value in node.inputs]), strict=True))
    return [written[value] for value in results]
