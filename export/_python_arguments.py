"""Keeps flags and defaults out of a TorchScript trace."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def python_arguments_kept(model: object, args: Any, kwargs: Mapping[str, Any] | None) -> Iterator[None]:
    """Inside this, `model` gets each flag and each default number as it is, and keyword-only arguments by keyword.

    The exporter fills in the defaults, passes everything by position, and makes a tensor of each bool and number.
    PyTorch's own layers refuse that, as for `is_causal`.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        yield
        return
    positional = list(args) if isinstance(args, tuple | list) else [args]
    if kwargs is None:
        kwargs = positional.pop() if positional and isinstance(positional[-1], dict) else {}
    later = list(inspect.signature(model.forward).parameters.values())[len(positional) :]
    filled = [item for item in later if item.name in kwargs or item.default is not item.empty]

    def restore(_: nn.Module, traced: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        handle.remove()  # later calls are the model's own
        if len(traced) != len(positional) + len(filled):
            return None
        first = [own if isinstance(own, bool) else item for own, item in zip(positional, traced, strict=False)]
        for parameter, item in zip(filled, traced[len(positional) :], strict=True):
            own = kwargs.get(parameter.name, parameter.default)
            value = own if isinstance(own, bool if parameter.name in kwargs else int | float) else item
            if parameter.kind == parameter.KEYWORD_ONLY:
                keywords[parameter.name] = value
            else:
                first.append(value)
        return tuple(first), keywords

    with model.register_forward_pre_hook(restore, prepend=True, with_kwargs=True) as handle:
        yield
