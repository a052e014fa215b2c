"""Timing on a noisy machine: the runners take turns, so a slow spell hits them all."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

THREADS = 2
ROUNDS = 7
# Idle pools spin for a while, and would steal a core from the next runner.
_PAUSE = 0.06
_TURN = 0.05
# A runner that is this many times slower than a rival cannot matter, so it gets no more turns.
_OUT_OF_THE_RACE = 2.0
_LONGEST = 4.0


def one_turn(run: Callable[[], object]) -> float:
    """The median seconds of a short burst of calls. The first, which wakes the threads, counts only if it is long."""
    time.sleep(_PAUSE)
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < _TURN:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        if times[0] > 4 * _TURN:
            return times[0]
    return statistics.median(times[1:])


def take_turns(turns: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The median of each runner's turns. The first runner is ours, and the others are its peers."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    ours, *peers = turns
    for done in range(ROUNDS):
        for name, turn in turns.items():
            if done >= 2 and name != ours:
                is_beaten = min(times[name]) > _OUT_OF_THE_RACE * min(min(times[peer]) for peer in peers)
                if is_beaten or (done >= 3 and sum(times[name]) > _LONGEST):
                    continue
            times[name].append(turn())
    return {name: statistics.median(seconds) for name, seconds in times.items()}
