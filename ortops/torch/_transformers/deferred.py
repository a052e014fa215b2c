"""A mask that is not built unless a model looks at it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ortops._operators.attention import OPEN
from ortops.torch._arguments import is_tracing
from ortops.torch._private import make_subclass, tree_map_only, without_torch_function

# What code would read that gets around `__torch_function__`. It must not pass for a mask.
_PLACEHOLDER = torch.full((), torch.nan, device="cpu")
# The questions that checkpointing, torch.compile and transformers ask of every tensor, and that need no values.
_ABOUT_THE_TENSOR = frozenset(
    [
        "shape",
        "size",
        "ndim",
        "dim",
        "ndimension",
        "numel",
        "stride",
        "storage_offset",
        "untyped_storage",
        "dtype",
        "device",
        "layout",
        "is_cpu",
        "is_cuda",
        "is_meta",
        "is_nested",
        "is_sparse",
        "is_quantized",
        "is_mkldnn",
        "is_conj",
        "is_neg",
        "is_inference",
        "is_leaf",
        "requires_grad",
        "grad",
        "grad_fn",
        "grad_dtype",
        "_base",
        "_is_view",
        "_version",
    ]
)


@dataclass(frozen=True)
class Rules:
    """What is visible: what the bool `mask` shows, within a band around each query and within its packed sequence."""

    mask: Tensor | None = None
    left: int = OPEN
    right: int = OPEN
    bottom_right: bool = False
    # Cumulative lengths of the queries and of the keys, over the whole batch laid end to end.
    edges: tuple[Tensor, Tensor] | None = None


class DeferredMask(Tensor):
    """To our attention it is `rules`. To anything else it is the additive [B, 1, Sq, Skv] mask of "eager" attention.

    Models slice their mask, add to it, or apply it in attention of their own, and "eager" is the form that all of them
    know. After such a use the tensor may have been written to, so from then on it replaces the rules.
    """

    rules: Rules
    built: Tensor | None
    _build: Callable[[], Tensor]
    _traced_facts: Mapping[str, Any]

    @staticmethod
    def make(
        rules: Rules, build: Callable[[], Tensor], shape: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> DeferredMask:
        # A compiled layer checks the real shape and type of its inputs. An exporter must see no use of the placeholder.
        stand_in = _PLACEHOLDER if is_tracing() else _PLACEHOLDER.to(device, dtype).expand(*shape)
        mask: DeferredMask = make_subclass(DeferredMask, stand_in)
        mask.rules, mask.built, mask._build = rules, None, build
        facts = {"shape": tuple(shape), "ndim": len(shape), "dim": len(shape), "dtype": dtype, "device": device}
        mask._traced_facts = facts if is_tracing() else {}
        return mask

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = self._build()
        return self.built

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _ABOUT_THE_TENSOR and args and isinstance(args[0], cls):
            if not args[0]._traced_facts:
                with without_torch_function():
                    return func(*args, **(kwargs or {}))
            if name in args[0]._traced_facts and len(args) == 1 and not kwargs:
                return args[0]._traced_facts[name]
        args, kwargs = tree_map_only(cls, cls.dense, (tuple(args), dict(kwargs or {})))
        return func(*args, **(kwargs or {}))
