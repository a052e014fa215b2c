"""Works out what is certain about each value of a model: its type, its symbolic shape and, if small, its elements.

ONNX's own inference loses every size that passes through `Shape` arithmetic or a -1 in a `Reshape`, which is where
exporters put the heads. So those operators have rules here, and ONNX is asked about the others, one node at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from ortops._fusion.graph import folding, layer_facts, shape_rules, vendor_facts
from ortops._fusion.graph.assumptions import Equality
from ortops._fusion.graph.dims import Dim, is_plausible, static
from ortops._fusion.graph.knowledge import Fact, Knowledge, is_followed
from ortops._fusion.graph.nodes import attribute, blaming, op_of, operand, operands, optional_input, subgraphs

# Functions that each call the next twice stand for exponentially many nodes. Calls beyond these limits tell nothing.
_MOST_CALLED_NODES, _DEEPEST_CALL = 50_000, 32


class Facts(Knowledge):
    """The facts of one model, worked out node by node."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        # For each loop, the carried value and the axis of each size that its body changes; None for its rank.
        self._given_up: dict[ir.Node, set[tuple[int, int | None]]] = {}
        self._called_nodes = 0
        for value in model.graph.inputs:
            self._fact(value)
        self.learn(model.graph)

    def learn(self, nodes: Iterable[ir.Node]) -> None:
        """Work out the facts of the outputs of these nodes, which are in order."""
        for node in nodes:
            for value in node.outputs:
                self._assumed.pop(value, None)
            with blaming(node):
                found = self._infer(node)
            inner = self._inner_outputs(node)
            assumed = self._assumed_by([*operands(node), *inner, *node.outputs])
            if inner and not all(self.is_measurable(n, node.graph) for one in assumed for n in one[:2]):
                # What nothing out here can check must not be built on.
                found, assumed = [Fact(fact.dtype) for fact in found], self._assumed_by(operands(node))
            for index, value in enumerate(node.outputs):
                fact = found[index] if index < len(found) else Fact()
                # Declared shapes can be stale, so they only fill gaps.
                shape = self._declared(value).shape if fact.shape is None else fact.shape
                self._set(value, Fact(fact.dtype or value.dtype, shape, fact.content))
                self._assumed[value] = assumed

    def _inner_outputs(self, node: ir.Node) -> list[ir.Value]:
        function = self._model.functions.get(node.op_identifier()) if node.domain else None
        return [value for graph in ([function] if function else subgraphs(node)) for value in graph.outputs]

    def _assumed_by(self, values: Iterable[ir.Value]) -> frozenset[Equality]:
        total: frozenset[Equality] = frozenset()
        for own in map(self.assumptions, values):
            # Most values share one set.
            total = total if own <= total else own if total <= own else total | own
        return total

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
        if op in layer_facts.RULES:
            return layer_facts.RULES[op](self, node)
        if op in vendor_facts.RULES:
            return vendor_facts.RULES[op](self, node)
        if op not in shape_rules.RULES:
            function = self._model.functions.get(node.op_identifier())
            return self._ask_onnx(node) if function is None else self._call(node, function)
        dtype = shape_rules.result_type(self, node)
        try:
            shapes = shape_rules.RULES[op](self, node)
        except (shape_rules.UnknownShapeError, IndexError, OverflowError, ValueError):
            # A branch that is never taken may hold nodes that do not fit their inputs.
            return [Fact(dtype)]
        # Floats come from a malformed node, such as a Reshape to a shape of that type.
        if any(isinstance(size, float) or not is_plausible(size) for shape in shapes for size in shape):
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
        """Suppose that the carried values keep their shapes, and give up each size that the body then changes.

        What was given up is remembered, or a loop would take twice as many turns as the one around it.
        """
        body, given_up = attribute(node, "body"), self._given_up.setdefault(node, set())
        assumed = self._assumed_by(operands(node))
        while True:
            carried = [self._carried(value, index, given_up) for index, value in enumerate(node.inputs[2:])]
            for value, fact in zip(body.inputs[2:], carried, strict=False):
                self._set(value, self._declared(value) if fact.shape is None else fact)
                self._assumed[value] = assumed
            self.learn(body)
            count = len(given_up)
            for index, (before, value) in enumerate(zip(carried, body.outputs[1:], strict=False)):
                after = self._fact(value).shape
                if before.shape is None or after is None or len(after) != len(before.shape):
                    given_up.add((index, None))
                else:
                    given_up.update((index, axis) for axis, size in enumerate(after) if size != before.shape[axis])
            if len(given_up) == count:
                return carried

    def _carried(self, value: ir.Value | None, index: int, given_up: set[tuple[int, int | None]]) -> Fact:
        fact = self._fact(value) if value else Fact()
        if fact.shape is None or (index, None) in given_up:
            return Fact(fact.dtype)
        return Fact(
            fact.dtype, tuple(self.unknown() if (index, i) in given_up else n for i, n in enumerate(fact.shape))
        )

    def _call(self, node: ir.Node, function: ir.Function) -> Sequence[Fact]:
        self._called_nodes += len(function)
        if self._called_nodes > _MOST_CALLED_NODES or len(self._calls) >= _DEEPEST_CALL:
            return ()
        if any(call.op_identifier() == function.identifier() for call in self._calls):
            return ()
        for index, formal in enumerate(function.inputs):
            actual = optional_input(node, index)
            self._known[formal] = replace(self._fact(actual), content=self.content(actual)) if actual else Fact()
            self._assumed[formal] = self._assumed_by(operands(node))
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
