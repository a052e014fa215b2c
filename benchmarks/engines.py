"""Each engine as a function of no arguments that returns its outputs."""

from __future__ import annotations

import importlib
import logging
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

import ortops
from benchmarks.timing import THREADS
from ortops._operators.builder import Builder
from ortops._operators.signature import DOMAIN, DOMAIN_VERSION, MIN_OPSET

OURS = "ortops"

Runner = Callable[[], Sequence[Any]]
Feeds = Mapping[str, NDArray[Any]]


def session(model: bytes | Path, threads: int = THREADS, profile: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return ortops.InferenceSession(model, options, ["CPUExecutionProvider"])


def _used_by(loaded: onnxruntime.InferenceSession, feeds: Feeds) -> Feeds:
    return {value.name: feeds[value.name] for value in loaded.get_inputs()}


def onnx_runtime(model: bytes | Path, feeds: Feeds, threads: int = THREADS) -> Runner:
    loaded = session(model, threads)
    used = _used_by(loaded, feeds)
    return lambda: list(loaded.run(None, used))


def bound_onnx_runtime(model: bytes | Path, feeds: Feeds, threads: int = THREADS, caches: Sequence[str] = ()) -> Runner:
    """With I/O binding, which skips the Python work of `run`. Outputs after the first update `caches` in place."""
    loaded = session(model, threads)
    used = _used_by(loaded, feeds)
    output = np.empty_like(loaded.run(None, used)[0])
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in used.items()}
    results = [onnxruntime.OrtValue.ortvalue_from_numpy(output), *(values[name] for name in caches)]
    binding = loaded.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for port, value in zip(loaded.get_outputs(), results, strict=True):
        binding.bind_ortvalue_output(port.name, value)

    def run(_alive: object = values) -> list[Any]:
        loaded.run_with_iobinding(binding)
        return [output]

    return run


def import_openvino() -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # so that neither it nor NNCF reports
    return importlib.import_module("openvino")


def openvino(model: bytes | Path, feeds: Feeds, precision: str | None = "f32") -> Runner:
    """Without a `precision` it takes the fastest that the processor has."""
    core = import_openvino().Core()
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False}
    if precision is not None:
        settings["INFERENCE_PRECISION_HINT"] = precision
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    request = compiled.create_infer_request()
    used = [feeds[next(name for name in port.get_names() if name in feeds)] for port in compiled.inputs]
    return lambda: list(request.infer(used, share_inputs=True, share_outputs=True).values())


def ctranslate2(model: Path, feeds: Feeds, precision: str) -> Runner:
    """An encoder. It takes each sentence without its padding."""
    for converters_only in ("torch", "transformers"):
        sys.modules.setdefault(converters_only, None)  # type: ignore[arg-type]
    encoder = importlib.import_module("ctranslate2").Encoder(str(model), compute_type=precision, intra_threads=THREADS)
    tokens = [ids[real > 0].tolist() for ids, real in zip(feeds["input_ids"], feeds["attention_mask"], strict=True)]
    return lambda: [np.asarray(encoder.forward_batch(tokens).last_hidden_state)]


def small_model(feeds: Feeds, build: Callable[[Builder, dict[str, ir.Value]], Sequence[ir.Value]]) -> bytes:
    """The model of the nodes that `build` writes. Its outputs have the type of its first input."""
    inputs = {
        name: ir.Value(name=name, type=ir.TensorType(ir.tensor(array).dtype), shape=ir.Shape(array.shape))
        for name, array in feeds.items()
    }
    g = Builder(MIN_OPSET)
    outputs = build(g, inputs)
    for output in outputs:
        output.type = next(iter(inputs.values())).type
    opsets = {"": MIN_OPSET, DOMAIN: DOMAIN_VERSION, "com.microsoft": 1}
    graph = ir.Graph(list(inputs.values()), outputs, nodes=g.nodes, opset_imports=opsets, name="benchmark")
    return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())


def stock_export(module: Any, inputs: Sequence[Any], names: Sequence[str], **options: Any) -> Any:
    """What plain `torch.onnx.export` makes, without its chatter."""
    import torch

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(module, tuple(inputs), input_names=list(names), verbose=False, **options)
