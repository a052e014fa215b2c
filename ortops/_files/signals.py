"""Tidying up when the process is told to stop. Python handles signals in its main thread only."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

_STOPS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")]


def unwinding_on_signals() -> contextlib.AbstractContextManager[None]:
    """A signal that would end the process on the spot first runs the block's `finally` clauses."""

    def unwind(number: int) -> None:
        raise SystemExit(128 + number)

    return _postponed([number for number in _STOPS if signal.getsignal(number) is signal.SIG_DFL], unwind)


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """Ctrl-C and its like wait until the block has ended."""
    # None is a handler that Python did not install, and so could not put back.
    return _postponed([number for number in _STOPS if signal.getsignal(number) not in (None, signal.SIG_IGN)])


@contextlib.contextmanager
def _postponed(numbers: Iterable[int], on_first: Callable[[int], None] | None = None) -> Iterator[None]:
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        received.append(number)
        if on_first is not None and len(received) == 1:
            on_first(number)

    try:
        with contextlib.ExitStack() as restore:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                restore.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, note)
            yield
    finally:
        with contextlib.ExitStack() as replay:  # which goes on to the next signal if a handler raises
            for number in set(received):
                replay.callback(signal.raise_signal, number)
