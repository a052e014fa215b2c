"""MiniLM as each optimiser and quantizer leaves it ends as the same layers as the plain export, and as accurate."""

import functools
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ortops
from tests.hosts.recipes import exported

pytestmark = pytest.mark.hosts

TEXTS = [
    "Fires close the highway.",
    "Rain is expected in the south of the state tonight, and the rivers may rise above their banks by Friday.",
    "The bank left its interest rate unchanged.",
    "Who won?",
    "After a long strike, the airline and the union of its mechanics have agreed on a rise of four per cent.",
    "Scientists have found a new kind of frog in the mountains.",
    "Slice the onions, and fry them slowly in butter until they are golden.",
    "The compiler refuses to build the program without the missing header.",
]
LAYERS = {"QueryKeyValue": 6, "UnpaddedAttention": 6, "Linear": 6, "FeedForward": 6, "Embedding": 3, "Norm": 1}


def _by_optimum(level, folder):
    from optimum.onnxruntime import AutoOptimizationConfig, ORTOptimizer

    optimizer = ORTOptimizer.from_pretrained(exported("minilm"), file_names=["model.onnx"])
    return optimizer.optimize(getattr(AutoOptimizationConfig, level)(), folder) / "model_optimized.onnx"


def _by_optimum_quantizer(folder):
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    recipe = AutoQuantizationConfig.avx512_vnni(is_static=False)
    return ORTQuantizer.from_pretrained(exported("minilm")).quantize(recipe, folder) / "model_quantized.onnx"


def _by_transformers_optimizer(folder):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(exported("minilm") / "model.onnx"), "bert").save_model_to_file(str(folder / "bert.onnx"))
    return folder / "bert.onnx"


def _by_a_session(source, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "saved.onnx")
    onnxruntime.InferenceSession(source, options)
    return folder / "saved.onnx"


def _by_quantize_dynamic(source, folder):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, folder / "dynamic.onnx", extra_options={"DefaultTensorType": 1})
    return folder / "dynamic.onnx"


OPTIMISERS = {
    **{level: functools.partial(_by_optimum, level) for level in ("O1", "O2", "O3", "O4")},
    "onnxruntime.transformers": _by_transformers_optimizer,
    "a session": lambda folder: _by_a_session(exported("minilm") / "model.onnx", folder),
}
QUANTIZERS = {
    "Xenova": lambda _: Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")),
    "avx512_vnni": _by_optimum_quantizer,
    "avx512_vnni and a session": lambda folder: _by_a_session(_by_optimum_quantizer(folder), folder),
    "an optimiser and quantize_dynamic": lambda folder: _by_quantize_dynamic(
        _by_transformers_optimizer(folder), folder
    ),
}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@functools.cache
def embeddings(path):
    tokenizer = Tokenizer.from_file(str(exported("minilm") / "tokenizer.json"))
    tokenizer.enable_padding()
    ids = np.array([one.ids for one in tokenizer.encode_batch(TEXTS)])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
    session = ortops.InferenceSession(path)
    types = {value.name: value.type.removeprefix("tensor(")[:-1] for value in session.get_inputs()}
    states = session.run(None, {name: feeds[name].astype(dtype) for name, dtype in types.items()})[0]
    pooled = (states.astype(np.float64) * np.sign(ids)[..., None]).sum(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def distance(path, other):
    return 1 - (embeddings(path) * embeddings(other)).sum(1).mean()


def with_options(source, folder, precision):
    """The fused file, which must be left with our layers and nothing heavier than arithmetic on the mask."""
    model, report = ortops.fuse(source, folder / "fast.onnx", unpad=True, precision=precision)
    operators = [node.op_type for node in model.graph.node]
    assert {name: operators.count(name) for name in LAYERS} == LAYERS
    assert {node.domain for node in model.graph.node} == {"", "ortops"}
    assert not {"MatMul", "MatMulInteger", "Transpose", "Add", "DynamicQuantizeLinear"} & set(operators)
    assert not report.near_misses
    assert (folder / "fast.onnx").stat().st_size < 0.3 * (exported("minilm") / "model.onnx").stat().st_size
    return folder / "fast.onnx"


@pytest.mark.parametrize("tool", OPTIMISERS)
def test_an_optimised_file(tool, folder):
    source = OPTIMISERS[tool](folder)
    assert ortops.fuse(source, folder / "plain.onnx")[1].counts == {"Attention": 6}
    # O4 is float16, whose own distance from the export is 1.5e-6.
    assert distance(folder / "plain.onnx", source) < (1e-6 if tool == "O4" else 1e-10)
    assert distance(with_options(source, folder, "int8"), source) <= 1e-3


@pytest.mark.parametrize("tool", QUANTIZERS)
def test_a_quantized_file_stays_8_bit_and_as_close_to_the_float_model(tool, folder):
    source, export = QUANTIZERS[tool](folder), exported("minilm") / "model.onnx"
    assert distance(with_options(source, folder, "float32"), export) <= 1.1 * distance(source, export)
