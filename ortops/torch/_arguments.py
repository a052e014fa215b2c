"""Turns the Python arguments of the public functions into what the operators take."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortops.torch import _eager


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def sizes_of(tensor: Tensor) -> Sequence[int]:
    """The shape, for decisions. The TorchScript tracer makes sizes tensors, and warns whenever one is compared."""
    if not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return tensor.shape
    with warnings.catch_warnings(action="ignore"):
        return [int(size) for size in tensor.shape]


def expect_dense(operator: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or type(tensor).__name__ == "CausalBias":
            raise TypeError(f"{operator}: {name}: expected a dense tensor, got {type(tensor).__name__}")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(
                f"{operator}: {name}: expected a dense tensor, got a {'nested' if tensor.is_nested else 'sparse'} one"
            )


def expect_dense_or_none(operator: str, **tensors: Any) -> None:
    expect_dense(operator, **{name: tensor for name, tensor in tensors.items() if tensor is not None})


def real(operator: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{operator}: {name}: expected a number, got a tensor that requires a gradient")
    if isinstance(value, Tensor) and any(size != 1 for size in sizes_of(value)):
        raise TypeError(f"{operator}: {name}: expected a number, got a tensor of shape {list(value.shape)}")
    if not isinstance(value, (int, float, numbers.Real, torch.SymFloat, Tensor)):
        raise TypeError(f"{operator}: {name}: expected a number, got {type(value).__name__}")
    return float(value)


def probability(operator: str, name: str, value: Any) -> float:
    p = real(operator, name, value)
    if not 0 <= p <= 1:
        raise ValueError(f"{operator}: {name}: expected a probability between 0 and 1, got {p}")
    return p


def int64(operator: str, name: str, value: Any) -> int:
    """The signed number with the same 64 bits."""
    if not isinstance(value, (int, torch.SymInt)):
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"{operator}: {name}: expected an integer, got {type(value).__name__}")
        value = int(value)
    number: int = value
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"{operator}: {name}: expected an integer of 64 bits, got {number}")
    return number - 2**64 if number >= 2**63 else number


def integer_tensor(operator: str, name: str, value: Any) -> Tensor:
    """A tensor as it is, or nested lists of integers as a tensor. Sizes that are being traced stay dynamic."""
    if isinstance(value, Tensor):
        expect_dense(operator, **{name: value})
        return value
    if _holds_tensor(value):
        parts = [integer_tensor(operator, name, item) for item in value]
        return torch.stack([part.cpu() for part in parts])
    try:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            with warnings.catch_warnings(action="ignore"):  # that the result is a constant, as it should be
                tensor = torch.tensor(value, device="cpu")
        else:
            tensor = torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{operator}: {name}: expected a tensor or a list of integers, got {value!r:.80}") from error
    return tensor.long() if 0 in sizes_of(tensor) else tensor


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, (list, tuple)) and any(_holds_tensor(item) for item in value)
    )


def draw_seed() -> Tensor:
    """63 bits from PyTorch's generator, in three parts because ONNX draws float32, which holds 24 bits at most."""
    parts = torch.randint(0, 2**21, (3,), device="cpu")
    is_ordinary = _eager.is_ordinary([parts])
    low, middle, high = parts.tolist() if is_ordinary else parts.unbind()
    seed: Any = low + middle * 2**21 + high * 2**42
    drawn: Tensor = torch.scalar_tensor(seed, dtype=torch.int64, device="cpu") if is_ordinary else seed
    return drawn


def randomness(operator: str, p: float, seed: int | Tensor | None, offset: int) -> dict[str, Any]:
    """The arguments of any operator's dropout. With p = 0, nothing is drawn from the generator."""
    if isinstance(seed, Tensor):
        seed = seed if seed.is_meta else seed.cpu()
    elif seed is not None:
        seed = integer_tensor(operator, "seed", int64(operator, "seed", seed))
    elif p > 0:
        seed = draw_seed()
    return {"dropout_p": p, "seed": seed, "offset": int64(operator, "offset", offset)}


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cpu" if tensor.is_cpu else tensor.device.type
    enabled = (device == "cpu" or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast as autocast does: floating types only, and never float64."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def without_repeats(mask: Tensor) -> Tensor:
    """An expanded mask at its size in memory. A trace gets it whole, as its strides may differ from run to run."""
    if is_tracing():
        return mask
    return mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]


def autocast_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """`autocast` that does not write every element of an expanded view, unless each needs its own gradient."""
    if mask.requires_grad or is_tracing():
        return autocast(mask, dtype)
    return autocast(without_repeats(mask), dtype).expand(mask.shape)


def mask_or_bias(mask: Tensor | None) -> dict[str, Tensor | None]:
    return {"bias" if mask is not None and mask.is_floating_point() else "mask": mask}
