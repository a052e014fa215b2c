"""Hands PyTorch tensors, and PyTorch's threads, to the C++ kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortops import _native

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


def use_pytorch_threads() -> None:
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    _native.use_parallel_for(ctypes.cast(parallel_for, ctypes.c_void_p).value or 0)


use_pytorch_threads()
_native.instruction_set()  # an unknown ORTOPS_ISA should fail at import


def run(name: str, inputs: Sequence[Tensor | None], attributes: Sequence[Any]) -> list[Tensor]:
    """Run a kernel on the first input's device and return its outputs."""
    outputs: dict[int, Tensor] = {}
    device = _CPU if inputs[0] is None else inputs[0].device

    def allocate(index: int, code: int, shape: list[int]) -> int:
        outputs[index] = torch.empty(shape, dtype=_DTYPES[code], device=device)
        return outputs[index].data_ptr()

    described = [
        None
        if tensor is None
        else (_address(name, tensor), _CODES.get(tensor.dtype, _UNKNOWN_CODE), tensor.shape, tensor.stride())
        for tensor in inputs
    ]
    if device == _CPU:
        _native.run(name, described, attributes, allocate, torch.get_num_threads())
    else:
        with torch.cuda.device(device.index):
            _native.run_on_cuda(name, described, attributes, allocate, *_cuda_context(device))
    return [outputs[index] for index in range(len(outputs))]


def _cuda_context(device: torch.device) -> tuple[Callable[[int], int], int, int, bool]:
    held = []

    # PyTorch reuses freed memory only for later work on the same stream, so it need not outlive the call.
    def scratch(size: int) -> int:
        held.append(torch.empty(size, dtype=torch.uint8, device=device))
        return held[-1].data_ptr()

    stream = torch.cuda.current_stream(device.index).cuda_stream
    return scratch, device.index, stream, torch.are_deterministic_algorithms_enabled()


def _address(name: str, tensor: Tensor) -> int:
    address = tensor.data_ptr()
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # Sharded training frees or shrinks the storage behind a live tensor.
    stored = tensor.untyped_storage().nbytes()
    if count and stored < (tensor.storage_offset() + count) * tensor.itemsize:
        raise ValueError(
            f"{name}: expected tensors with data, got one of shape {list(tensor.shape)} "
            f"whose storage has only {stored} bytes"
        )
    return address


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
        # Asking for a symbolic size's value would fix it in the trace, so use the example that it was traced with.
        shape = [size.node.hint if isinstance(size, torch.SymInt) else size for size in tensor.shape]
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
    _native.run(name, described, attributes, None, 1)
