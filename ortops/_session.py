"""ONNX Runtime sessions with our operators loaded."""

from __future__ import annotations

import functools
import mmap
import os
import re
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from ortops import _native
from ortops._library import get_library_path

_OLDEST_ONNXRUNTIME = (1, 24)
# Providers that keep their tensors in the host's memory, so that our nodes need no copies.
_HOST_PROVIDERS = {f"{name}ExecutionProvider" for name in ("CPU", "Azure", "Xnnpack", "Dnnl", "ACL", "OpenVINO")}
# How protobuf writes `domain = "ortops"` in a node. Looking for it is far cheaper than parsing the model.
_NODE_OF_OURS = b"\x3a\x06ortops"
_SMALL_MODEL_BYTES = 2**20

_registered: weakref.WeakSet[onnxruntime.SessionOptions] = weakref.WeakSet()


def register(options: onnxruntime.SessionOptions | None = None) -> onnxruntime.SessionOptions:
    """Load our operators into `options`, or into new options, and return them. Safe to call twice."""
    if tuple(map(int, re.findall(r"\d+", onnxruntime.__version__)[:2])) < _OLDEST_ONNXRUNTIME:
        raise ImportError(
            f"ortops needs onnxruntime {'.'.join(map(str, _OLDEST_ONNXRUNTIME))} or later, found "
            f"{onnxruntime.__version__}; upgrade the package that provides it (onnxruntime, onnxruntime-gpu, ...)"
        )
    if options is None:
        options = onnxruntime.SessionOptions()
    if options not in _registered:
        options.register_custom_ops_library(get_library_path())
        _registered.add(options)
    return options


def enable() -> None:
    """Load our operators into every `onnxruntime.InferenceSession` that this process makes from now on.

    For tools that make their sessions themselves. Safe to call twice.
    """
    register()  # so that a missing library or an old runtime is reported here
    # The class itself is changed, since tools have imported it under names of their own.
    original = onnxruntime.InferenceSession.__init__
    if getattr(original, "loads_ortops", False):
        return

    @functools.wraps(original)
    def with_our_operators(self: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
        if sess_options is None or isinstance(sess_options, onnxruntime.SessionOptions):
            sess_options = register(sess_options)
        original(self, path_or_bytes, sess_options, *args, **kwargs)

    with_our_operators.loads_ortops = True  # type: ignore[attr-defined]
    onnxruntime.InferenceSession.__init__ = with_our_operators


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession` with our operators loaded."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path_or_bytes, register(sess_options), providers, provider_options, **kwargs)
        if not isinstance(path_or_bytes, bytes) or len(path_or_bytes) > _SMALL_MODEL_BYTES:
            _native.release_free_memory()  # loading leaves holes in the heap, up to a fifth of the file's size
        asked = (provider if isinstance(provider, str) else provider[0] for provider in providers or ())
        devices = sorted({*asked, *self.get_providers()} - _HOST_PROVIDERS)
        if devices and _has_our_nodes(path_or_bytes):
            warnings.warn(
                f"this model's ortops nodes run on the CPU, so {' and '.join(devices)} would have to copy tensors to "
                "and from each of them; for a GPU, use the original model or `ortops lower`",
                stacklevel=2,
            )

    def get_session_options(self) -> onnxruntime.SessionOptions:
        """The runtime hands out a copy that has lost its custom operators, so ours are loaded again."""
        return register(super().get_session_options())


def _has_our_nodes(model: str | bytes | os.PathLike[str]) -> bool:
    if isinstance(model, bytes):
        return _NODE_OF_OURS in model
    with Path(model).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_NODE_OF_OURS) >= 0
