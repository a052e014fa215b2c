"""A runner in a process of its own, so that its threads and its peak memory are its alone."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import one_turn
from ortops._cli.timing import peak_bytes

_run: Any = None


def _start(make: Callable[[], Any]) -> None:
    global _run
    _run = make()


def _first_output() -> Any:
    return np.array(_run()[0])


def _turn() -> float:
    return one_turn(_run)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _rise() -> int:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    before = peak_bytes()
    _run()
    return peak_bytes() - before


class Remote(ProcessPoolExecutor):
    """Makes a runner by `make()`, which must pickle."""

    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._started = self.submit(_start, make)

    def _call(self, function: Callable[[], Any]) -> Any:
        self._started.result()
        return self.submit(function).result()

    def first_output(self) -> Any:
        return self._call(_first_output)

    def turn(self) -> float:
        return float(self._call(_turn))

    def peak_bytes(self) -> int:
        return int(self._call(peak_bytes))

    def resident_bytes(self) -> int:
        return int(self._call(_resident))

    def rise_in_bytes(self) -> int:
        """How far one run lifts the peak above the memory in use before it."""
        return int(self._call(_rise))


@contextlib.contextmanager
def started(makers: Mapping[str, Callable[[], Any]]) -> Iterator[dict[str, Remote]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Remote(make)) for name, make in makers.items()}
