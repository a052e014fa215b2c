"""Fused operators for ONNX Runtime. Imports without PyTorch."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds this source folder first, while the binaries are in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

if TYPE_CHECKING:
    from ortops._library import get_library_path
    from ortops._rewrite import fuse, lower
    from ortops._session import InferenceSession, enable, register
    from ortops._training import Trainer

__all__ = ["InferenceSession", "Trainer", "enable", "fuse", "get_library_path", "lower", "register"]

# Loaded on first use, so that asking for the library's path imports neither onnx nor onnxruntime.
_HOMES = {
    "enable": "_session",
    "fuse": "_rewrite",
    "get_library_path": "_library",
    "lower": "_rewrite",
    "InferenceSession": "_session",
    "register": "_session",
    "Trainer": "_training",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
