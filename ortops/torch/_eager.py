"""Tells when a call may go around PyTorch's dispatcher, whose trips through Python cost more than a small kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from ortops.torch import _private

_KEYS = _private.DispatchKeys.find()
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


def is_ordinary(tensors: Sequence[Any]) -> bool:
    """Whether these are plain CPU tensors, and no tracer, mode, transform or `torch.profiler.profile` is watching."""
    return (
        not is_compiling()
        and _KEYS is not None
        and _PLAIN_TYPES.issuperset(map(type, tensors))
        and not has_torch_function(tensors)
        and _KEYS.are_usual(tensors)
    )


def records_gradients(tensors: Sequence[Tensor]) -> bool:
    """For ordinary tensors."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return not all(map(Tensor.is_inference, tensors)) and _KEYS is not None and not _KEYS.exclude_autograd()
    return False
