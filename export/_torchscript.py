"""Our symbolics in the TorchScript exporter."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.onnx import register_custom_op_symbolic, unregister_custom_op_symbolic  # type: ignore[attr-defined]

from ortops._operators import DROPOUT_MASK
from ortops._operators.signature import DOMAIN, MIN_OPSET
from ortops.export._sdpa import EXAMPLE_SHAPE
from ortops.export._symbolics import Symbolic, replay, symbolic_for
from ortops.torch import _private
from ortops.torch._operator import OPERATORS, Operator

# A symbolic that is registered for the exporter's base opset serves all others.
_BASE_OPSET = 9
_SUFFIXES = {
    ir.AttributeType.INT: "i",
    ir.AttributeType.INTS: "i",
    ir.AttributeType.FLOAT: "f",
    ir.AttributeType.STRING: "s",
}


def register_operators() -> None:
    for operator in OPERATORS.values():
        register_custom_op_symbolic(operator.op.name(), functools.partial(_export, operator), _BASE_OPSET)


def overriding(op: Any, symbolic: Symbolic) -> contextlib.AbstractContextManager[None]:
    """Export one of PyTorch's operators by `symbolic` for a while, unless the user has a symbolic for it."""
    return _registered(op.name(), lambda g, *values: _translate(op, symbolic, g, values))


def keeping_unflatten_dynamic() -> contextlib.AbstractContextManager[None]:
    """The exporter's own `unflatten` defeats its shape inference, which then takes the example's sizes for constants.

    `nn.MultiheadAttention` would run at the traced length alone.
    """
    return _registered("aten::unflatten", _unflatten)


def _unflatten(g: Any, data: Any, dim: Any, sizes: Any) -> Any:
    rank = _private.torchscript_rank(data)
    if rank is None or not _private.torchscript_is_constant(dim):
        return _private.torchscript_unflatten(g, data, dim, sizes)
    axis = _python_value(dim) % rank
    shape = g.op("Shape", data)

    def kept(axes: range) -> list[Any]:
        return [g.op("Gather", shape, g.op("Constant", value_t=torch.tensor([index])), axis_i=0) for index in axes]

    target = g.op("Concat", *kept(range(axis)), sizes, *kept(range(axis + 1, rank)), axis_i=0)
    return g.op("Reshape", data, target, allowzero_i=0)


@contextlib.contextmanager
def _registered(name: str, function: Callable[..., Any]) -> Iterator[None]:
    if _private.has_custom_symbolic(name):
        yield
        return
    register_custom_op_symbolic(name, function, MIN_OPSET)
    try:
        yield
    finally:
        unregister_custom_op_symbolic(name, MIN_OPSET)


def _export(operator: Operator, g: Any, *values: Any) -> Any:
    outputs = _translate(operator.op, symbolic_for(operator.signature), g, values)
    typed = _output_types(operator, g, values)
    for output, (shape, dtype) in zip(outputs if isinstance(outputs, tuple) else [outputs], typed, strict=True):
        _set_type(output, shape, dtype)
    return outputs


def _output_types(operator: Operator, g: Any, values: Sequence[Any]) -> list[tuple[Sequence[Any], torch.dtype]]:
    """What the exporter cannot infer. The traced sizes will not do, as they do not tell which axes are dynamic."""
    if operator.signature is DROPOUT_MASK:
        return [([None], torch.uint8)]
    symbols = ShapeEnv()

    def unknown() -> torch.SymInt:
        size: torch.SymInt = symbols.create_unbacked_symint()
        _private.check(size >= 0)
        return size

    def described(value: Any, traced: Any, is_tensor: bool) -> Any:
        if not is_tensor:
            return _python_value(value)
        sizes = [unknown() if size is None else size for size in _sizes(value, traced) or ()]
        return SimpleNamespace(shape=sizes, dtype=_dtype(value, traced))

    arguments = operator.named([described(*item) for item in _arguments(operator.op, g, values)])
    wanted = arguments.get("wanted", 1)
    return [
        (shape, dtype) if wanted >> index & 1 else ([0], torch.float32 if wanted >> index == 0 else dtype)
        for index, (shape, dtype) in enumerate(operator.outputs(arguments))
    ]


def _translate(op: Any, symbolic: Symbolic, g: Any, values: Sequence[Any]) -> Any:
    natives: dict[ir.Value, Any] = {}

    def argument(value: Any, traced: Any, is_tensor: bool) -> Any:
        if not is_tensor and _private.torchscript_is_constant(value):
            return _python_value(value)
        stand_in = _stand_in(value, traced)
        natives[stand_in] = value
        return stand_in

    arguments = [argument(*item) for item in _arguments(op, g, values)]
    outputs = replay(symbolic, arguments, natives, functools.partial(_write, g))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _arguments(op: Any, g: Any, values: Sequence[Any]) -> Iterator[tuple[Any, Any, bool]]:
    """Each argument as exported and as traced, and whether it is a tensor. By now numbers look like tensors too."""
    for value, traced, declared in zip(values, g.original_node.inputs(), _private.schema_of(op).arguments, strict=True):
        yield value, traced, "Tensor" in str(declared.type) and not _private.torchscript_is_none(value)


def _python_value(value: Any) -> Any:
    if _private.torchscript_is_none(value):
        return None
    return value.node().t("value").tolist()


def _sizes(value: Any, traced: Any) -> Sequence[int | None] | None:
    """None stands for a dynamic axis, or for all of them if not even the rank is known."""
    known: list[int | None] | None = _private.torchscript_sizes(value)
    rank = _private.torchscript_rank(traced)
    return [None] * rank if known is None and rank is not None else known


def _dtype(value: Any, traced: Any) -> torch.dtype | None:
    types = [item.type() for item in (value, traced) if isinstance(item.type(), torch.TensorType)]
    return next((dtype for known in types if (dtype := known.dtype())), None)


def _stand_in(value: Any, traced: Any) -> ir.Value:
    sizes, dtype = _sizes(value, traced), _dtype(value, traced)
    stand_in = ir.Value(
        shape=None if sizes is None else ir.Shape(sizes),
        type=None if dtype is None else ir.TensorType(from_torch_dtype(dtype)),
    )
    if (example := _private.torchscript_sizes(traced)) is not None:
        stand_in.meta[EXAMPLE_SHAPE] = example
    if value.node().kind() == "onnx::Constant":
        stand_in.const_value = ir.tensor(value.node().t("value"))
    return stand_in


def _write(g: Any, node: ir.Node, inputs: Sequence[Any]) -> Sequence[Any]:
    attributes: dict[str, Any] = {}
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR:
            attributes[f"{name}_t"] = torch.tensor(attribute.value.numpy())
        else:
            attributes[f"{name}_{_SUFFIXES[attribute.type]}"] = attribute.value
    kind = f"{DOMAIN}::{node.op_type}" if node.domain == DOMAIN else node.op_type
    outputs = g.op(kind, *inputs, outputs=len(node.outputs), **attributes)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    if node.domain == DOMAIN and (shape := node.outputs[0].shape) is not None and node.outputs[0].dtype is not None:
        _set_type(outputs[0], list(shape), to_torch_dtype(node.outputs[0].dtype))
    return outputs


def _set_type(value: Any, shape: Sequence[Any], dtype: torch.dtype) -> None:
    sizes = [size if isinstance(size, int) else None for size in shape]
    value.setType(torch.TensorType.create_from_tensor(torch.empty((), dtype=dtype)).with_sizes(sizes))
