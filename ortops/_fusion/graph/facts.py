"""Works out what is certain about each value of a model: its type, its symbolic shape and, if small, its elements.

ONNX's own inference loses every size that passes through `Shape` arithmetic or a -1 in a `Reshape`, which is where
exporters put the heads. So those operators have rules here, and ONNX is asked about the others, one node at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from ortops._fusion.graph import folding, shape_rules
from ortops._fusion.graph.dims import Dim, is_plausible, static
from ortops._fusion.graph.knowledge import Fact, Knowledge, is_followed
from ortops._fusion.graph.nodes import attribute, blaming, op_of, operand, optional_input, subgraphs


class Facts(Knowledge):
    """The facts of one model, worked out node by node."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.learn(model.graph)

    def learn(self, nodes: Iterable[ir.Node]) -> None:
        """Work out the facts of the outputs of these nodes, which are in order."""
        for node in nodes:
            with blaming(node):
                found = self._infer(node)
            for index, value in enumerate(node.outputs):
                fact = found[index] if index < len(found) else Fact()
                # Declared shapes can be stale, so they only fill gaps.
                shape = self._declared(value).shape if fact.shape is None else fact.shape
                self._known[value] = Fact(fact.dtype or value.dtype, shape, fact.content)

    def _infer(self, node: ir.Node) -> Sequence[Fact]:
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
            return [Fact(dtype)]
        if not all(is_plausible(size) for shape in shapes for size in shape):
            return [Fact(dtype)]
        size = static(shapes[0]) if len(shapes) == 1 else None
        content = folding.fold(self, node, size, dtype) if dtype and is_followed(size, dtype) else None
        return [Fact(dtype, shape, content) for shape in shapes]

    def _branches(self, node: ir.Node) -> Sequence[Fact]:
        results = []
        for name in ("then_branch", "else_branch"):
            self.learn(attribute(node, name))
            results.append([self._fact(value) for value in attribute(node, name).outputs])
        taken = self.scalar(operand(node))
        if taken is not None:
            return results[0 if taken else 1]
        return [self._either(a, b) for a, b in zip(*results, strict=False)]

    def _either(self, a: Fact, b: Fact) -> Fact:
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return Fact(a.dtype or b.dtype)
        shape = tuple(x if x == y else self.unknown() for x, y in zip(a.shape, b.shape, strict=True))
        return Fact(a.dtype or b.dtype, shape)

    def _loop(self, node: ir.Node) -> Sequence[Fact]:
        """Suppose that the carried values keep their shapes, and give up each size that the body then changes."""
        body = attribute(node, "body")
        carried = [replace(self._fact(value), content=None) if value else Fact() for value in node.inputs[2:]]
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
                    carried[index], is_stable = Fact(before.dtype), False
                    continue
                changed = {(index, axis) for axis, size in enumerate(after) if size != before.shape[axis]} - given_up
                shape = (self.unknown() if (index, axis) in changed else n for axis, n in enumerate(before.shape))
                carried[index], is_stable = Fact(before.dtype, tuple(shape)), is_stable and not changed
                given_up |= changed
            if is_stable:
                return carried

    def _call(self, node: ir.Node, function: ir.Function) -> Sequence[Fact]:
        if any(call.op_identifier() == function.identifier() for call in self._calls):
            return ()
        for index, formal in enumerate(function.inputs):
            actual = optional_input(node, index)
            self._known[formal] = replace(self._fact(actual), content=self.content(actual)) if actual else Fact()
        self._calls.append(node)
        self.learn(function)
        self._calls.pop()
        return [self._fact(value) for value in function.outputs]

    def _ask_onnx(self, node: ir.Node) -> Sequence[Fact]:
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

    def _from_proto(self, tensor: onnx.TypeProto.Tensor, sizes: dict[str, Dim]) -> Fact:
        dtype = ir.DataType(tensor.elem_type) if tensor.elem_type else None
        if not tensor.HasField("shape"):
            return Fact(dtype)
        shape = (
            axis.dim_value if axis.HasField("dim_value") else sizes.get(axis.dim_param) or self.unknown()
            for axis in tensor.shape.dim
        )
        return Fact(dtype, tuple(shape))
