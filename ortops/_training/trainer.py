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
from ortops._files.tensors import bytes_of, map_tensors
from ortops._text import printable
from ortops._training import layout, pickling, placing
from ortops._training.feeds import checked_feeds
from ortops._training.files import save_checkpoint
from ortops._training.programs import Program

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
            return pickling.packed(self._checkpoint(), self._options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        model, options = pickling.unpacked(state)
        self._start(model, "the pickled trainer", options)

    def _start(self, model: ir.Model, source: str, sess_options: onnxruntime.SessionOptions | None) -> None:
        self._model = model
        self._model.meta.clear()
        map_tensors(self._model, _in_memory)
        self._header = layout.unseal(self._model, source)
        graph = self._model.graph
        outputs = {value.name for value in graph.outputs}
        state = {str(value.name): value for value in graph.inputs if layout.following(str(value.name)) in outputs}
        self._feeds = [value for value in graph.inputs if value.name not in state and not value.is_initializer()]
        self._fixed = {name: _content(value) for name, value in graph.initializers.items() if name not in state}
        self._state = {name: _content(value) for name, value in state.items()}
        self._spare = {name: np.empty_like(array) for name, array in self._state.items()}
        self._options = sess_options or onnxruntime.SessionOptions()
        updated = set(self._header.updated)
        self._batch = Program(model, layout.LOSS, [name for name in state if name not in updated], self._options)
        self._update = Program(model, None, updated, self._options) if updated else None
        self._evaluation: Program | None = None
        self._lock = threading.Lock()

    def step(self, feeds: Mapping[str, NDArray[Any]]) -> float:
        """Take one optimizer step on this batch, and return the loss before it.

        With `accumulate=n`, every nth call takes a step, with the mean gradient of the last n batches.
        """
        arrays = checked_feeds(feeds, self._feeds)
        with self._lock:
            state, spare = self._state, self._spare
            loss = self._batch.run(arrays | self._fixed | state, spare)
            written = {name: spare[name] for name in self._batch.advanced}
            if self._update is not None and int(written[layout.BATCHES]) % self._header.accumulate == 0:
                self._update.run(self._fixed | state | written, spare)
                for name in spare.keys() & map(layout.gradient_sum, self._header.updated):
                    spare[name].fill(0)
                written = spare
            self._state, self._spare = state | written, spare | {name: state[name] for name in written}
        return loss

    def evaluate(self, feeds: Mapping[str, NDArray[Any]]) -> float:
        """The loss of this batch with the model in evaluation mode. Nothing changes."""
        if reason := self._header.why_no_evaluation:
            raise ValueError(f"cannot evaluate: {printable(reason)}")
        arrays = checked_feeds(feeds, self._feeds)
        with self._lock:
            if self._evaluation is None:
                self._evaluation = Program(self._model, layout.EVALUATION_LOSS, (), self._options)
            return self._evaluation.run(arrays | self._fixed | self._state, {})

    @property
    def steps(self) -> int:
        """How many updates there have been since the export."""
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
            copies = {name: arrays[name].copy() for name in set(self._header.weights.values())}
        return {key: copies[name] for key, name in self._header.weights.items()}

    def save(self, path: _Path) -> None:
        """Write a checkpoint, whole or not at all. `Trainer(path)` goes on exactly as this one would."""
        check_writable(path)
        with self._lock:
            save_checkpoint(self._checkpoint(), path)

    def update_model(
        self, model: onnx.ModelProto | _Path, output: _Path, *, prefix: str = "", strict: bool = True
    ) -> None:
        """Write the inference `model` to `output` with the trained weights in place of its own.

        The weights whose names start with `prefix` are looked up without it, or by the values that they had at export.
        Unless `strict` is off, `model` must have all of those that training changes.
        """
        check_writable(output)
        names = defaultdict(list)
        for key, name in self._header.weights.items():
            if key.startswith(prefix):
                names[name].append(key.removeprefix(prefix))
        if not names.keys() & self._state.keys():
            raise ValueError(f"prefix: expected the start of a trained weight's name, got {prefix!r}")
        target = load_model(model)
        outputs = {value.name: value for value in self._model.graph.outputs}
        reads = placing.count_reads(outputs.get(layout.EVALUATION_LOSS, outputs[layout.LOSS]))
        with self._lock:
            arrays, header = self._fixed | self._state, self._header
            weights = [
                placing.Weight(
                    keys,
                    arrays[name],
                    is_trained=name in self._state,
                    fingerprint=header.fingerprints.get(name),
                    row_fingerprints=header.row_fingerprints.get(name, ()),
                    reads=reads[name],
                )
                for name, keys in names.items()
            ]
            placing.replace_weights(target, weights, strict)
            save_model(target, output)

    def _checkpoint(self) -> ir.Model:
        """The model with the present state as its initializers. It is valid while the lock is held."""
        graph = self._model.graph
        for value in graph.inputs:
            if value.name in self._state:
                value.const_value = ir.Tensor(self._state[value.name], name=value.name)
                graph.register_initializer(value)
        layout.seal(self._model, self._header)
        return self._model


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A writable copy, which keeps neither the file nor the parsed model alive."""
    array = np.frombuffer(bytes_of(tensor), tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return ir.Tensor(array.copy(), name=tensor.name)


def _content(value: ir.Value) -> NDArray[Any]:
    if value.const_value is not None:
        return value.const_value.numpy()
    assert value.shape is not None and value.dtype is not None
    return np.zeros(value.shape.numpy(), value.dtype.numpy())
