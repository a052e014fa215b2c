"""The part of a training step's graph that computes some of its outputs, as a session."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ortops._files.tensors import SMALL_BYTES
from ortops._session import InferenceSession
from ortops._training import layout

Arrays = Mapping[str, NDArray[Any]]


class Program:
    """Computes the output `loss`, if one is named, and the following value of each name in `advanced`.

    The runtime would compute a whole graph whatever is asked of it, hence a graph for each part. The session holds no
    large tensor: each run reads them where they lie.
    """

    def __init__(
        self, model: ir.Model, loss: str | None, advanced: Collection[str], options: onnxruntime.SessionOptions
    ) -> None:
        self._loss, self.advanced = loss, advanced
        part = _part(model, {loss, *map(layout.following, advanced)})
        self._inputs = [str(value.name) for value in part.graph.inputs]
        # A memory pattern is one more block, as large as a whole step's, for each shape of batch.
        asked, options.enable_mem_pattern = options.enable_mem_pattern, False
        try:
            self._session = InferenceSession(ir.to_proto(part).SerializeToString(), options)
        finally:
            options.enable_mem_pattern = asked

    def run(self, inputs: Arrays, following: Arrays) -> float:
        """Write into the arrays of `following`, and return the loss, or 0 if there is none."""
        binding = self._session.io_binding()
        for name in self._inputs:
            binding.bind_input(name, *_described(inputs[name]))
        if self._loss is not None:
            binding.bind_output(self._loss)
        for name in self.advanced:
            binding.bind_output(layout.following(name), *_described(following[name]))
        self._session.run_with_iobinding(binding)
        return 0.0 if self._loss is None else float(binding.get_outputs()[0].numpy())


def _part(model: ir.Model, outputs: Collection[str | None]) -> ir.Model:
    part = model.clone()
    graph = part.graph
    kept = [value for value in graph.outputs if value.name in outputs]
    graph.outputs.clear()
    graph.outputs.extend(kept)
    RemoveUnusedNodesPass()(part)
    for name, value in list(graph.initializers.items()):
        assert value.const_value is not None
        if value.is_graph_input() or value.const_value.nbytes >= SMALL_BYTES:
            del graph.initializers[name]
            value.const_value = None
            if not value.is_graph_input():
                graph.inputs.append(value)
    used = [value for value in graph.inputs if value.uses()]
    graph.inputs.clear()
    graph.inputs.extend(used)
    return part


def _described(array: NDArray[Any]) -> tuple[str, int, int, tuple[int, ...], int]:
    """An array as I/O binding takes it, in place. ONNX's number for the type serves bfloat16 too."""
    return "cpu", 0, int(ir.DataType.from_numpy(array.dtype)), array.shape, array.ctypes.data
