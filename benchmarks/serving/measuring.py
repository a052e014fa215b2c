"""One row of the serving tables: a work in one precision, on every engine that has that precision."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import engines, machine
from benchmarks.engines import OURS
from benchmarks.processes import started
from benchmarks.serving.preparing import files_of, fused
from benchmarks.serving.works import WORKS, Model, Work
from benchmarks.timing import take_turns
from ortops._options import PRECISIONS, Precision

# A peer's file, which is made on demand, and what runs it on some inputs.
_Peer = tuple[Callable[[], Path], Callable[[Path, engines.Feeds], engines.Runner]]
_SECONDS_FOR_A_ROW = 15.0


def rows() -> Iterator[tuple[str, Work, Precision]]:
    """Without hardware for bfloat16 no other engine computes in it."""
    for work in WORKS:
        for precision in PRECISIONS:
            if precision != "bfloat16" or "bfloat16" in machine.features():
                yield f"{work.name}; {precision}", work, precision


def jobs(cache: Path) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    for name, work, precision in rows():
        yield name, functools.partial(_measure, work, precision, cache)


def _peers(model: Model, precision: Precision, cache: Path) -> dict[str, _Peer]:
    files, runtime = files_of(model, cache), engines.onnx_runtime
    if precision == "bfloat16":
        return {"OpenVINO": (files.export, functools.partial(engines.openvino, precision="bf16"))}
    peers: dict[str, _Peer]
    if precision == "float32":
        peers = {
            "ONNX Runtime": (files.export, runtime),
            "ONNX Runtime, opset 23": (functools.partial(files.export, True), runtime),
            "OpenVINO": (files.export, engines.openvino),
        }
    else:
        peers = {
            "ONNX Runtime": (files.quantize_dynamic, runtime),
            "ONNX Runtime, opset 23": (functools.partial(files.quantize_dynamic, True), runtime),
            "ONNX Runtime, MatMulNBits": (files.matmul_n_bits, runtime),
            "OpenVINO": (files.nncf, functools.partial(engines.openvino, precision=None)),
        }
    if model.runs_in_ctranslate2:
        peers["CTranslate2"] = (files.ctranslate2, functools.partial(engines.ctranslate2, precision=precision))
    return peers


def prepare(work: Work, precision: Precision, cache: Path) -> None:
    for make_file, _ in _peers(work.model, precision, cache).values():
        make_file()


@functools.lru_cache(1)
def _expected(work: Work, cache: Path) -> Any:
    return engines.onnx_runtime(files_of(work.model, cache).export(), work.feeds())()[0].astype(np.float64)


def _measure(work: Work, precision: Precision, cache: Path) -> dict[str, Any]:
    feeds, expected = work.feeds(), _expected(work, cache)
    makers = {OURS: functools.partial(engines.onnx_runtime, fused(work.model, cache, True, precision), feeds)}
    for name, (make_file, make_runner) in _peers(work.model, precision, cache).items():
        makers[name] = functools.partial(make_runner, make_file(), feeds)
    errors, failures = {}, {}
    with started(makers) as remotes:
        for name, remote in remotes.items():
            try:
                errors[name] = work.model.error(expected, remote.first_output().astype(np.float64), feeds)
            except Exception as error:
                if name == OURS:
                    raise
                failures[name] = " ".join(str(error).split())[:120]
                print(f"  {name} cannot run this: {failures[name]}", file=sys.stderr)
        seconds = take_turns({name: remotes[name].turn for name in errors}, longest=_SECONDS_FOR_A_ROW)
    mask = feeds.get("attention_mask")
    target = work.targets[PRECISIONS.index(precision)]
    return {
        "name": f"{work.name}; {precision}",
        "work": work.name,
        "precision": precision,
        "items": len(expected),
        "real_tokens": None if mask is None else int(mask.sum()),
        "tokens": None if mask is None else mask.size,
        "target": max(target / 2, 1) if precision == "int8" and "VNNI" not in machine.features() else target,
        "seconds": seconds,
        "errors": errors,
        "failures": failures,
    }
