"""Dropout whose mask is a pure function of a seed, so the backward pass draws it again instead of storing it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ortops._operators import DROPOUT, DROPOUT_MASK, output_shapes
from ortops.torch import _arguments, _plain
from ortops.torch._operator import Operator


def _mask_shape(*_: Any) -> list[output_shapes.Shape]:
    """It depends on the values of an input."""
    return [(torch.library.get_ctx().new_dynamic_size(),)]


FORWARD = Operator(DROPOUT, output_shapes.dropout, _plain.dropout)
FORWARD.differentiate(
    lambda grad, a, _outputs, _needed: {"input": FORWARD(input=grad, **a)},
    unsaved=("input",),
    shortcut=lambda grad, saved, attributes, _: (FORWARD.first_output((grad, *saved), attributes, False), None, None),
)
MASK = Operator(DROPOUT_MASK, _mask_shape)


def dropout_mask(shape: Sequence[int], p: float, seed: int | Tensor | None, offset: int = 0) -> Tensor:
    """The bits that every operator's dropout uses for this shape: uint8, least significant first, 1 for kept."""
    name = DROPOUT_MASK.name
    sizes = _arguments.integer_tensor(name, "shape", shape)
    mask: Tensor = MASK(shape=sizes, **_arguments.randomness(name, _arguments.probability(name, "p", p), seed, offset))
    return mask


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: int | Tensor | None = None,
    offset: int = 0,
    mask: Tensor | None = None,
) -> Tensor:
    """`F.dropout`. A packed `mask`, as `dropout_mask` makes them, may stand in for the seed."""
    name = DROPOUT.name
    p = _arguments.probability(name, "p", p)
    if mask is not None and seed is not None:
        raise ValueError(f"{name}: expected a seed or a mask, got both")
    if not training or (p == 0 and mask is None):
        return input
    _arguments.expect_dense(name, input=input)
    _arguments.expect_dense_or_none(name, mask=mask)
    if mask is None:
        output: Tensor = FORWARD(input=input, **_arguments.randomness(name, p, seed, offset))
    else:
        output = FORWARD(input=input, mask=mask.contiguous(), use_mask=1, dropout_p=p)
    if inplace:
        return input.copy_(output)
    if _arguments.is_exporting() or input.is_contiguous():
        return output
    # As in PyTorch, a permuted input, such as a channels-last one, keeps its order in memory.
    like_input = torch.empty_like(input)
    return output if like_input.is_contiguous() else like_input.copy_(output)


class Dropout(nn.Dropout):
    """`nn.Dropout` that stores no mask."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)
