"""What runs in place of PyTorch's own operators while both passes are traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import ortops.torch
from ortops._operators.attention import BHSD, BSHD
from ortops.torch import _attention

aten = torch.ops.aten
_ABOVE_AUTOGRAD = torch.DispatchKey.AutogradCPU


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """The dispatcher makes the swaps, so they reach inside `nn.MultiheadAttention` and checkpointed recomputation."""
    with enable_python_dispatcher(), contextlib.ExitStack() as stack, _RepeatedDraws():
        for op, substitute in _SUBSTITUTES.items():
            stack.enter_context(_swapped(op, substitute))
        yield


@contextlib.contextmanager
def _swapped(op: Any, substitute: Callable[..., Any]) -> Iterator[None]:
    def install(kernel: Any) -> None:
        op.py_kernels.pop(_ABOVE_AUTOGRAD, None)
        if kernel is not None:
            op.py_kernels[_ABOVE_AUTOGRAD] = kernel
        op._dispatch_cache.clear()

    def kernel(*args: Any, **kwargs: Any) -> Any:
        install(original)  # for a substitute that calls `op` itself
        try:
            return substitute(*args, **kwargs)
        finally:
            install(kernel)

    original = op.py_kernels.get(_ABOVE_AUTOGRAD)
    install(kernel)
    try:
        yield
    finally:
        install(original)


def _kl_div(input: Tensor, target: Tensor, reduction: int = 1, *, log_target: bool = False) -> Tensor:
    return ortops.torch.kl_div(input, target, reduction=reduction, log_target=log_target)


def _attention_for_training(*positional: Any) -> tuple[Tensor, ...]:
    """Keep the statistics that the backward pass needs, and read transposed heads where they lie."""
    arguments = _attention.FORWARD.named(positional)
    if torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in positional):
        arguments["wanted"] |= _attention.outputs_for_backward(arguments["query"].dtype)
    transposed = [
        name
        for name in ("query", "key", "value")
        if tuple(arguments[f"{name}_perm"]) == BHSD and _attention.is_transposed(arguments[name])
    ]
    for name in transposed:
        arguments.update({name: arguments[name].transpose(1, 2), f"{name}_perm": BSHD})
    if "query" not in transposed or tuple(arguments["output_perm"]) != BHSD:
        return tuple(_attention.FORWARD(**arguments))
    output, row_max, row_sum, unrounded = _attention.FORWARD(**{**arguments, "output_perm": BSHD})
    return output.transpose(1, 2), row_max, row_sum, unrounded.transpose(1, 2) if unrounded.dim() == 4 else unrounded


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: ortops.torch.attention,
    aten.dropout.default: ortops.torch.dropout,
    aten.dropout_.default: lambda input, p, train: ortops.torch.dropout(input, p, train, inplace=True),
    aten.kl_div.default: _kl_div,
    _attention.FORWARD.op: _attention_for_training,
}


class _RepeatedDraws(TorchDispatchMode):
    """Checkpointing rewinds the generator to draw the same numbers again. A graph cannot, so it reuses the first."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._drawn: dict[tuple[Any, int], Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs or {})
        with _disable_current_modes():
            position = func, int(torch.randint(2**62, ()))
        if position in self._drawn:
            earlier = self._drawn[position]
            return args[0].copy_(earlier) if func._schema.is_mutable else earlier.clone()
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self._drawn[position] = result.clone()
        return result
