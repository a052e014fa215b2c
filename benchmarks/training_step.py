"""One step of the distillation example: `ortops.Trainer` against PyTorch eager. `python -m benchmarks.training_step`.

Each engine has its own process, so that its peak memory is its own. Imports are local for the same reason.
"""

from __future__ import annotations

import functools
import itertools
import math
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import THREADS, one_turn, take_turns
from examples.distil_train import Arrays, batch_for

Step = Callable[[Arrays], float]

_WARM_UP_STEPS = 3
# The engines draw different dropout masks, so their losses agree only roughly. The tests compare them exactly.
_LOSS_TOLERANCE = 0.1
# In a worker process, its engine's next step.
_engine: list[Callable[[], float]] = []


def measure() -> dict[str, dict[str, float]]:
    """For each engine, ours first: the median "seconds" of a step, and the "peak_bytes" of its process."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        with _process() as exporter:
            exporter.submit(_export, Path(name)).result()
        workers = {engine: stack.enter_context(_process()) for engine in _ENGINES}
        losses = [worker.submit(_start, engine, Path(name)).result() for engine, worker in workers.items()]
        if not math.isclose(*losses, rel_tol=_LOSS_TOLERANCE):
            raise RuntimeError(f"the engines disagree: their losses are {losses}")
        seconds = take_turns({engine: functools.partial(_turn_of, worker) for engine, worker in workers.items()})
        return {
            engine: {"seconds": seconds[engine], "peak_bytes": worker.submit(_peak_bytes).result()}
            for engine, worker in workers.items()
        }


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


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


_ENGINES = {"ortops": _ortops, "PyTorch": _pytorch}


def _start(engine: str, folder: Path) -> float:
    step, data = _ENGINES[engine](folder), dict(np.load(folder / "data.npz"))
    batches = itertools.cycle([batch_for(number, data) for number in range(_WARM_UP_STEPS)])
    _engine.append(lambda: step(next(batches)))
    return sum(_engine[0]() for _ in range(_WARM_UP_STEPS))


def _turn() -> float:
    return one_turn(_engine[0])


def _turn_of(worker: ProcessPoolExecutor) -> float:
    return worker.submit(_turn).result()


def _peak_bytes() -> int:
    """Not from `getrusage`, whose peak a process inherits from its parent."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


if __name__ == "__main__":
    results = measure()
    for label, result in results.items():
        print(f"{label:8}{1000 * result['seconds']:7.0f} ms{result['peak_bytes'] / 2**20:7.0f} MiB at the peak")
    print(f"{results['PyTorch']['seconds'] / results['ortops']['seconds']:.2f}x PyTorch eager, on {THREADS} threads")
