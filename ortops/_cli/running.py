"""Running a model file. Imports no more than a user's own program would, since `bench` measures its memory."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import ortops
from ortops._cli.display import inputs_text

_FATAL_ONLY = 4  # Errors also come as exceptions, which we print in one line.
_BFLOAT16 = 16  # onnx.TensorProto.BFLOAT16


class Runner:
    """A session of one file. `weights` take the place of the stored ones of their names."""

    def __init__(
        self,
        path: str,
        threads: int | None,
        *,
        optimised: bool = True,
        weights: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        self._path = path
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        options = ortops.register()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or 0
        if not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The session only borrows them.
        self._weights = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in (weights or {}).items()}
        for name, value in self._weights.items():
            options.add_initializer(name, value)
        try:
            self._session = ortops.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ValueError(f"{path}: ONNX Runtime cannot load it: {error}") from error
        self._outputs = self._session.get_outputs()
        self._has_bfloat16 = any(map(_is_bfloat16, (*self._session.get_inputs(), *self._outputs)))

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """The outputs by name; bfloat16 ones as float32."""
        try:
            results = self._run_with_bfloat16(feeds) if self._has_bfloat16 else self._session.run(None, feeds)
        except Exception as error:
            shapes = inputs_text({name: array.shape for name, array in feeds.items()})
            raise ValueError(
                f"{self._path} failed on the inputs {shapes} (see --shape and --inputs): {error}"
            ) from error
        return {output.name: result for output, result in zip(self._outputs, results, strict=True)}

    def _run_with_bfloat16(self, feeds: Mapping[str, NDArray[Any]]) -> list[Any]:
        """ONNX Runtime passes bfloat16 only inside an `OrtValue`."""
        wrap = onnxruntime.OrtValue
        values = {
            name: wrap.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
            if array.dtype.name == "bfloat16"
            else wrap.ortvalue_from_numpy(array)
            for name, array in feeds.items()
        }
        results = zip(self._outputs, self._session.run_with_ort_values(None, values), strict=True)
        return [_widened(value) if _is_bfloat16(output) else value.numpy() for output, value in results]


def _is_bfloat16(argument: onnxruntime.NodeArg) -> bool:
    return bool(argument.type == "tensor(bfloat16)")


def _widened(value: onnxruntime.OrtValue) -> NDArray[np.float32]:
    bits = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint16)
    return (bits.astype(np.uint32) << 16).view(np.float32).reshape(value.shape())
