"""One step of the distillation example: `ortops.Trainer` against PyTorch eager.

Each engine has its own process, so that its peak memory is its own. Imports are local for the same reason.
"""

from __future__ import annotations

import functools
import itertools
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import Remote
from benchmarks.timing import THREADS, take_turns
from examples.distil_train import Arrays, batch_for

Step = Callable[[Arrays], float]

_TARGET = 1.3
_BATCHES = 3
# The engines draw different dropout masks, so their losses agree only roughly. The tests compare them exactly.
_LOSS_TOLERANCE = 0.1


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        _export(Path(name))
        remotes = {
            engine: stack.enter_context(Remote(functools.partial(_runner, make, Path(name))))
            for engine, make in (("ortops", _ortops), ("PyTorch", _pytorch))
        }
        losses = [sum(float(remote.first_output()) for _ in range(_BATCHES)) for remote in remotes.values()]
        if not math.isclose(*losses, rel_tol=_LOSS_TOLERANCE):
            raise AssertionError(f"the engines disagree: their losses are {losses}")
        seconds = take_turns({engine: remote.turn for engine, remote in remotes.items()})
        peaks = {engine: remote.peak_bytes() for engine, remote in remotes.items()}
    return {"name": "Distilling MiniLM into two layers", "target": _TARGET, "seconds": seconds, "peak_bytes": peaks}


def _export(folder: Path) -> None:
    import torch

    from examples import distil_export

    distil_export.hush()
    torch.manual_seed(0)
    model, data = distil_export.prepare()
    distil_export.export_step(model, data, folder)
    torch.save(model, folder / "model.pt")


def _ortops(folder: Path) -> Step:
    import onnxruntime

    import ortops

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return ortops.Trainer(folder / "step.onnx", options).step


def _pytorch(folder: Path) -> Step:
    """Plain PyTorch throughout, the loss included."""
    import torch
    import torch.nn.functional as F

    from examples.distil_export import TEMPERATURE, optimizer_for

    torch.set_num_threads(THREADS)
    model = torch.load(folder / "model.pt", weights_only=False)
    optimizer = optimizer_for(model)

    def step(feeds: Arrays) -> float:
        ids, mask, target = (torch.tensor(array) for array in feeds.values())
        student, teacher = (
            (F.linear(found, model.corpus) / TEMPERATURE).log_softmax(-1)
            for found in (model.student(ids, mask), target)
        )
        loss: Any = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def _runner(make: Callable[[Path], Step], folder: Path) -> Callable[[], list[float]]:
    step, data = make(folder), dict(np.load(folder / "data.npz"))
    batches = itertools.cycle([batch_for(number, data) for number in range(_BATCHES)])
    return lambda: [step(next(batches))]
