"""What is certain about each value of a model: its type, its symbolic shape and, for small tensors, its elements.

ONNX's own inference loses every size that passes through `Shape` arithmetic or a -1 in a `Reshape`, which is where
exporters put the heads. So those operators have rules here, and ONNX is asked about the others, one node at a time.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.graph import folding, shape_rules
from ortops._fusion.graph.dims import Dim, Shape, is_plausible, static, symbol
from ortops._fusion.graph.nodes import attribute, blaming, op_of, operand, optional_input, subgraphs

# Elements are followed only in tensors of at most this many: shapes, axes and scales.
_SMALL = 64
# Attributes of `Constant` that hold no dense tensor of numbers.
_UNREAD_CONSTANTS = ("sparse_value", "value_string", "value_strings")


@dataclass(frozen=True, slots=True)
class _Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # Of the value's own type if every element is a number. Otherwise of `Dim`s, with None for an unknown element.
    content: NDArray[Any] | None = None


class Facts:
    """The facts of one model. Input axes with the same name are equal, as ONNX defines."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._known: dict[ir.Value, _Fact] = {}
        self._symbols: dict[Hashable, Dim] = {}
        self._calls: list[ir.Node] = []
        self.learn(model.graph)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._fact(value).dtype

    def shape(self, value: ir.Value) -> Shape | None:
        """None if not even the rank is known."""
        return self._fact(value).shape

    def content(self, value: ir.Value | None) -> NDArray[Any] | None:
        """The elements of a small tensor, as far as they are known."""
        if value is None:
            return None
        fact = self._fact(value)
        shape = static(fact.shape)
        if fact.content is not None or not _is_followed(shape, fact.dtype):
            return fact.content
        if (tensor := stored_tensor(value)) is not None:
            self._known[value] = replace(fact, content=np.array(tensor.numpy()))
            return self._known[value].content
        return np.full(shape, None) if fact.dtype in (ir.DataType.INT64, ir.DataType.INT32) else None

    def constant(self, value: ir.Value | None) -> NDArray[Any] | None:
        """The elements of a small tensor that is the same in every run, whether stored or computed."""
        content = self.content(value)
        return None if content is None or content.dtype == object else content

    def scalar(self, value: ir.Value | None) -> float | None:
        """The one element of a constant."""
        array = self.constant(value)
        return float(array.item()) if array is not None and array.size == 1 else None

    def sizes(self, value: ir.Value | None) -> list[Dim | None] | None:
        """The elements of a small integer tensor, with None for those that are unknown."""
        content = self.content(value)
        return None if content is None else list(content.ravel().tolist())

    def integers(self, node: ir.Node, index: int, name: str = "") -> tuple[int, ...] | None:
        """A constant argument that older opsets pass as the attribute `name`. Empty if absent, None if unknown."""
        value = optional_input(node, index)
        return tuple(attribute(node, name, ())) if value is None else static(self.sizes(value))

    def unknown(self, *key: Hashable) -> Dim:
        """A size that has no formula. The same key gives the same symbol, and no key gives a new one."""
        return self._symbols.setdefault(key or object(), symbol(f"{len(self._symbols)}"))

    def local_unknown(self, *key: Hashable) -> Dim:
        """As `unknown`, for a key that means something else in each call of a function."""
        return self.unknown(*self._calls, *key)

    def opset(self, node: ir.Node) -> int:
        return node.version or self._model.opset_imports.get(node.domain, 1)

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Note that `new` holds what `old` does."""
        self._known[new] = self._fact(old)

    def declare(self, value: ir.Value) -> None:
        """Write what is known of the type and shape of `value` into the model, where it has none."""
        shape, dtype = self.shape(value), self.dtype(value)
        if value.type is None and dtype is not None:
            value.dtype = dtype
        if value.shape is None and value.type is not None and shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])

    def learn(self, nodes: Iterable[ir.Node]) -> None:
        """Work out the facts of the outputs of these nodes, which are in order."""
        for node in nodes:
            with blaming(node):
                found = self._infer(node)
            for index, value in enumerate(node.outputs):
                fact = found[index] if index < len(found) else _Fact()
                # Declared shapes can be stale, so they only fill gaps.
                shape = self._declared(value).shape if fact.shape is None else fact.shape
                self._known[value] = _Fact(fact.dtype or value.dtype, shape, fact.content)

    def _fact(self, value: ir.Value) -> _Fact:
        if value not in self._known:
            self._known[value] = self._declared(value)
        return self._known[value]

    def _declared(self, value: ir.Value) -> _Fact:
        if (tensor := stored_tensor(value)) is not None:
            return _Fact(tensor.dtype, tuple(tensor.shape.numpy()))
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return _Fact(value.dtype)
        return _Fact(value.dtype, tuple(self._declared_size(size) for size in value.shape))

    def _declared_size(self, size: int | ir.SymbolicDim) -> Dim:
        if isinstance(size, int):
            return size if size >= 0 else self.unknown()
        # Some converters write a placeholder for every size that they do not know.
        return self.unknown() if size.value in (None, "", "?", "-1", "None") else self.local_unknown(size.value)

    def _infer(self, node: ir.Node) -> Sequence[_Fact]:
        op = op_of(node)
        if any(a.is_ref() for a in node.attributes.values()):
            return ()
        if op == "Constant":
            return [self._declared(node.outputs[0])]
        if op == "If":
            return self._branches(node)
        if op == "Loop":
            return self._loop(node)
        for graph in subgraphs(node):
            self.learn(graph)
        if op not in shape_rules.RULES:
            function = self._model.functions.get(node.op_identifier())
            return self._ask_onnx(node) if function is None else self._call(node, function)
        dtype = shape_rules.result_type(self, node)
        try:
            shapes = shape_rules.RULES[op](self, node)
        except (shape_rules.UnknownShapeError, IndexError, OverflowError, ValueError):
            # A branch that is never taken may hold nodes that do not fit their inputs.
            return [_Fact(dtype)]
        if not all(is_plausible(size) for shape in shapes for size in shape):
            return [_Fact(dtype)]
        size = static(shapes[0]) if len(shapes) == 1 else None
        content = folding.fold(self, node, size, dtype) if dtype and _is_followed(size, dtype) else None
        return [_Fact(dtype, shape, content) for shape in shapes]

    def _branches(self, node: ir.Node) -> Sequence[_Fact]:
        results = []
        for name in ("then_branch", "else_branch"):
            self.learn(attribute(node, name))
            results.append([self._fact(value) for value in attribute(node, name).outputs])
        taken = self.scalar(operand(node))
        if taken is not None:
            return results[0 if taken else 1]
        return [self._either(a, b) for a, b in zip(*results, strict=False)]

    def _either(self, a: _Fact, b: _Fact) -> _Fact:
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return _Fact(a.dtype or b.dtype)
        shape = tuple(x if x == y else self.unknown() for x, y in zip(a.shape, b.shape, strict=True))
        return _Fact(a.dtype or b.dtype, shape)

    def _loop(self, node: ir.Node) -> Sequence[_Fact]:
        """Suppose that the carried values keep their shapes, and give up each size that the body then changes."""
        body = attribute(node, "body")
        carried = [replace(self._fact(value), content=None) if value else _Fact() for value in node.inputs[2:]]
        given_up: set[tuple[int, int]] = set()
        while True:
            for value, fact in zip(body.inputs[2:], carried, strict=False):
                self._known[value] = self._declared(value) if fact.shape is None else fact
            self.learn(body)
            is_stable = True
            for index, (before, value) in enumerate(zip(carried, body.outputs[1:], strict=False)):
                after = self._fact(value).shape
                if before.shape is None:
                    continue
                if after is None or len(after) != len(before.shape):
                    carried[index], is_stable = _Fact(before.dtype), False
                    continue
                changed = {(index, axis) for axis, size in enumerate(after) if size != before.shape[axis]} - given_up
                shape = (self.unknown() if (index, axis) in changed else n for axis, n in enumerate(before.shape))
                carried[index], is_stable = _Fact(before.dtype, tuple(shape)), is_stable and not changed
                given_up |= changed
            if is_stable:
                return carried

    def _call(self, node: ir.Node, function: ir.Function) -> Sequence[_Fact]:
        if any(call.op_identifier() == function.identifier() for call in self._calls):
            return ()
        for index, formal in enumerate(function.inputs):
            actual = optional_input(node, index)
            self._known[formal] = replace(self._fact(actual), content=self.content(actual)) if actual else _Fact()
        self._calls.append(node)
        self.learn(function)
        self._calls.pop()
        return [self._fact(value) for value in function.outputs]

    def _ask_onnx(self, node: ir.Node) -> Sequence[_Fact]:
        if subgraphs(node) or not onnx.defs.has(node.op_type, self.opset(node), node.domain):
            return ()
        names: dict[Dim, str] = {}
        types, data = {}, {}
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            fact = self._fact(value)
            if fact.dtype is None:
                return ()
            shape = [n if isinstance(n, int) else names.setdefault(n, f"{len(names)}") for n in fact.shape or ()]
            types[f"in{index}"] = onnx.helper.make_tensor_type_proto(fact.dtype, None if fact.shape is None else shape)
            if index and (array := self.constant(value)) is not None:
                data[f"in{index}"] = onnx.numpy_helper.from_array(array)
        inputs = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
        outputs = [f"out{index}" for index in range(len(node.outputs))]
        proto = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
        schema = onnx.defs.get_schema(node.op_type, self.opset(node), node.domain)
        try:
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
            return ()
        sizes = {name: size for size, name in names.items()}
        return [self._from_proto(inferred.get(name, onnx.TypeProto()).tensor_type, sizes) for name in outputs]

    def _from_proto(self, tensor: onnx.TypeProto.Tensor, sizes: dict[str, Dim]) -> _Fact:
        dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
        if not tensor.HasField("shape"):
            return _Fact(dtype)
        shape = (
            axis.dim_value if axis.HasField("dim_value") else sizes.get(axis.dim_param) or self.unknown()
            for axis in tensor.shape.dim
        )
        return _Fact(dtype, tuple(shape))


def _is_followed(shape: tuple[int, ...] | None, dtype: ir.DataType | None) -> TypeGuard[tuple[int, ...]]:
    """Text is not: NumPy holds it as objects, which here are sizes."""
    return shape is not None and math.prod(shape) <= _SMALL and dtype != ir.DataType.STRING


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind a constant, unread. An initializer that is also an input can be overridden, so it is none."""
    producer = value.producer()
    if value.is_graph_input() or (producer is not None and op_of(producer) != "Constant"):
        return None
    if producer is not None and any(a.is_ref() or a.name in _UNREAD_CONSTANTS for a in producer.attributes.values()):
        return None
    return ir.convenience.get_const_tensor(value)
