"""`ortops.Trainer`."""

from __future__ import annotations

import math
import os
import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from ortops._files import check_writable, load_model, save_model
from ortops._files.tensors import SMALL_BYTES, bytes_of, map_tensors
from ortops._session import InferenceSession
from ortops._training import layout, pickling
from ortops._training.feeds import checked_feeds
from ortops._training.files import replace_weights, save_checkpoint

_Path = str | os.PathLike[str]


class Trainer:
    """Runs a file from `ortops.export.training_step`, or goes on from one that `save` wrote.

    The state is kept twice. A step reads one copy and writes the other, so nothing is copied between steps, and a
    step that fails has changed nothing.
    """

    def __init__(self, path: _Path, sess_options: onnxruntime.SessionOptions | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path: expected the path of a training step or a checkpoint, got {type(path).__name__}")
        self._start(load_model(path), os.fspath(path), sess_options)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return pickling.packed(self._checkpoint(), self._session.get_session_options())

    def __setstate__(self, state: dict[str, Any]) -> None:
        model, options = pickling.unpacked(state)
        self._start(model, "the pickled trainer", options)

    def _start(self, model: ir.Model, source: str, sess_options: onnxruntime.SessionOptions | None) -> None:
        self._model = model
        self._model.meta.clear()
        map_tensors(self._model, _in_memory)
        self._weights = layout.unseal(self._model, source)
        graph = self._model.graph
        outputs = {value.name for value in graph.outputs}
        state = {str(value.name): value for value in graph.inputs if layout.following(str(value.name)) in outputs}
        self._feeds = [value for value in graph.inputs if value.name not in state and not value.is_initializer()]
        self._fixed = {name: _content(value) for name, value in graph.initializers.items() if name not in state}
        self._state = {name: _content(value) for name, value in state.items()}
        self._spare = {name: np.empty_like(array) for name, array in self._state.items()}
        self._session, self._passed_in = self._open(sess_options)
        self._lock = threading.Lock()

    def step(self, feeds: Mapping[str, NDArray[Any]]) -> float:
        """Take one optimizer step on this batch, and return the loss before it."""
        arrays = checked_feeds(feeds, self._feeds)
        with self._lock:
            binding = self._session.io_binding()
            for name, array in (arrays | self._state | self._passed_in).items():
                binding.bind_input(name, *_described(array))
            binding.bind_output(layout.LOSS)
            for name, array in self._spare.items():
                binding.bind_output(layout.following(name), *_described(array))
            self._session.run_with_iobinding(binding)
            loss = float(binding.get_outputs()[0].numpy())
            self._state, self._spare = self._spare, self._state
        return loss

    @property
    def steps(self) -> int:
        """How many steps have been taken since the export."""
        with self._lock:
            return int(self._state[layout.STEPS])

    @property
    def learning_rates(self) -> tuple[float, ...]:
        """The learning rate of each parameter group."""
        return tuple(self._fixed[layout.LEARNING_RATES].tolist())

    def set_learning_rate(self, rate: float, group: int | None = None) -> None:
        """Change the learning rate of one parameter group, or of all."""
        rates = self._fixed[layout.LEARNING_RATES]
        if not isinstance(rate, SupportsFloat):
            raise TypeError(f"rate: expected a number, got {type(rate).__name__}")
        if not isinstance(group, SupportsIndex | None):
            raise TypeError(f"group: expected an integer or None, got {type(group).__name__}")
        if not 0 <= rate < math.inf:
            raise ValueError(f"rate: expected a finite number that is not negative, got {rate}")
        if group is not None and group not in range(len(rates)):
            raise ValueError(f"group: expected 0 to {len(rates) - 1}, got {group}")
        with self._lock:
            rates[slice(None) if group is None else int(group)] = rate

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of the parameters and buffers, under the keys of the PyTorch model's `state_dict`."""
        with self._lock:
            arrays = self._fixed | self._state
            copies = {name: arrays[name].copy() for name in set(self._weights.values())}
        return {key: copies[name] for key, name in self._weights.items()}

    def save(self, path: _Path) -> None:
        """Write a checkpoint, whole or not at all. `Trainer(path)` goes on exactly as this one would."""
        check_writable(path)
        with self._lock:
            save_checkpoint(self._checkpoint(), path)

    def update_model(
        self, model: onnx.ModelProto | _Path, output: _Path, *, prefix: str = "", strict: bool = True
    ) -> None:
        """Write the inference `model` to `output` with the trained weights in place of its own.

        The weights whose names start with `prefix` are looked up without it. Unless `strict` is off, `model` must have
        all of those that training changes.
        """
        check_writable(output)
        names = defaultdict(list)
        for key, name in self._weights.items():
            if name in self._state and key.startswith(prefix):
                names[name].append(key.removeprefix(prefix))
        if not names:
            raise ValueError(f"prefix: expected the start of a trained weight's name, got {prefix!r}")
        target = load_model(model)
        with self._lock:
            replace_weights(target, [(keys, self._state[name]) for name, keys in names.items()], strict)
            save_model(target, output)

    def _checkpoint(self) -> ir.Model:
        """The model with the present state as its initializers. It is valid while the lock is held."""
        graph = self._model.graph
        for value in graph.inputs:
            if value.name in self._state:
                value.const_value = ir.Tensor(self._state[value.name], name=value.name)
                graph.register_initializer(value)
        layout.seal(self._model, self._weights)
        return self._model

    def _open(self, options: onnxruntime.SessionOptions | None) -> tuple[InferenceSession, dict[str, NDArray[Any]]]:
        """A session that holds no large tensor, and the constants that each step must therefore pass in."""
        model = self._model.clone()
        graph, passed_in = model.graph, {}
        for name, value in list(graph.initializers.items()):
            is_used = bool(value.uses())
            if not is_used or value.is_graph_input() or self._fixed[name].nbytes >= SMALL_BYTES:
                del graph.initializers[name]
                value.const_value = None
                if is_used and name in self._fixed:
                    passed_in[name] = self._fixed[name]
                    if not value.is_graph_input():
                        graph.inputs.append(value)
        options = options or onnxruntime.SessionOptions()
        # A memory pattern is one more block, as large as a whole step's, for each shape of batch.
        asked, options.enable_mem_pattern = options.enable_mem_pattern, False
        try:
            return InferenceSession(ir.to_proto(model).SerializeToString(), options), passed_in
        finally:
            options.enable_mem_pattern = asked


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A writable copy, which keeps neither the file nor the parsed model alive."""
    array = np.frombuffer(bytes_of(tensor), tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return ir.Tensor(array.copy(), name=tensor.name)


def _content(value: ir.Value) -> NDArray[Any]:
    if value.const_value is not None:
        return value.const_value.numpy()
    assert value.shape is not None and value.dtype is not None
    return np.zeros(value.shape.numpy(), value.dtype.numpy())


def _described(array: NDArray[Any]) -> tuple[str, int, int, tuple[int, ...], int]:
    """An array as I/O binding takes it, in place. ONNX's number for the type serves bfloat16 too."""
    return "cpu", 0, int(ir.DataType.from_numpy(array.dtype)), array.shape, array.ctypes.data
