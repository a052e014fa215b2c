"""Our symbolics in the exporter that is built on `torch.export`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
from onnx.defs import OpSchema
from onnxscript.function_libs.torch_lib.registration import torch_op

from ortops._operators import SIGNATURES
from ortops._operators.signature import DOMAIN, DOMAIN_VERSION
from ortops.export._symbolics import Symbolic, replay, symbolic_for
from ortops.torch._operator import OPERATORS

_OUR_OPSET = onnxscript.values.Opset(DOMAIN, DOMAIN_VERSION)
_ELEMENT_TYPES = [f"tensor({name})" for name in ("float", "float16", "bfloat16", "bool", "uint8", "int32", "int64")]


def register_operators() -> None:
    """The exporter reads this table of translations anew for each export."""
    for operator in OPERATORS.values():
        translate = functools.wraps(_ortops_operator)(translation(symbolic_for(operator.signature)))
        torch_op(operator.op.name(), trace_only=True)(translate)


def _ortops_operator():  # type: ignore[no-untyped-def]
    """The source that onnxscript parses for each of ours, on every export. It logs errors for `*arguments` or `Any`."""


def translation(symbolic: Symbolic) -> Callable[..., Any]:
    """`symbolic` as an entry of the exporter's translation table."""

    def translate(*arguments: Any, **keywords: Any) -> Any:
        natives: dict[ir.Value, ir.Value] = {}

        def stand_in(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [stand_in(part) for part in item]
            if not isinstance(item, ir.Value):
                return item
            value = ir.Value(type=item.type, shape=item.shape)
            natives[value] = item
            return value

        bound = functools.partial(symbolic, **{name: stand_in(item) for name, item in keywords.items()})
        outputs = replay(bound, [stand_in(item) for item in arguments], natives, _write)
        return outputs[0] if len(outputs) == 1 else outputs

    return translate


def _write(node: ir.Node, inputs: Sequence[Any]) -> Sequence[Any]:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.domain == DOMAIN:
        outputs = onnxscript.values.Op(_OUR_OPSET, node.op_type, _schema(node))(*inputs, **attributes)
        if node.outputs[0].shape is not None:
            outputs.type, outputs.shape = node.outputs[0].type, node.outputs[0].shape
    else:
        outputs = getattr(onnxscript.opset18, node.op_type)(*inputs, **attributes)
    return [outputs] if isinstance(outputs, ir.Value) else list(outputs)


def _schema(node: ir.Node) -> OpSchema:
    """Tells the exporter which arguments are inputs, and how many outputs to make. It is never registered with ONNX."""
    signature = SIGNATURES[node.op_type]
    inputs, outputs = signature.inputs[: len(node.inputs)], signature.outputs[: len(node.outputs)]
    return OpSchema(
        node.op_type,
        DOMAIN,
        DOMAIN_VERSION,
        inputs=[OpSchema.FormalParameter(name, f"In_{name}") for name in inputs],
        outputs=[OpSchema.FormalParameter(name, f"Out_{name}") for name in outputs],
        type_constraints=[
            (f"{side}_{name}", _ELEMENT_TYPES, "")
            for side, names in (("In", inputs), ("Out", outputs))
            for name in names
        ],
        attributes=[
            OpSchema.Attribute(name, getattr(OpSchema.AttrType, attribute.type.name))
            for name, attribute in node.attributes.items()
        ],
    )
