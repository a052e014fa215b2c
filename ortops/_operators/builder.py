"""A short way to write ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._operators.signature import DOMAIN, Attribute


class Builder:
    """Collects nodes: `g.Add(x, 1.0)` appends an `Add` and returns its output.

    Python numbers and lists become constants (float32, int64 or bool). So does a reference to an attribute of
    the enclosing function, which lets one standard form serve both a function body and a single node.
    """

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def node(
        self, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int = 1, domain: str = ""
    ) -> Sequence[ir.Value]:
        values = [None if item is None else self.value(item) for item in inputs]
        named = {
            name: ir.RefAttr(name, item.name, item.type) if is_reference(item) else item
            for name, item in attributes.items()
        }
        self.nodes.append(ir.node(op_type, values, named, domain=domain, num_outputs=outputs))
        return self.nodes[-1].outputs

    def fused(
        self, name: str, inputs: Sequence[Any], attributes: Mapping[str, Attribute], outputs: int
    ) -> Sequence[ir.Value]:
        return self.node(name, inputs, attributes, outputs, DOMAIN)

    def constant(self, array: NDArray[Any]) -> ir.Value:
        tensor = ir.tensor(array)
        value = self.Constant(value=tensor)
        value.const_value, value.dtype, value.shape = tensor, tensor.dtype, ir.Shape(array.shape)
        return value

    def value(self, item: Any) -> ir.Value:
        if isinstance(item, ir.Value):
            return item
        if is_reference(item):
            return self.Constant(**{f"value_{item.type.name.lower()}": item})
        array = np.asarray(item)
        return self.constant(array.astype(np.float32) if array.dtype == np.float64 else array)

    def float32(self, value: ir.Value) -> ir.Value:
        return value if value.dtype == ir.DataType.FLOAT else self.Cast(value, to=ir.DataType.FLOAT)

    def int64(self, value: ir.Value) -> ir.Value:
        return value if value.dtype == ir.DataType.INT64 else self.Cast(value, to=ir.DataType.INT64)

    def cast_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        """`Cast` where the type is known: ONNX Runtime warns that it cannot fold a constant `CastLike`."""
        return self.CastLike(value, like) if like.dtype is None else self.Cast(value, to=like.dtype)

    def round_like(self, result: ir.Value, like: ir.Value) -> ir.Value:
        """Round a float32 result to the type of `like`."""
        return result if like.dtype == ir.DataType.FLOAT else self.cast_like(result, like)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The length of one axis, as a scalar."""
        return self.Gather(self.Shape(value), axis)

    def permute(self, value: ir.Value, perm: Any) -> ir.Value:
        is_identity = not is_reference(perm) and list(perm) == sorted(perm)
        return value if is_identity else self.Transpose(value, perm=perm)

    def choose(self, switch: Any, on: Callable[[], ir.Value], off: Callable[[], ir.Value]) -> ir.Value:
        """`on()` if `switch` is not zero, else `off()`. For a reference or a value, an `If` decides."""
        if not is_reference(switch) and not isinstance(switch, ir.Value):
            return on() if switch else off()
        condition = self.Cast(switch, to=ir.DataType.BOOL)
        return self.If(condition, then_branch=self._branch(on), else_branch=self._branch(off))

    def equals(self, attribute: Any, number: int) -> Any:
        """A switch for `choose`."""
        return self.Equal(attribute, int(number)) if is_reference(attribute) else attribute == number

    def _branch(self, build: Callable[[], ir.Value]) -> ir.Graph:
        outer, self.nodes = self.nodes, []
        result = self.Identity(build())
        inner, self.nodes = self.nodes, outer
        return ir.Graph([], [result], nodes=inner, name="branch")


def is_reference(attribute: Any) -> bool:
    """Whether this stands for an attribute of the enclosing function, whose value is not known yet."""
    return isinstance(attribute, ir.Attr) and attribute.is_ref()


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    """The array behind a value, if it is a constant that no caller can override."""
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
