"""Chooses each layer's precision and stores its weights, which are packed one by one as the file is written."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.graph.nodes import blaming, is_used, label, stored_tensor
from ortops._fusion.rules.linear.constants import Constant, read_tensor
from ortops._fusion.rules.linear.layers import WITH_WEIGHTS, Layer, Pending, Weight, layer_of
from ortops._operators import EMBEDDING, NORM, ROTARY
from ortops._operators.weights import PANEL, STORED_TYPES, pack, stored_shape, unpack
from ortops._options import PRECISIONS, Precision

# Below these, a stored weight is mostly padding.
_SHALLOWEST, _NARROWEST = 32, PANEL
# The size of a typical input channel's weights, in steps of int8, below which rounding would change them by a tenth.
_FEWEST_STEPS = 3.0


def weight_fields(layer: Layer) -> list[tuple[str, str]]:
    """The names of each weight of a node and of its scale."""
    names = layer.signature.inputs
    return [pair for pair in itertools.pairwise(names) if pair[0].endswith(("weight", "table"))]


class Store:
    """The stored weights of one model. Layers with the same weight share one tensor."""

    def __init__(self, model: ir.Model, pending: Pending, precision: Precision) -> None:
        self._graph, self._pending, self._asked = model.graph, pending, precision
        self._tensors: dict[Hashable, ir.Value] = {}
        self._int8: dict[Hashable, tuple[NDArray[np.float32], tuple[Precision, str]]] = {}
        graphs = (model.graph, *model.graph.subgraphs())
        values = (v for g in graphs for v in (*g.inputs, *g.initializers.values(), *(v for n in g for v in n.outputs)))
        self._taken = {value.name for value in values}
        # For each node that got weights, the original node and their precision.
        self.written: dict[ir.Node, tuple[str, Precision]] = {}
        # The original nodes whose weights have another precision than was asked for, by that and the reason.
        self.kept: dict[tuple[Precision, str], list[str]] = defaultdict(list)

    def fill(self) -> None:
        """Store the weights that wait, and those of an earlier `fuse` that are finer than asked for."""
        nodes: dict[ir.Node, tuple[Layer, list[Weight]]] = {}
        for node in self._graph.all_nodes():
            with blaming(node):
                layer = layer_of(node, *WITH_WEIGHTS)
                found = [self._weight(node, layer, *names) for names in weight_fields(layer)] if layer else []
            if layer is not None and None not in found:
                nodes[node] = layer, [weight for weight in found if weight is not None]
        factors = [w for layer, weights in nodes.values() if layer.signature is not EMBEDDING for w in weights]
        for node, (layer, weights) in nodes.items():
            twin = _twin(weights[0], factors) if layer.signature is EMBEDDING else None
            is_alone = layer.signature is EMBEDDING and twin is None
            self._fill(node, layer, [twin] if twin else weights, 1 if is_alone else PANEL)
        for node in list(self._graph.all_nodes()):
            if layer_of(node, *WITH_WEIGHTS, NORM, ROTARY) is not None:
                self._lift_constants(node)

    def _weight(self, node: ir.Node, layer: Layer, name: str, scale_name: str) -> Weight | None:
        value, scale = layer.inputs[name], layer.inputs[scale_name]
        if value is None or value in self._pending.weights:
            return self._pending.weights.get(value)
        tensor, factors = stored_tensor(value), scale and stored_tensor(scale)
        finer = [STORED_TYPES[precision] for precision in PRECISIONS[: PRECISIONS.index(self._asked)]]
        if tensor is None or tensor.dtype not in finer or (scale is not None and factors is None):
            return None
        depth, columns = _sizes(layer, name)
        stored = tensor.shape.numpy()
        if len(stored) != 4 or depth > stored[1] * stored[3] or columns > stored[0] * stored[2]:
            raise ValueError(f"its {name} {tensor.shape} is not that of a matrix of {depth} by {columns}")
        matrix = Constant(lambda: unpack(read_tensor(tensor), 1.0, depth, columns), (depth, columns), value)
        return Weight(
            matrix, label(node), None if factors is None else np.broadcast_to(read_tensor(factors), (columns,))
        )

    def _fill(self, node: ir.Node, layer: Layer, weights: list[Weight], panel: int) -> None:
        finest = min(weights, key=lambda weight: PRECISIONS.index(self._precision(weight)[0]))
        precision, reason = self._precision(finest)
        if precision != self._asked:
            self.kept[precision, reason].append(finest.at)
        earlier = layer.inputs[weight_fields(layer)[0][0]]
        if earlier not in self._pending.weights and earlier.dtype == STORED_TYPES[precision]:
            return
        for (name, scale_name), weight in zip(weight_fields(layer), weights, strict=True):
            scale = self._int8[weight.key][0] if precision == "int8" else None
            if weight.factors is not None:
                scale = weight.factors if scale is None else scale * weight.factors
            self._set(node, layer.signature.inputs.index(name), self._stored(weight, precision, panel))
            if scale is not None:
                self._set(node, layer.signature.inputs.index(scale_name), self._small(scale, f"{weight.at}.scale"))
        self.written[node] = weights[0].at, precision

    def _precision(self, weight: Weight) -> tuple[Precision, str]:
        (depth, columns), is_quantized = weight.matrix.shape, weight.matrix.is_quantized
        if self._asked != "float32" and not is_quantized and (depth < _SHALLOWEST or columns < _NARROWEST):
            return "float32", "the weight is too small to gain anything"
        if self._asked != "int8" and not is_quantized:
            return self._asked, ""
        if weight.key not in self._int8:
            self._int8[weight.key] = _try_int8(weight.matrix.read())
        precision, reason = self._int8[weight.key][1]
        return ("int8", "") if is_quantized and precision == "bfloat16" else (precision, reason)

    def _stored(self, weight: Weight, precision: Precision, panel: int) -> ir.Value:
        key, matrix = (weight.key, precision, panel), weight.matrix
        if key not in self._tensors:
            depth, columns = matrix.shape
            dtype, shape = STORED_TYPES[precision], ir.Shape(stored_shape(depth, columns, precision, panel))
            tensor = ir.LazyTensor(lambda: ir.Tensor(pack(matrix.read(), precision, panel)[0], dtype), dtype, shape)
            self._tensors[key] = self._initializer(tensor, f"{weight.at}.{precision}")
        return self._tensors[key]

    def _small(self, array: NDArray[Any], name: str) -> ir.Value:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._tensors:
            self._tensors[key] = self._initializer(ir.tensor(np.array(array)), name)
        return self._tensors[key]

    def _initializer(self, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(1)))
        tensor.name = next(name for name in names if name not in self._taken)
        self._taken.add(tensor.name)
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=tensor.name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=shape)
        self._graph.register_initializer(value)
        return value

    def _lift_constants(self, node: ir.Node) -> None:
        """As initializers, the vectors and the neutral inputs are no nodes, and equal ones are one tensor."""
        layer = layer_of(node, *WITH_WEIGHTS, NORM, ROTARY)
        assert layer is not None
        for index, (name, value) in enumerate(zip(layer.signature.inputs, node.inputs, strict=False)):
            tensor = stored_tensor(value) if value is not None and value.producer() is not None else None
            if tensor is not None and len(tensor.shape) < 2 and tensor.dtype == ir.DataType.FLOAT:
                owner = "neutral" if layer.inputs[name] is None else node.outputs[0].name
                self._set(node, index, self._small(tensor.numpy(), f"{owner}.{name}"))

    def _set(self, node: ir.Node, index: int, value: ir.Value) -> None:
        old = node.inputs[index]
        node.replace_input_with(index, value)
        if old is None or is_used(old) or old.graph is None:
            return
        if (producer := old.producer()) is not None:
            old.graph.remove(producer, safe=True)
        elif old.name and not any(old is kept for kept in self._tensors.values()):
            del old.graph.initializers[old.name]


def _sizes(layer: Layer, name: str) -> tuple[int, int]:
    """The depth and the columns of one of a node's weights."""
    given = layer.attributes
    if layer.signature is EMBEDDING:
        return given["width"], given["count"]
    if "hidden" in given:
        return (given["hidden"], given["width"]) if name.startswith("down") else (given["depth"], given["hidden"])
    return given["depth"], math.prod(given[name.replace("weight", "shape")])


def _twin(table: Weight, others: list[Weight]) -> Weight | None:
    """The table as the weight of the product that it is tied to. Some exporters store the transpose a second time."""
    for other in (other for other in others if other.matrix.shape == table.matrix.shape):
        if other.key == table.key or np.array_equal(other.matrix.read(), table.matrix.read()):
            return replace(table, matrix=other.matrix)
    return None


def _try_int8(matrix: NDArray[Any]) -> tuple[NDArray[np.float32], tuple[Precision, str]]:
    """The scales of a weight in int8, and the precision that it needs."""
    if not np.isfinite(matrix).all():
        return np.empty(0, np.float32), ("float32", "the weight holds a NaN or an infinity")
    scale = pack(matrix, "int8")[1]
    steps = matrix / np.where(scale > 0, scale, np.float32(1))
    sizes = np.sqrt(np.einsum("kn,kn->k", steps, steps) / max(1, np.count_nonzero(steps.any(axis=0))))
    if sizes.any() and np.median(sizes[sizes > 0]) < _FEWEST_STEPS:
        return scale, ("bfloat16", "a few input channels have weights so large that int8 would lose the others")
    return scale, ("int8", "")
