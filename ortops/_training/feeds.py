"""Checks a batch against a graph's inputs, with plainer messages than the runtime's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray


def checked_feeds(feeds: Mapping[str, Any], inputs: Sequence[ir.Value]) -> dict[str, NDArray[Any]]:
    names = [str(value.name) for value in inputs]
    if not isinstance(feeds, Mapping):
        raise TypeError(f"feeds: expected a dict of arrays with the keys {names}, got {type(feeds).__name__}")
    if set(feeds) != set(names):
        raise ValueError(f"feeds: expected the keys {names}, got {list(feeds)}")
    sizes: dict[Any, tuple[int, str]] = {}
    arrays = {}
    for name, value in zip(names, inputs, strict=True):
        assert value.dtype is not None and value.shape is not None
        array = arrays[name] = np.asarray(feeds[name], order="C")
        if array.dtype != value.dtype.numpy():
            raise TypeError(f"feed {name!r}: expected {value.dtype.numpy()}, got {array.dtype}")
        expected = [size if isinstance(size, int) else str(size) for size in value.shape]
        if array.ndim != len(expected) or any(
            isinstance(size, int) and size != actual for size, actual in zip(expected, array.shape, strict=True)
        ):
            raise ValueError(
                f"feed {name!r}: expected shape {expected}, got {list(array.shape)}; "
                "only axes that were exported with dynamic_shapes may vary"
            )
        for size, actual in zip(expected, array.shape, strict=True):
            known, source = sizes.setdefault(size, (actual, name))
            if known != actual:
                raise ValueError(f"feed {name!r}: expected {size!r} to be {known}, as in {source!r}, got {actual}")
    return arrays
