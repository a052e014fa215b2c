"""Scale, mask, softmax and dropout in one pass over memory."""

from __future__ import annotations

import torch
from torch import Tensor

from ortops._operators import SOFTMAX_DROPOUT, SOFTMAX_DROPOUT_GRAD, output_shapes
from ortops.torch import _arguments, _plain
from ortops.torch._operator import Gradient, Operator

FORWARD = Operator(SOFTMAX_DROPOUT, output_shapes.softmax_dropout, _plain.softmax_dropout)
BACKWARD = Gradient(SOFTMAX_DROPOUT_GRAD, float32=("bias",))
FORWARD.differentiate(BACKWARD)


def softmax_dropout(
    scores: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    p: float = 0.0,
    training: bool = True,
    dim: int = -1,
    seed: int | Tensor | None = None,
    offset: int = 0,
) -> Tensor:
    """`dropout(softmax(scores * scale + mask, dim))`.

    `mask` broadcasts to the scores. True in a bool mask means visible, and a row with nothing visible gives zeros.
    """
    name = SOFTMAX_DROPOUT.name
    _arguments.expect_dense(name, scores=scores)
    _arguments.expect_dense_or_none(name, mask=mask)
    p = _arguments.probability(name, "p", p)
    if mask is not None and mask.dtype != scores.dtype:
        mask = _arguments.autocast_mask(mask, torch.float32)
    output: Tensor = FORWARD(
        scores=scores if scores.dim() else scores[None],  # ONNX's `Softmax` needs an axis
        scale=_arguments.real(name, "scale", scale),
        axis=_arguments.int64(name, "dim", dim),
        **_arguments.mask_or_bias(mask),
        **_arguments.randomness(name, p if training else 0.0, seed, offset),
    )
    return output if scores.dim() else output[0]
