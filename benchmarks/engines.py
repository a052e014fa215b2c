"""Each engine as a function of no arguments that returns its outputs."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

import ortops
from benchmarks.timing import THREADS
from ortops._operators.builder import Builder
from ortops._operators.signature import DOMAIN, DOMAIN_VERSION, MIN_OPSET

Runner = Callable[[], Sequence[Any]]
Feeds = Mapping[str, NDArray[Any]]


def session(model: bytes | Path, threads: int = THREADS, profile: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return ortops.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_runtime(model: bytes | Path, feeds: Feeds, threads: int = THREADS) -> Runner:
    loaded = session(model, threads)
    used = {value.name: feeds[value.name] for value in loaded.get_inputs()}
    return lambda: list(loaded.run(None, used))


def openvino(model: bytes | Path, feeds: Feeds) -> Runner:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # so that it reports nothing
    import openvino as ov

    core = ov.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(core.read_model(model), "CPU", settings)
    request = compiled.create_infer_request()
    used = [feeds[next(name for name in port.get_names() if name in feeds)] for port in compiled.inputs]
    return lambda: list(request.infer(used, share_inputs=True, share_outputs=True).values())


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
