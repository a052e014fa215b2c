"""`KLDiv`, `KLDivLogits` and their gradients: signatures and standard forms. docs/onnx.md describes each field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ortops._operators.signature import Signature

if TYPE_CHECKING:
    from onnx_ir import Value

    from ortops._operators.builder import Builder

# The `reduction` attribute is an index into this; the first three are `torch.kl_div`'s numbers.
REDUCTIONS = ("none", "mean", "sum", "batchmean")


def _loss(g: Builder, like: Value, log_input: Value, log_target: Value, target: Value, reduction: Any) -> list[Value]:
    terms = g.Where(g.Equal(target, 0.0), 0.0, g.Mul(target, g.Sub(log_target, log_input)))
    # The rank of the result depends on the reduction, and the branches of an `If` must agree in rank. So an empty
    # list of axes stands for "none".
    every_axis = g.Range(0, g.size(g.Shape(terms), 0), 1)
    axes = g.Slice(every_axis, [0], g.Where(g.Equal(reduction, REDUCTIONS.index("none")), [0], [2**31]))
    total = g.ReduceSum(g.Cast(terms, to=_DOUBLE), axes, keepdims=0, noop_with_empty_axes=1)
    batch = g.Gather(g.Concat(g.Shape(like), [1], axis=0), 0)
    divisor = g.Where(g.Equal(reduction, REDUCTIONS.index("batchmean")), batch, 1)
    divisor = g.Where(g.Equal(reduction, REDUCTIONS.index("mean")), g.Size(terms), divisor)
    return [g.round_like(g.Div(g.float32(total), g.float32(divisor)), like)]


_DOUBLE = 11  # onnx.TensorProto.DOUBLE: a float32 sum of millions of terms drifts


def _standard_kl_div(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    given = g.float32(inputs["target"])
    log_target = g.choose(attributes["log_target"], lambda: given, lambda: g.Log(given))
    target = g.choose(attributes["log_target"], lambda: g.Exp(given), lambda: given)
    return _loss(g, inputs["input"], g.float32(inputs["input"]), log_target, target, attributes["reduction"])


def _standard_kl_div_logits(g: Builder, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> list[Value]:
    student, teacher = (
        g.LogSoftmax(g.Div(g.float32(inputs[name]), attributes["temperature"]), axis=-1)
        for name in KL_DIV_LOGITS.inputs
    )
    return _loss(g, inputs["student"], student, teacher, g.Exp(teacher), attributes["reduction"])


def _gradient_of(forward: Signature) -> Signature:
    return Signature(
        f"{forward.name}Grad",
        inputs=("grad", *forward.inputs),
        outputs=tuple(f"grad_{name}" for name in forward.inputs),
        attributes={**forward.attributes, "wanted": 0b1},
    )


KL_DIV = Signature(
    "KLDiv",
    inputs=("input", "target"),
    outputs=("loss",),
    attributes={"reduction": REDUCTIONS.index("mean"), "log_target": 0},
    standard=_standard_kl_div,
)
KL_DIV_GRAD = _gradient_of(KL_DIV)

KL_DIV_LOGITS = Signature(
    "KLDivLogits",
    inputs=("student", "teacher"),
    outputs=("loss",),
    attributes={"reduction": REDUCTIONS.index("batchmean"), "temperature": 1.0},
    standard=_standard_kl_div_logits,
)
KL_DIV_LOGITS_GRAD = _gradient_of(KL_DIV_LOGITS)
