"""One generated token on a cache, in 8 bits."""

from __future__ import annotations

import functools
import json
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime import OrtValue

import ortops
from benchmarks import engines
from benchmarks.engines import OURS
from benchmarks.processes import started
from benchmarks.serving.decoders import DecoderFiles
from benchmarks.serving.works import SMOLLM2, prompt
from benchmarks.timing import THREADS, take_turns

_CACHED, _SCORED = 512, 32


def _decoder(model: Path, tokens: NDArray[np.int64], shares_cache: bool, heads: int, width: int) -> engines.Runner:
    """Feeds the last tokens one by one. A call repeats the last step, and returns the logits of all those steps."""
    session = engines.session(model)
    length = tokens.shape[1] if shares_cache else 0
    past = {
        port.name: OrtValue.ortvalue_from_numpy(np.zeros((1, heads, length, width), np.float32))
        for port in session.get_inputs()
        if port.name.startswith("past")
    }
    scores, first = [], 0
    for end in range(tokens.shape[1] - _SCORED, tokens.shape[1] + 1):
        fresh = {"input_ids": tokens[:, first:end].copy(), "attention_mask": np.ones((1, end), np.int64)}
        values = past | {name: OrtValue.ortvalue_from_numpy(array) for name, array in fresh.items()}
        binding = session.io_binding()
        binding.bind_output("logits")
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name, value in past.items():
            present = name.replace("past_key_values", "present")
            binding.bind_ortvalue_output(present, value) if shares_cache else binding.bind_output(present)
        session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        scores.append(logits.numpy()[0, -1].copy())
        past, first = past if shares_cache else dict(zip(past, presents, strict=True)), end
    result = np.stack(scores[1:])

    def run(_alive: object = (values, fresh)) -> list[Any]:
        session.run_with_iobinding(binding)
        return [result]

    return run


def _llama_cpp(model: Path) -> float:
    options = ["-p", "0", "-n", "16", "-d", str(_CACHED), "-r", "3", "-t", str(THREADS), "-o", "json"]
    [result] = json.loads(subprocess.check_output(["llama-bench", "-m", model, *options], stderr=subprocess.DEVNULL))
    return 1 / float(np.median(result["samples_ts"]))


def jobs(cache: Path) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    for name, shares_cache in (("onnxruntime-genai's file", True), ("A plain export, which copies its cache", False)):
        yield name, functools.partial(_measure, name, shares_cache, DecoderFiles(SMOLLM2, cache))


def _measure(name: str, shares_cache: bool, files: DecoderFiles) -> dict[str, Any]:
    source = files.genai("fp32") if shares_cache else files.with_cache()
    paths = {
        OURS: files.folder / "ortops-generation.onnx",
        "ONNX Runtime": files.genai_quantize_dynamic() if shares_cache else files.with_cache_quantize_dynamic(),
        "ONNX Runtime, MatMulNBits": files.genai("int8") if shares_cache else files.with_cache_matmul_n_bits(),
    }
    ortops.fuse(source, paths[OURS], precision="int8")
    config: Any = files.example.network.config
    heads, width = config.num_key_value_heads, config.head_dim
    tokens = prompt(_CACHED + 1)["input_ids"]
    decoder = functools.partial(_decoder, tokens=tokens, shares_cache=shares_cache, heads=heads, width=width)
    expected = decoder(source)()[0].astype(np.float64)
    with started({key: functools.partial(decoder, path) for key, path in paths.items()}) as remotes:
        errors = {key: SMOLLM2.error(expected, own.first_output().astype(float), {}) for key, own in remotes.items()}
        turns = {engine: remote.turn for engine, remote in remotes.items()}
        if shares_cache and shutil.which("llama-bench"):
            turns["llama.cpp, Q8_0"] = functools.partial(_llama_cpp, files.gguf())
        seconds = take_turns(turns, longest=15)
    stored = sum(path.stat().st_size for path in files.folder.glob(f"{paths[OURS].name}*"))
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * _CACHED * 4
    return {"name": name, "target": 1.3, "seconds": seconds, "errors": errors, "bytes": stored + cached}
