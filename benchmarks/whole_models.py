"""Whole models: exported by plain `torch.onnx.export`, then fused, beside every other way to run them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

import ortops
from benchmarks import engines
from benchmarks.processes import Remote
from benchmarks.timing import THREADS, take_turns
from ortops._operators.bodies import our_nodes

STOCK = "ONNX Runtime"
# Name: its label, and the speed-ups that the project aims for: over the unfused file, over the fastest peer, and over
# that peer with `--unpad --precision float32`.
TARGETS = {
    "deformable_detr": ("Deformable DETR (random weights), an image of 800 x 1066", 1.4, 1.3, 1.8),
    "mask2former": ("Mask2Former (random weights), an image of 512 x 512", 1.2, 1.0, 1.25),
    "minilm": ("MiniLM, 16 passages padded to 512 tokens", 1.6, 1.2, 2.5),
    "modernbert": ("ModernBERT (3 layers and random weights), 4096 tokens", 3, 1.5, 2.5),
    "smollm2": ("SmolLM2 135M, a prompt of 2048 tokens", 2, 1.4, 1.7),
    "dinov2_small": ("DINOv2 small, an image of 518 x 518", 1.3, 1.0, 1.4),
}
_SENTENCE, _DOCUMENT, _LONG_DOCUMENT = 12, 4096, 8192
_COPIES = {
    "Transpose",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Tile",
    "Cast",
    "Split",
    "Slice",
    "Gather",
}
_MASK_ARITHMETIC = {
    "Where",
    "And",
    "Or",
    "Not",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
    "GatherND",
    "Range",
}


def _example(name: str) -> Any:
    import transformers

    from benchmarks import models

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    example = models.build(name)
    return dataclasses.replace(example, inputs=models.padded_tokens([_DOCUMENT])) if name == "modernbert" else example


def _exported(name: str, cache: Path) -> Path:
    """A folder with the stock exports and their inputs. They are slow to make, and do not depend on ortops."""
    folder = cache / "-".join([name, *(importlib.metadata.version(package) for package in ("torch", "transformers"))])
    if not (folder / "inputs.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        example = _example(name)
        with contextlib.redirect_stdout(sys.stderr):
            example.export(folder / "stock.onnx")
            example.export(folder / "opset23.onnx", "opset23")
        np.savez(folder / "inputs.npz", **example.feeds)
    ortops.fuse(folder / "stock.onnx", folder / "fused.onnx")
    ortops.fuse(folder / "stock.onnx", folder / "options.onnx", unpad=True, precision="float32")
    return folder


def _pytorch(name: str) -> engines.Runner:
    import torch

    torch.set_num_threads(THREADS)
    example = _example(name)
    return functools.partial(torch.inference_mode()(example.module), *example.inputs.values())


def profile(model: Path, feeds: engines.Feeds) -> list[tuple[str, str, float]]:
    """The name, type and microseconds of each node in a warm run."""
    with tempfile.TemporaryDirectory() as folder:
        session = engines.session(model, profile=Path(folder, "profile"))
        for _ in range(3):
            session.run(None, dict(feeds))
        events = json.loads(Path(session.end_profiling()).read_text())
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    nodes = (event for event in events if event["cat"] == "Node" and event["ts"] >= start)
    return [(node["name"].removesuffix("_kernel_time"), node["args"]["op_name"], node["dur"]) for node in nodes]


def _division(model: Path, feeds: engines.Feeds) -> dict[str, float]:
    """How a run divides between our nodes, the copies and mask arithmetic that lead to or from them, and the rest."""
    ours = list(our_nodes(ir.load(model)))
    part = {node.name: "ours" for node in ours}
    for neighbours in (ir.Node.predecessors, ir.Node.successors):
        frontier = list(ours)
        while frontier:
            for node in neighbours(frontier.pop()):
                if node.name not in part and node.op_type in _COPIES | _MASK_ARITHMETIC:
                    part[node.name] = "around"
                    frontier.append(node)
    spent: Counter[str] = Counter()
    for name, _, microseconds in profile(model, feeds):
        spent[part.get(name, "rest")] += int(microseconds)
    return {kind: spent[kind] / spent.total() for kind in ("ours", "around", "rest")}


def _one_sentence(folder: Path, feeds: engines.Feeds) -> dict[str, Any]:
    short = {name: array[:1, :_SENTENCE] for name, array in feeds.items()}
    with (
        Remote(functools.partial(engines.onnx_runtime, folder / "fused.onnx", short)) as fused,
        Remote(functools.partial(engines.onnx_runtime, folder / "stock.onnx", short)) as stock,
    ):
        _check(fused.first_output(), stock.first_output())
        return {"tokens": _SENTENCE, "seconds": take_turns({"ortops": fused.turn, STOCK: stock.turn})}


def _check(ours: Any, stock: Any) -> None:
    np.testing.assert_allclose(ours, stock, rtol=0, atol=1e-3 * np.abs(stock).max())


def measure(name: str, cache: Path) -> dict[str, Any]:
    folder = _exported(name, cache)
    feeds = dict(np.load(folder / "inputs.npz"))
    makers: dict[str, Callable[[], engines.Runner]] = {
        "ortops": functools.partial(engines.onnx_runtime, folder / "fused.onnx", feeds),
        STOCK: functools.partial(engines.onnx_runtime, folder / "stock.onnx", feeds),
        "ONNX Runtime, opset 23": functools.partial(engines.onnx_runtime, folder / "opset23.onnx", feeds),
        "OpenVINO": functools.partial(engines.openvino, folder / "stock.onnx", feeds),
        "PyTorch": functools.partial(_pytorch, name),
    }
    with contextlib.ExitStack() as stack:
        remotes, outputs = {}, {}
        for engine, make in makers.items():
            remote = stack.enter_context(Remote(make))
            try:
                outputs[engine], remotes[engine] = remote.first_output(), remote
            except Exception as error:
                if engine in ("ortops", STOCK):
                    raise
                print(f"  {engine} cannot run this: {' '.join(str(error).split())[:120]}", file=sys.stderr)
        _check(outputs["ortops"], outputs[STOCK])
        seconds = take_turns({engine: remote.turn for engine, remote in remotes.items()}, longest=40)
        peaks = {engine: remote.peak_bytes() for engine, remote in remotes.items()}
        with_options = stack.enter_context(
            Remote(functools.partial(engines.onnx_runtime, folder / "options.onnx", feeds))
        )
        has_tokens = "attention_mask" in feeds and feeds["attention_mask"].shape == outputs[STOCK].shape[:2]
        real = feeds["attention_mask"] > 0 if has_tokens else ...
        _check(with_options.first_output()[real], outputs[STOCK][real])
        fastest = min(seconds.keys() - {"ortops"}, key=seconds.__getitem__)
        options_seconds = take_turns({"ortops": with_options.turn, fastest: remotes[fastest].turn}, longest=15)
    label, stock_target, target, options_target = TARGETS[name]
    row = {
        "name": label,
        "stock_target": stock_target,
        "target": target,
        "seconds": seconds,
        "peak_bytes": peaks,
        "options": {"name": f"{label}, with options", "target": options_target, "seconds": options_seconds},
    }
    if "input_ids" in feeds:
        row["short"] = _one_sentence(folder, feeds)
    if name == "modernbert":
        long_feeds = {key: np.tile(array, _LONG_DOCUMENT // array.shape[1]) for key, array in feeds.items()}
        with Remote(functools.partial(engines.onnx_runtime, folder / "fused.onnx", long_feeds)) as remote:
            row["long"] = {
                "tokens": _LONG_DOCUMENT,
                "seconds": min(remote.turn(), remote.turn()),
                "peak_bytes": remote.peak_bytes(),
            }
    return {**row, "division": _division(folder / "fused.onnx", feeds)}
