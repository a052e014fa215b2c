"""ONNX Runtime sessions with our operators loaded."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any

import onnxruntime

from ortops._library import get_library_path

_registered: weakref.WeakSet[onnxruntime.SessionOptions] = weakref.WeakSet()


def register(options: onnxruntime.SessionOptions | None = None) -> onnxruntime.SessionOptions:
    """Load our operators into `options`, or into new options, and return them. Safe to call twice."""
    if options is None:
        options = onnxruntime.SessionOptions()
    if options not in _registered:
        options.register_custom_ops_library(get_library_path())
        _registered.add(options)
    return options


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession` with our operators loaded."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path_or_bytes, register(sess_options), providers, **kwargs)
