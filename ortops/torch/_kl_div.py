"""KL divergence, from log-probabilities or straight from logits."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ortops._operators import KL_DIV, KL_DIV_GRAD, KL_DIV_LOGITS, KL_DIV_LOGITS_GRAD, output_shapes
from ortops._operators.kl_div import REDUCTIONS
from ortops.torch import _arguments, _plain
from ortops.torch._operator import Gradient, Operator

FORWARD = Operator(KL_DIV, output_shapes.kl_div, _plain.kl_div)
FORWARD.differentiate(Gradient(KL_DIV_GRAD))
FROM_LOGITS = Operator(KL_DIV_LOGITS, output_shapes.kl_div, _plain.kl_div_logits)
FROM_LOGITS.differentiate(Gradient(KL_DIV_LOGITS_GRAD))


def _reduction(operator: str, reduction: str | int) -> int:
    if isinstance(reduction, str) and reduction in REDUCTIONS:
        return REDUCTIONS.index(reduction)
    if type(reduction) is int and 0 <= reduction <= 2:
        return reduction
    raise ValueError(
        f"{operator}: reduction: expected 'none', 'mean', 'sum', 'batchmean', 0, 1 or 2, got {reduction!r}"
    )


def _promoted(operator: str, **pair: Tensor) -> dict[str, Tensor]:
    _arguments.expect_dense(operator, **pair)
    for name, tensor in pair.items():
        if not tensor.is_floating_point():
            raise TypeError(f"{operator}: {name}: expected a floating type, got {tensor.dtype}")
    first, second = pair.values()
    dtype = torch.promote_types(first.dtype, second.dtype)
    if _arguments.autocast_dtype(first) is not None:
        dtype = torch.promote_types(dtype, torch.float32)
    return {name: tensor if tensor.dtype == dtype else tensor.to(dtype) for name, tensor in pair.items()}


def kl_div(input: Tensor, target: Tensor, *, reduction: str | int = "mean", log_target: bool = False) -> Tensor:
    """`F.kl_div`, except that a target probability of 0 gives a term and gradients of 0 even where `input` is -inf."""
    pair = _promoted(KL_DIV.name, input=input, target=target)
    loss: Tensor = FORWARD(**pair, reduction=_reduction(KL_DIV.name, reduction), log_target=1 if log_target else 0)
    return loss


def kl_div_logits(
    student: Tensor, teacher: Tensor, *, temperature: float = 1.0, reduction: str | int = "batchmean"
) -> Tensor:
    """The distillation loss between the softmaxes of two sets of logits over their last axis, with no T * T factor."""
    name = KL_DIV_LOGITS.name
    pair = _promoted(name, student=student, teacher=teacher)
    loss: Tensor = FROM_LOGITS(
        **pair, reduction=_reduction(name, reduction), temperature=_arguments.real(name, "temperature", temperature)
    )
    return loss


class KLDivLoss(nn.KLDivLoss):
    """`nn.KLDivLoss` on `kl_div`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
