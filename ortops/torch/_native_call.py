"""Hands PyTorch tensors, and PyTorch's threads, to the C++ kernels."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortops import _native
from ortops.torch import _private

# By their numbers in ONNX's TensorProto, which is how the kernels name types.
_DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    14: torch.complex64,
    15: torch.complex128,
    16: torch.bfloat16,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_UNKNOWN_CODE = -1
_CPU = torch.device("cpu")
with torch.inference_mode(False):  # autograd saves it
    _NOTHING = torch.empty(0, device=_CPU)
_TENSORS = _native.Tensors(torch.empty, _CPU, _DTYPES)


def use_pytorch_threads() -> None:
    if not (address := _private.parallel_for_address()):
        warnings.warn(f"PyTorch {torch.__version__} does not lend its threads, so ortops runs on one", stacklevel=2)
    _native.use_parallel_for(address)


use_pytorch_threads()
_native.instruction_set()  # an unknown ORTOPS_ISA should fail at import


def run(name: str, inputs: Sequence[Tensor | None], attributes: Sequence[Any], needed: int = -1) -> list[Tensor]:
    """Run a kernel and return its outputs.

    A caller that will not pass on the outputs that are not `wanted` gives that as `needed`, and saves allocating them.
    """
    return _TENSORS.run(name, inputs, attributes, needed, _NOTHING, torch.get_num_threads())


def check(name: str, inputs: Sequence[Tensor | None], attributes: Sequence[Any], *, read_values: bool) -> None:
    """Raise what the kernel would, for tensors that it will not get: fake ones, float64 ones, or on another device.

    With `read_values`, the integer tensors that steer addresses are checked too.
    """
    is_double = inputs[0] is not None and inputs[0].dtype == torch.float64
    described: list[Any] = []
    alive = []
    for tensor in inputs:
        if tensor is None:
            described.append(None)
            continue
        shape = [_private.example_of(size) if isinstance(size, torch.SymInt) else size for size in tensor.shape]
        if None in shape:
            return
        code = _CODES.get(tensor.dtype, _UNKNOWN_CODE)
        if is_double and tensor.dtype == torch.float64:
            code = _CODES[torch.float32]
        if read_values and tensor.dtype in (torch.int32, torch.int64) and not tensor.is_meta:
            alive.append(tensor.cpu())
            described.append((alive[-1].data_ptr(), code, shape, alive[-1].stride()))
        else:
            described.append((0, code, shape, [1] * len(shape)))
    _native.check(name, described, attributes)
