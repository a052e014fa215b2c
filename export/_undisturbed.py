"""Tracing runs a model's code. This puts back what that changes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def undisturbed(model: object) -> Iterator[None]:
    """Trace inside this, and the model's attributes and PyTorch's generator are afterwards as they were.

    The fast path of `nn.Transformer` is off meanwhile: it is one opaque operator that no exporter knows.
    """
    everything = model.modules() if isinstance(model, nn.Module) else ()
    modules = [module for module in everything if not isinstance(module, torch.jit.ScriptModule)]
    tables: list[Any] = [table for module in modules for table in (vars(module), module._parameters, module._buffers)]
    saved = [copy.copy(table) for table in tables]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for table, content in zip(tables, saved, strict=True):
            table.clear()
            table.update(content)


@contextlib.contextmanager
def buffers_kept(model: object) -> Iterator[None]:
    """For tracing on real tensors, which updates running statistics in place."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()] if isinstance(model, nn.Module) else []
    try:
        yield
    finally:
        for buffer, content in saved:
            if not torch.equal(buffer, content):
                buffer.detach().copy_(content)
