"""The files that the engines run. The peers' are slow to make and do not depend on ortops, so they are kept."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import logging
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

import ortops
from benchmarks import engines
from benchmarks.serving.works import WORKS, Model
from ortops._options import Precision


def write_quantize_dynamic(source: Path, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(source)
    model.graph.ClearField("value_info")  # It transposes a Gemm's weight, and then trips over the old shape.
    # It takes the standard Attention for ONNX Runtime's own, and writes a file that does not load.
    standard = [node.name for node in model.graph.node if node.op_type == "Attention" and not node.domain]
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(model, path, per_channel=True, nodes_to_exclude=standard, extra_options=options)


def write_matmul_n_bits(source: Path, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source), bits=8, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


class Files:
    """Those of one model. Each is made when it is first asked for."""

    def __init__(self, model: Model, cache: Path) -> None:
        self.model = model
        versions = (importlib.metadata.version(package) for package in ("torch", "transformers"))
        self.folder = cache / "-".join(["serving", model.folder, *versions])

    def export(self, opset_23: bool = False) -> Path:
        def write(path: Path) -> None:
            self.example.export(path, "opset23" if opset_23 else "dynamo")

        return self.kept("opset23" if opset_23 else "default", write)

    def quantize_dynamic(self, opset_23: bool = False) -> Path:
        name = f"quantize-dynamic{'-opset23' if opset_23 else ''}"
        return self.kept(name, lambda path: write_quantize_dynamic(self.export(opset_23), path))

    def matmul_n_bits(self) -> Path:
        return self.kept("matmul-n-bits", lambda path: write_matmul_n_bits(self.export(True), path))

    def nncf(self) -> Path:
        def write(path: Path) -> None:
            openvino = engines.import_openvino()
            import nncf

            model = openvino.Core().read_model(self.export())
            data = nncf.Dataset(self.model.calibration())
            openvino.save_model(nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER), path, False)

        return self.kept("nncf", write, "model.xml")

    def ctranslate2(self) -> Path:
        def write(path: Path) -> None:
            from ctranslate2.converters import TransformersConverter

            TransformersConverter(self.model.repository).convert(str(path))

        return self.kept("ctranslate2", write, "model")

    @functools.cached_property
    def example(self) -> Any:
        import torch
        import transformers

        from benchmarks.models import Example

        model = self.model
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        network = getattr(transformers, model.loader).from_pretrained(model.repository, dtype=torch.float32)
        feeds = next(work for work in WORKS if work.model is model).feeds()
        inputs = {name: torch.from_numpy(array) for name, array in feeds.items()}
        return Example(network.eval().requires_grad_(False), inputs, (model.output,), model.dynamic, model.options)

    def kept(self, name: str, write: Callable[[Path], None], file: str = "model.onnx") -> Path:
        """A folder that exists is complete."""
        folder = self.folder / name
        if not folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            print(f"  Making {folder}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=self.folder) as draft, contextlib.ExitStack() as quiet:
                quiet.enter_context(contextlib.redirect_stdout(sys.stderr))
                quiet.enter_context(warnings.catch_warnings(action="ignore"))
                quiet.callback(logging.disable, logging.root.manager.disable)
                logging.disable(logging.WARNING)
                Path(draft, name).mkdir()
                write(Path(draft, name, file))
                shutil.move(Path(draft, name), folder)
        return folder / file


files_of = functools.cache(Files)


@functools.cache
def fused(model: Model, cache: Path, unpad: bool, precision: Precision | None) -> Path:
    """Made anew in each run, by today's `fuse`."""
    files = files_of(model, cache)
    path = files.folder / f"ortops-{precision or 'plain'}{'-unpadded' if unpad else ''}.onnx"
    ortops.fuse(files.export(), path, unpad=unpad, precision=precision)
    return path
