"""Tells when a call may go around PyTorch's dispatcher, whose trips through Python cost more than a small kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_Key = torch._C.DispatchKey
_ON_CPU = (
    torch._C.DispatchKeySet(_Key.CPU)
    .add(_Key.BackendSelect)
    .add(_Key.ADInplaceOrView)
    .add(_Key.AutogradCPU)
    .add(_Key.AutocastCPU)
)
_CPU_KEYS = _ON_CPU.raw_repr()
_CPU_AND_CUDA_KEYS = _ON_CPU.add(_Key.CUDA).add(_Key.AutogradCUDA).add(_Key.AutocastCUDA).raw_repr()


def is_ordinary(tensors: Sequence[Tensor], *, cuda: bool = False) -> bool:
    """Whether these are plain tensors, and no tracer, mode, transform or `torch.profiler.profile` is watching.

    They must be on the CPU, unless `cuda` allows that device too.
    """
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    # Each of the others shows as a dispatch key, of a tensor or of the thread.
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return False
        keys |= torch._C._dispatch_keys(tensor).raw_repr()
    allowed = _CPU_AND_CUDA_KEYS if cuda else _CPU_KEYS
    return not keys & ~allowed and not torch._C._autograd._profiler_enabled()


def records_gradients(tensors: Sequence[Tensor]) -> bool:
    return (
        torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors)
        and not all(tensor.is_inference() for tensor in tensors)
        and not torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.AutogradFunctionality)
    )
