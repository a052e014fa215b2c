"""A mask that is not built unless a model looks at it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ortops._operators.attention import OPEN

# No mask broadcasts like this, so code that gets around `__torch_function__` fails instead of reading it.
_PLACEHOLDER = torch.empty((0,) * 5, dtype=torch.bool, device="cpu")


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
    _facts: Mapping[str, Any]

    @staticmethod
    def make(
        rules: Rules, build: Callable[[], Tensor], shape: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> DeferredMask:
        mask = Tensor._make_subclass(DeferredMask, _PLACEHOLDER)
        mask.rules, mask.built, mask._build = rules, None, build
        mask._facts = {"shape": torch.Size(shape), "ndim": len(shape), "dtype": dtype, "device": device}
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
        if len(args) == 1 and not kwargs and isinstance(args[0], cls) and args[0].built is None:
            facts = args[0]._facts
            known = {**facts, "size": facts["shape"], "dim": facts["ndim"], "requires_grad": False}
            if name in known:
                return known[name]
        args, kwargs = tree_map_only(cls, cls.dense, (tuple(args), dict(kwargs or {})))
        return func(*args, **(kwargs or {}))
