"""The operators as PyTorch functions and modules, with autograd."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'ortops.torch needs PyTorch: install the extra, pip install "ortops[torch]"', name="torch"
    )

from ortops.torch import ascend
from ortops.torch._attention import attention
from ortops.torch._deformable_attention import MultiScaleDeformableAttention, deformable_attention
from ortops.torch._dropout import Dropout, dropout, dropout_mask
from ortops.torch._kl_div import KLDivLoss, kl_div, kl_div_logits
from ortops.torch._softmax_dropout import softmax_dropout
from ortops.torch._transformers import register_with_transformers

__all__ = [
    "Dropout",
    "KLDivLoss",
    "MultiScaleDeformableAttention",
    "ascend",
    "attention",
    "deformable_attention",
    "dropout",
    "dropout_mask",
    "kl_div",
    "kl_div_logits",
    "register_with_transformers",
    "softmax_dropout",
]
