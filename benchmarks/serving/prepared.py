"""MiniLM as other tools prepare it: as it comes, after plain `fuse`, and with both options."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ortops
from benchmarks import engines
from benchmarks.processes import started
from benchmarks.serving.preparing import Files, files_of, fused, write_quantize_dynamic
from benchmarks.serving.samples import sentences
from benchmarks.serving.works import MINILM, tokens
from benchmarks.timing import take_turns


def _published(name: str) -> Path:
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def _optimised(files: Files) -> Path:
    def write(path: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(_published("model")), "bert").save_model_to_file(str(path))

    return files.kept("onnxruntime-transformers", write)


def jobs(cache: Path) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    files = files_of(MINILM, cache)
    sources: dict[str, Callable[[], Path]] = {
        "A plain export": files.export,
        "Xenova's `model.onnx`": functools.partial(_published, "model"),
        "Xenova's `model_quantized.onnx`": functools.partial(_published, "model_quantized"),
        "After `onnxruntime.transformers`": functools.partial(_optimised, files),
        "After that and `quantize_dynamic`": lambda: files.kept(
            "onnxruntime-transformers-int8", lambda path: write_quantize_dynamic(_optimised(files), path)
        ),
    }
    for name, source in sources.items():
        yield name, functools.partial(_measure, name, source, cache)


def _measure(name: str, source: Callable[[], Path], cache: Path) -> dict[str, Any]:
    files, feeds = files_of(MINILM, cache), tokens(MINILM, sentences()[:32])
    paths = {
        "both": files.folder / "ortops-prepared-int8.onnx",
        "export": fused(MINILM, cache, True, "int8"),
        "original": source(),
        "plain": files.folder / "ortops-prepared.onnx",
    }
    ortops.fuse(paths["original"], paths["plain"])
    ortops.fuse(paths["original"], paths["both"], unpad=True, precision="int8")
    expected = engines.onnx_runtime(files.export(), feeds)()[0].astype(np.float64)
    with started({key: functools.partial(engines.onnx_runtime, path, feeds) for key, path in paths.items()}) as remotes:
        errors = {key: MINILM.error(expected, own.first_output().astype(float), feeds) for key, own in remotes.items()}
        seconds: dict[str, float] = {}
        for keys in (("both", "export"), ("original", "plain")):
            seconds |= take_turns({key: remotes[key].turn for key in keys}, brief=True)
    return {"name": name, "seconds": seconds, "errors": errors}
