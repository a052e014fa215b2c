"""Rewrites that make a graph's result a function of its inputs alone, which resuming a run exactly needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortops._operators import DROPOUT_MASK
from ortops._operators.builder import Builder

_RANDOM = {"RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli"}
_BYTES_PER_NUMBER = 3  # all that a float32 holds
# Up to this many, a matrix product adds into rows faster than `ScatterElements`, which takes one number at a time.
_FEW_ROWS = 64


def draw_from(graph: ir.Graph, key: ir.Value) -> None:
    """Replace the runtime's generator by Philox with this key. Each draw in the graph has its own offset."""
    offsets = itertools.count()

    def uniform(g: Builder, shape: ir.Value) -> ir.Value:
        bits = g.Mul(g.ReduceProd(shape, keepdims=0), [8 * _BYTES_PER_NUMBER])
        (packed,) = DROPOUT_MASK.emit(g, {"shape": bits, "seed": key}, dropout_p=0.5, offset=next(offsets))
        packed.dtype, packed.shape = ir.DataType.UINT8, ir.Shape([None])
        digits = g.Reshape(g.float32(packed), [-1, _BYTES_PER_NUMBER])
        places = [256.0 ** -(place + 1) for place in range(_BYTES_PER_NUMBER)]
        return g.Reshape(g.MatMul(digits, places), shape, allowzero=1)

    def draw(g: Builder, node: ir.Node) -> ir.Value:
        like, given = node.inputs[0] if node.inputs else None, node.attributes
        shape = g.constant(np.array(given.get_ints("shape"), np.int64)) if like is None else g.Shape(like)
        result = uniform(g, shape)
        if node.op_type == "Bernoulli":
            result = g.Less(result, g.Cast(like, to=ir.DataType.FLOAT))
        elif node.op_type.startswith("RandomNormal"):  # Box and Muller's transform
            radius = g.Sqrt(g.Mul(g.Log(g.Sub(1.0, result)), -2.0))
            normal = g.Mul(radius, g.Cos(g.Mul(uniform(g, shape), math.tau)))
            result = g.Add(g.Mul(normal, given.get_float("scale", 1.0)), given.get_float("mean", 0.0))
        elif "low" in given or "high" in given:
            low = given.get_float("low", 0.0)
            result = g.Add(g.Mul(result, given.get_float("high", 1.0) - low), low)
        if "dtype" in given or like is None:
            return g.Cast(result, to=given.get_int("dtype", ir.DataType.FLOAT))
        return g.cast_like(result, like)

    for node in list(graph):
        if node.domain == "" and node.op_type in ("Dropout", "Multinomial"):
            raise NotImplementedError(f"the model draws random numbers by {node.op_type}, which cannot be resumed")
        if node.op_type in _RANDOM:
            _replace(node, draw)


def scatter_in_order(graph: ir.Graph) -> None:
    """`ScatterND` adds from several threads, and so loses or reorders the updates of a repeated index."""

    def by_elements(g: Builder, node: ir.Node) -> ir.Value:
        data, indices, updates = node.inputs
        depth = g.Shape(indices, start=-1)
        sizes = g.Slice(g.Shape(data), [0], depth)
        rows = g.ReduceProd(sizes)
        width = g.ReduceProd(g.Slice(g.Shape(data), depth, [2**31]))
        count = g.ReduceProd(g.Shape(indices, end=-1))
        assert data is not None and indices is not None and indices.shape is not None
        places = g.Mod(g.Reshape(indices, g.Concat(count, depth, axis=0), allowzero=1), sizes)
        row = g.Gather(places, [0], axis=1)
        for axis in range(1, int(str(indices.shape[-1]))):
            row = g.Add(g.Mul(row, g.Gather(sizes, axis)), g.Gather(places, [axis], axis=1))
        table = g.Reshape(data, g.Concat(rows, width, axis=0), allowzero=1)
        terms = g.Reshape(updates, g.Concat(count, width, axis=0), allowzero=1)
        known = [None] if data.shape is None else data.shape[: int(str(indices.shape[-1]))]
        if all(isinstance(size, int) for size in known) and math.prod(known) <= _FEW_ROWS:  # type: ignore[arg-type]
            chosen = g.Equal(g.Transpose(row), np.arange(math.prod(known))[:, None])  # type: ignore[arg-type]
            summed = g.Add(table, g.MatMul(g.cast_like(chosen, data), terms))
        else:
            summed = g.ScatterElements(table, g.Expand(row, g.Shape(terms)), terms, reduction="add")
        return g.Reshape(summed, g.Shape(data), allowzero=1)

    for node in list(graph):
        if node.op_type == "ScatterND" and node.attributes.get_string("reduction") == "add":
            _replace(node, by_elements)


def _replace(node: ir.Node, build: Callable[[Builder, ir.Node], ir.Value]) -> None:
    """The node itself becomes a copy of the new result, so that whoever holds its output need not know."""
    assert node.graph is not None
    g = Builder(node.graph.opset_imports[""])
    result = build(g, node)
    node.graph.insert_before(node, g.nodes)
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, result)
