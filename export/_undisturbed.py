"""Tracing runs a model's code. This puts back what that changes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ortops.torch import _private


@contextlib.contextmanager
def undisturbed(model: object) -> Iterator[None]:
    """Trace inside this, and the model's attributes and PyTorch's generator are afterwards as they were.

    The fast path of `nn.Transformer` is off meanwhile: it is one opaque operator that no exporter knows.
    """
    everything = list(model.modules()) if isinstance(model, nn.Module) else []
    modes = [(module, module.training) for module in everything if hasattr(module, "training")]
    modules = [module for module in everything if not isinstance(module, torch.jit.ScriptModule)]
    tables: list[Any] = [table for module in modules for table in (vars(module), *_private.tables_of(module))]
    saved = [copy.copy(table) for table in tables]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.random.fork_rng(devices=[]), _contents_kept(plain_tensors(model).values()):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for table, content in zip(tables, saved, strict=True):
            table.clear()
            table.update(content)
        for module, mode in modes:  # a script module keeps it elsewhere
            module.training = mode


def buffers_kept(model: object) -> contextlib.AbstractContextManager[None]:
    """For tracing on real tensors, which updates running statistics in place."""
    return _contents_kept(model.buffers() if isinstance(model, nn.Module) else ())


def plain_tensors(model: object) -> dict[str, Tensor]:
    """The attributes that are neither parameters nor buffers. No tracer swaps them for fakes, so writes are real."""
    return {
        f"{prefix}.{key}" if prefix else key: value
        for prefix, module in (model.named_modules() if isinstance(model, nn.Module) else ())
        for key, value in vars(module).items()
        if type(value) is Tensor and not value.is_inference()
    }


@contextlib.contextmanager
def _contents_kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    comparable = (t for t in tensors if t.layout == torch.strided and not (t.is_meta or t.is_nested))
    saved = [(tensor, tensor.detach().clone()) for tensor in comparable]
    try:
        yield
    finally:
        for tensor, content in saved:
            if not torch.equal(tensor, content):
                tensor.detach().copy_(content)
