"""What runs in place of PyTorch's own operators while both passes are traced."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import ortops.torch
from ortops._operators.attention import BHSD, BSHD
from ortops.torch import _attention, _private

aten = torch.ops.aten
_ABOVE_AUTOGRAD = torch.DispatchKey.AutogradCPU


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """The dispatcher makes the swaps, so they reach inside `nn.MultiheadAttention` and checkpointed recomputation."""
    with _private.enable_python_dispatcher(), contextlib.ExitStack() as stack, _repeated_draws():
        for op, substitute in _SUBSTITUTES.items():
            stack.enter_context(_swapped(op, substitute))
        yield


@contextlib.contextmanager
def _swapped(op: Any, substitute: Callable[..., Any]) -> Iterator[None]:
    install = functools.partial(_private.swap_python_kernel, op, _ABOVE_AUTOGRAD)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        install(original)  # for a substitute that calls `op` itself
        try:
            return substitute(*args, **kwargs)
        finally:
            install(kernel)

    original = install(kernel)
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


def _max_pool1d(input: Tensor, *options: Any, **named: Any) -> Tensor:
    """PyTorch's own fixes the length at the example's."""
    pooled: Tensor = aten.max_pool1d_with_indices(input, *options, **named)[0]
    return pooled


def _replication_pad(input: Tensor, padding: Sequence[int]) -> Tensor:
    """As a selection, whose backward pass has an ONNX form."""
    for axis, (before, behind) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        size = input.shape[-axis]
        input = input.index_select(-axis, torch.arange(-before, size + behind).clamp(0, size - 1))
    return input


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: ortops.torch.attention,
    aten.dropout.default: ortops.torch.dropout,
    aten.dropout_.default: lambda input, p, train: ortops.torch.dropout(input, p, train, inplace=True),
    aten.kl_div.default: _kl_div,
    aten.max_pool1d.default: _max_pool1d,
    **{getattr(aten, f"replication_pad{axes}d").default: _replication_pad for axes in (1, 2, 3)},
    _attention.FORWARD.op: _attention_for_training,
}


def _repeated_draws() -> Any:
    """Checkpointing rewinds the generator to draw the same numbers again. A graph cannot, so it reuses the first."""
    drawn: dict[tuple[Any, int], Tensor] = {}

    def dispatch(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs or {})
        with _private.disable_current_modes():
            position = func, int(torch.randint(2**62, ()))
        if position in drawn:
            return args[0].copy_(drawn[position]) if _private.schema_of(func).is_mutable else drawn[position].clone()
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            drawn[position] = result.clone()
        return result

    return type("RepeatedDraws", (_private.TorchDispatchMode,), {"__torch_dispatch__": dispatch})()
