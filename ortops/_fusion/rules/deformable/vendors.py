"""The deformable attention nodes of Ascend, MMDeploy and TensorRT, which no CPU runtime can load.

All take `value, spatial_shapes, level_start_index, sampling_locations [B, Q, H, L, P, 2], attention_weights`.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, Editor, NearMissError
from ortops._fusion.graph.dims import static
from ortops._fusion.graph.nodes import TENSORRT_PLUGIN, op_of, operands
from ortops._fusion.rules.deformable.arithmetic import OPERATOR, Sampling, emit, folded

_RANKS = (4, 2, 1, 6, 5)


def replace_vendor_node(editor: Editor, node: ir.Node) -> None:
    with editor.attempt(OPERATOR, node) as g:
        inputs = operands(node)
        shapes = [g.facts.shape(value) for value in inputs]
        has_five = len(inputs) == len(_RANKS) and len(node.outputs) == 1
        if not has_five or any(s is not None and len(s) != rank for s, rank in zip(shapes, _RANKS, strict=True)):
            raise NearMissError("its inputs are not value, spatial_shapes, level_start_index, locations and weights")
        value, spatial_shapes, starts, locations, weights = inputs
        level_of_point = _level_of_point(g, locations)
        points = g.Shape(level_of_point)
        locations, weights = (
            g.Reshape(tensor, folded(g, g.Concat([0, 0, 0], points, *last, axis=0)))
            for tensor, last in ((locations, [[2]]), (weights, []))
        )
        sampling = Sampling(
            value, _integers(g, spatial_shapes), _integers(g, starts), level_of_point, locations, weights
        )
        output = emit(g, sampling, {node})
        if op_of(node) == TENSORRT_PLUGIN:
            output = g.Reshape(output, folded(g, g.Concat([0, 0], g.Shape(value, start=2), axis=0)))
        # Vendors' exporters declare any shape that gets them through, such as that of `value`.
        rank, old = 4 if op_of(node) == TENSORRT_PLUGIN else 3, node.outputs[0]
        if not old.is_graph_output() or (old.shape is not None and len(old.shape) != rank):
            old.shape = ir.Shape([None] * rank)
        g.replace(old, output)


def _level_of_point(g: Edit, locations: ir.Value) -> ir.Value:
    if sizes := static((g.facts.shape(locations) or ())[3:5]):
        return g.constant(np.repeat(np.arange(sizes[0]), sizes[1]))
    levels, points = g.size(locations, 3), g.size(locations, 4)
    return g.Div(g.Range(0, g.Mul(levels, points), 1), points)


def _integers(g: Edit, value: ir.Value) -> ir.Value:
    """A level tensor in a type that the kernel takes, and as a constant if it is one, which `lower` makes use of."""
    return folded(g, value if g.facts.dtype(value) == ir.DataType.INT32 else g.cast(value, ir.DataType.INT64))
