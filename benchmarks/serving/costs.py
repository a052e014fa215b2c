"""What padding, threads, the size of a batch and loading cost: pairs of runs, in time and in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import engines
from benchmarks.engines import Feeds, Runner
from benchmarks.processes import Remote
from benchmarks.serving.preparing import files_of, fused
from benchmarks.serving.samples import articles, sentences
from benchmarks.serving.works import MINILM, SMOLLM2, Model, tokens
from benchmarks.timing import THREADS, take_turns

Maker = Callable[[], Runner]
# The two runs, and the size of the file that the first one loads if that matters.
Pair = tuple[Maker, Maker, int | None]


def _empty_session() -> Runner:
    feeds = {"x": np.zeros(1, np.float32)}
    return engines.onnx_runtime(engines.small_model(feeds, lambda g, inputs: [g.Relu(inputs["x"])]), feeds)


def _loading(path: Path, feeds: Feeds) -> Runner:
    """A call loads the file. One that has run stays, for its memory."""
    resident = engines.onnx_runtime(path, feeds)
    resident()

    def load(_alive: object = resident) -> list[Any]:
        engines.session(path)
        return [0]

    return load


def _run(path: Path, feeds: Feeds, threads: int = THREADS) -> Maker:
    return functools.partial(engines.onnx_runtime, path, feeds, threads)


def _padding(texts: list[str], padded_to: int | None, cache: Path) -> Pair:
    """Beside a full batch of about as many tokens, in sequences of the mean length."""
    padded = tokens(MINILM, texts, padded_to)
    mean = round(padded["attention_mask"].sum(1).mean())
    full = tokens(MINILM, articles()[: len(texts)], longest=mean)
    return _run(fused(MINILM, cache, True, None), padded), _run(fused(MINILM, cache, False, None), full), None


def _threads(texts: list[str], cache: Path) -> Pair:
    path, feeds = fused(MINILM, cache, True, "int8"), tokens(MINILM, texts)
    return _run(path, feeds, 1), _run(path, feeds), None


def _tenfold(cache: Path) -> Pair:
    path, feeds = fused(MINILM, cache, True, "int8"), tokens(MINILM, sentences()[:32])
    return _run(path, {name: np.tile(array, (10, 1)) for name, array in feeds.items()}), _run(path, feeds), None


def _load(model: Model, cache: Path) -> Pair:
    ours, feeds = fused(model, cache, True, "int8"), tokens(model, articles()[:1], longest=12)
    first, second = (functools.partial(_loading, path, feeds) for path in (ours, files_of(model, cache).export()))
    return first, second, ours.stat().st_size


def jobs(cache: Path) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    same = "as many tokens with no padding and no option"
    pairs: dict[str, Callable[[], Pair]] = {
        f"`--unpad`, 32 sentences / {same}": lambda: _padding(sentences()[:32], None, cache),
        f"`--unpad`, 16 sentences padded to 256 / {same}": lambda: _padding(sentences()[:16], 256, cache),
        "`--unpad`, a full batch / no option": lambda: _padding([" ".join(sentences()[:3])] * 16, None, cache),
        f"int8, 32 sentences: one thread / {THREADS}": lambda: _threads(sentences()[:32], cache),
        f"int8, 16 articles: one thread / {THREADS}": lambda: _threads(articles()[:16], cache),
        "int8: 320 sentences / 32": lambda: _tenfold(cache),
        "Loading MiniLM: int8 / the original": lambda: _load(MINILM, cache),
        "Loading SmolLM2: int8 / the original": lambda: _load(SMOLLM2, cache),
    }
    for name, pair in pairs.items():
        yield name, functools.partial(_measure, name, pair)


def _measure(name: str, pair: Callable[[], Pair]) -> dict[str, Any]:
    *makers, file_bytes = pair()
    with Remote(makers[0]) as first, Remote(makers[1]) as second, Remote(_empty_session) as empty:
        for remote in (empty,) if file_bytes else (empty, first, second):
            remote.turn()
        memory = [remote.resident_bytes() - empty.resident_bytes() for remote in (first, second)]
        seconds = take_turns({"first": first.turn, "second": second.turn}, longest=10)
    return {"name": name, "seconds": list(seconds.values()), "resident_bytes": memory, "file_bytes": file_bytes}
