"""`torch_npu`'s dropout, alone and after a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ortops.torch import _arguments
from ortops.torch._dropout import Dropout, dropout, dropout_mask
from ortops.torch._softmax_dropout import softmax_dropout

# The shapes for which `torch_npu` has a fused kernel: these numbers of rows, in a multiple of so many matrices.
_FUSED_ROWS, _FUSED_MATRICES = (128, 256, 384, 512), 32


def _npu_dropout_gen_mask(
    self: Tensor,
    size: Sequence[int],
    p: float,
    seed: int | Tensor | None,
    offset: int,
    *,
    parallel: bool | None = True,
    sync: bool | None = None,
) -> Tensor:
    """`dropout_mask` on the device of `self`, padded with zeros to a multiple of 128 bits."""
    _arguments.expect_dense("_npu_dropout_gen_mask", self=self)
    mask = dropout_mask(size, p, seed, offset)
    bits = 1
    for length in size:
        bits = bits * length
    return torch.cat([mask, mask.new_zeros((bits + 127) // 128 * 16 - (bits + 7) // 8)]).to(self.device)


def npu_dropout_do_mask(self: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The elements that the packed `mask` keeps, times `1 / (1 - p)`; and the mask."""
    _arguments.expect_dense("npu_dropout_do_mask", self=self, mask=mask)
    return dropout(self, p, mask=mask), mask


def npu_dropout_with_add_softmax(
    self: Tensor, x1: Tensor, alpha: float, prob: float, dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A fresh packed mask, `softmax(alpha * self + x1, dim)`, and that softmax after dropout by the mask."""
    name = "npu_dropout_with_add_softmax"
    _expect_additive(name, "x1", x1)
    p = _arguments.probability(name, "prob", prob)
    softmax = softmax_dropout(self, x1, scale=_arguments.real(name, "alpha", alpha), dim=dim)
    mask = _npu_dropout_gen_mask(self, softmax.shape, p, None, 0)
    return mask, softmax, dropout(softmax, p, training=p > 0, mask=mask)


def fuse_add_softmax_dropout(
    training: bool,
    dropout: Callable[[Tensor], Tensor] | None,
    attn_mask: Tensor,
    attn_scores: Tensor,
    attn_head_size: float,
    p: float = 0.5,
    dim: int = -1,
) -> Tensor:
    """`softmax(attn_mask + attn_scores / sqrt(attn_head_size))`, and then the `dropout` module.

    As in `torch_npu`, dropout with `p` takes the module's place when `training` on scores `[n, c, h, w]` with `h` one
    of 128, 256, 384 and 512, and `n * c` a multiple of 32. In training, a `dropout` of None means `p` at any shape.
    """
    name = "fuse_add_softmax_dropout"
    _expect_additive(name, "attn_mask", attn_mask)
    head_size = _arguments.real(name, "attn_head_size", attn_head_size)
    if not head_size > 0:
        raise ValueError(f"{name}: attn_head_size: expected a positive number, got {attn_head_size}")
    _arguments.expect_dense(name, attn_scores=attn_scores)
    uses_p = training and (dropout is None or _has_fused_shape(attn_scores))
    output = softmax_dropout(attn_scores, attn_mask, scale=1 / math.sqrt(head_size), p=p, training=uses_p, dim=dim)
    return output if uses_p or dropout is None else dropout(output)


def _has_fused_shape(scores: Tensor) -> bool:
    shape = _arguments.sizes_of(scores)
    return (
        len(shape) == 4
        and any(shape[2] == rows for rows in _FUSED_ROWS)
        and bool(shape[0] * shape[1] % _FUSED_MATRICES == 0)
    )


def _expect_additive(operator: str, name: str, mask: Tensor) -> None:
    """`softmax_dropout` would take True for visible, and on an NPU it means hidden."""
    _arguments.expect_dense(operator, **{name: mask})
    if not mask.is_floating_point():
        raise TypeError(f"{operator}: {name}: expected a floating type, to add to the scores, got {mask.dtype}")


class DropoutWithByteMask(Dropout):
    """`Dropout`. As in `torch_npu`, `max_seed` does not limit the seeds that are drawn."""

    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 1023) -> None:
        super().__init__(p, inplace)
        self.max_seed = max_seed
