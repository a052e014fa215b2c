"""Timing on a noisy machine: the runners take turns, so a slow spell hits them all."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

THREADS = 2
_FEWEST_ROUNDS, _ROUNDS = 3, 5
_MOST_ROUNDS, _MOST_BRIEF_ROUNDS = 21, 11
# Idle pools spin for a while, and would steal a core from the next runner.
_PAUSE = 0.06
_TURN = 0.05
# A peer that never comes this near the fastest one gets no more turns.
_WITHIN_REACH = 1.15
# A contest ends after `_ROUNDS` if its ratio is this far from 1, or once it has taken this many seconds.
_WIDE_GAP = 3
_LONGEST = 75.0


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


def take_turns(
    turns: Mapping[str, Callable[[], float]], *, brief: bool = False, longest: float = _LONGEST
) -> dict[str, float]:
    """The seconds of each runner. The first is ours, and the others are its peers."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    ours, *peers = turns
    for done in range(_MOST_BRIEF_ROUNDS if brief else _MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS:
            ratios = {peer: _ratios(times[peer], times[ours]) for peer in peers}
            best = min(map(statistics.median, ratios.values()))
            is_clear = max(best, 1 / best) > _WIDE_GAP
            if done >= _ROUNDS and (is_clear or sum(map(sum, times.values())) > longest):
                break
            peers = [peer for peer in peers if min(ratios[peer]) <= _WITHIN_REACH * best]
        for name in (ours, *peers):
            times[name].append(turns[name]())
    typical = statistics.median(times[ours])
    return {name: typical * statistics.median(_ratios(seconds, times[ours])) for name, seconds in times.items()}


def _ratios(theirs: Sequence[float], ours: Sequence[float]) -> list[float]:
    """Round by round, since the machine's speed drifts."""
    return [their / our for their, our in zip(theirs, ours, strict=False)]
