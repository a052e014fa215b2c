"""How our time changes with the number of threads, and our time and memory with the size of the job."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import ortops.torch
from benchmarks import attention, deformable_attention, row_operators
from benchmarks.contest import Case, inference
from benchmarks.engines import Runner
from benchmarks.processes import Remote
from benchmarks.timing import THREADS, one_turn, take_turns

THREAD_CASES = [*(attention.CASES[index] for index in (0, 1, 2, 3, 4, 7, 8)), *deformable_attention.CASES[0::4]]
# A host may put both virtual processors on one core, or slow one of them. Then a plain matrix product shows it.
_LINEAR_GAIN = (0.9 * THREADS, 1.05 * THREADS)
_FREE_ROUNDS = 9
_LONGEST = 90.0


def measure_threads(case: Case) -> dict[str, Any]:
    """The gain from threads in all rounds, and in those before and after which the cores were free."""
    contest = case.build()
    ours = [contest.ours(threads) for threads in (1, THREADS)]
    factors = {"left": torch.randn(768, 768), "right": torch.randn(768, 768)}
    control = [inference(torch.matmul, factors, threads) for threads in (1, THREADS)]

    def cores_are_free() -> bool:
        one, many = map(one_turn, control)
        return _LINEAR_GAIN[0] <= one / many <= _LINEAR_GAIN[1]

    rounds: list[list[float]] = []
    free_rounds: list[list[float]] = []
    deadline = time.perf_counter() + _LONGEST
    is_free = cores_are_free()
    while len(free_rounds) < _FREE_ROUNDS and time.perf_counter() < deadline:
        rounds.append([one_turn(runner) for runner in ours])
        was_free, is_free = is_free, cores_are_free()
        if was_free and is_free:
            free_rounds.append(rounds[-1])
    return {"name": case.name, "all": _summary(rounds), "free": _summary(free_rounds) if free_rounds else None}


def _summary(rounds: Sequence[Sequence[float]]) -> dict[str, float]:
    return {
        "rounds": len(rounds),
        "seconds": statistics.median(many for _, many in rounds),
        "gain": statistics.median(one / many for one, many in rounds),
    }


def _window(factor: int) -> Runner:
    inputs = {name: torch.randn(1, 12, 4096 * factor, 64) for name in ("query", "key", "value")}
    return inference(functools.partial(ortops.torch.attention, window=(64, 64)), inputs)


def _dense_training(factor: int) -> Runner:
    return attention.Job(1, 1, 16384 * factor // 10, 64, trains=True, dropout=0.1).contest().ours(THREADS)


def _deformable(factor: int) -> Runner:
    return deformable_attention.Job(deformable_attention.ENCODER, 1, 17821 * factor, 32, 8, 4).contest().ours(THREADS)


def _softmax(factor: int) -> Runner:
    return row_operators.softmax((8 * factor, 12, 384, 384)).ours(THREADS)


def _dropout(factor: int) -> Runner:
    return row_operators.dropout(2**24 * factor, 0.1).ours(THREADS)


def _kl_div_logits(factor: int) -> Runner:
    return row_operators.kl_div_logits_training((192 * factor, 50000)).ours(THREADS)


# Name: the job at a multiple of its size, and the power of the size that its arithmetic grows by.
GROWTH: dict[str, tuple[Callable[[int], Runner], int]] = {
    "Attention in a window of 64 keys each side, 12 heads: 4096 to 40960 tokens": (_window, 1),
    "Attention training with dropout, one head of 64: 1638 to 16384 tokens": (_dense_training, 2),
    "Deformable attention: 17821 to 178210 queries": (_deformable, 1),
    "Scale, add, softmax: 8 to 80 of [12, 384, 384]": (_softmax, 1),
    "Dropout: 17 to 168 million elements": (_dropout, 1),
    "KL divergence from logits, training: 192 to 1920 rows of 50000": (_kl_div_logits, 1),
}


def measure_growth(name: str) -> dict[str, Any]:
    make, power = GROWTH[name]
    with Remote(functools.partial(make, 1)) as small, Remote(functools.partial(make, 10)) as large:
        rises = [small.rise_in_bytes(), large.rise_in_bytes()]
        seconds = take_turns({"small": small.turn, "large": large.turn})
    return {"name": name, "power": power, "seconds": list(seconds.values()), "rise_bytes": rises}
