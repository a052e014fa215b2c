"""Whole exported models, run at other sizes and paddings than those they were exported with."""

import cProfile
import pstats

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import transformers
from huggingface_hub import hf_hub_download

import ortops
from benchmarks import models
from ortops._fusion import fuse_model
from tests.fusion import architectures
from tests.fusion.graphs import assert_close, assert_same_results, fuse, graph, largest_tensor, session

pytestmark = pytest.mark.filterwarnings("ignore")

# Batch, length, and length of the cache or the memory.
OTHER_SIZES = [(4, 11, 3), (1, 1, 6), (2, 9, 0)]
QUICK = {
    ("gemma2", "eager", "script"),
    ("llama_unmasked", "sdpa", "dynamo"),
    ("mistral_cache", "sdpa", "dynamo"),
    ("t5", "eager", "script"),
    ("textbook", "eager", "script"),
    ("einsum", "eager", "script"),
}
ONE_IMPLEMENTATION = {"mpnet", "gemma2", "einsum", "textbook", "transformer_encoder"}
UNEXPORTABLE = {
    ("eager", "script"): {"llama_unmasked", "whisper"},
    ("sdpa", "script"): {"llama_unmasked", "whisper"},
    ("sdpa", "dynamo"): {"t5", "swin"},
}
# TorchScript fixes the lengths of these.
FIXED_BY_SCRIPT = {"multihead", "transformer_encoder"}
POSITION_BIAS = {"mpnet", "t5", "swin"}


def _variants():
    for name in architectures.RECIPES:
        for implementation in ("eager",) if name in ONE_IMPLEMENTATION else ("eager", "sdpa"):
            for exporter in ("script", "dynamo"):
                case = (name, implementation, exporter)
                if name not in UNEXPORTABLE.get((implementation, exporter), ()):
                    yield pytest.param(*case, marks=() if case in QUICK else pytest.mark.large)


@pytest.mark.parametrize(("name", "implementation", "exporter"), list(_variants()))
def test_architectures(name, implementation, exporter, tmp_path):
    architecture = architectures.build(name, implementation)
    architecture.export(tmp_path / "model.onnx", exporter)
    model = onnx.load(tmp_path / "model.onnx")
    result = fuse(model)
    assert result.report.counts == {"Attention": architecture.attentions}
    absorbed = {feature for fused in result.report.fused for feature in fused.absorbed}
    assert "dense mask" not in absorbed
    assert "dense bias" not in absorbed or name in POSITION_BIAS
    sizes = [(3, 7, 5)] if exporter == "script" and name in FIXED_BY_SCRIPT else OTHER_SIZES
    if name == "transformer_encoder":
        # A fourth row would be all padding. This file gives NaN there, and the zeros in its place pass through layers.
        sizes = [(min(batch, 3), *lengths) for batch, *lengths in sizes]
    assert_same_results(model, result.model, [architecture.feeds(*each) for each in sizes])


def _sentences(batch, length):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": architectures.padding(batch, length)}


def _each_alone(feeds):
    return [{name: array[row : row + 1] for name, array in feeds.items()} for row in range(len(feeds["input_ids"]))]


ATTENTIONS = {"minilm": 2, "modernbert": 3, "smollm2": 2, "dinov2_small": 2}
ATTENTIONS |= {"deformable_detr": 2, "rt_detr_v2": 3, "d_fine": 3, "mask2former": 9}


@pytest.mark.large
@pytest.mark.parametrize("exporter", ["dynamo", "script", "opset23"])
@pytest.mark.parametrize("name", models.NAMES)
def test_benchmark_models(name, exporter, tmp_path):
    example = models.build(name, small=True)
    example.export(tmp_path / "model.onnx", exporter)
    model = onnx.load(tmp_path / "model.onnx")
    result = fuse(model)
    assert result.report.counts["Attention"] == ATTENTIONS[name]
    assert not result.report.near_misses
    if example.dynamic:
        feeds = _sentences(4, 150)
        assert_same_results(model, result.model, [feeds] if 0 in example.dynamic else _each_alone(feeds), 1e-4)
        return
    # PyTorch is the reference, because ONNX Runtime cannot load every TorchScript export of a detector.
    expected = example.module(*example.inputs.values())[0].numpy()
    for candidate in (session(result.model, ortops.InferenceSession), session(ortops.lower(result.model))):
        assert_close(candidate.run(None, example.feeds)[0], expected, 1e-4)


def test_a_published_file_at_opset_11():
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    result = fuse(model)
    assert result.report.counts == {"Attention": 6}
    assert not {"Softmax", "Transpose", "Flatten"} & set(result.operators)
    feeds = _sentences(4, 21)
    assert_same_results(model, result.model, [{**feeds, "token_type_ids": feeds["input_ids"] * 0}])


def test_no_square_mask_is_left_in_a_decoder(tmp_path):
    architecture = architectures.build("mistral_cache", "sdpa")
    architecture.export(tmp_path / "model.onnx", "script")
    model, feeds = onnx.load(tmp_path / "model.onnx"), architecture.feeds(1, 200, 1)
    assert largest_tensor(fuse(model).model, feeds) < 200 * 200 < largest_tensor(model, feeds)


def _generate(runner, prompt, count):
    past = {
        value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in runner.get_inputs()[2:]
    }
    tokens, fresh = list(prompt), prompt
    for _ in range(count):
        feeds = {"input_ids": np.array([fresh]), "attention_mask": np.ones((1, len(tokens)), np.int64), **past}
        logits, *present = runner.run(None, feeds)
        past, fresh = dict(zip(past, present, strict=True)), [int(logits[0, -1].argmax())]
        tokens += fresh
    return tokens[len(prompt) :]


@pytest.mark.large
def test_smollm2_generates_the_same_tokens_with_a_cache(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    original, fused = tmp_path / "model.onnx", tmp_path / "fused.onnx"
    architectures.with_cache(network).export(original, "script")
    _, report = ortops.fuse(original, fused)
    assert [{"causal", "repeated heads"} <= set(item.absorbed) for item in report.fused] == [True] * 30
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The three largest cities of France are").input_ids
    expected = _generate(onnxruntime.InferenceSession(original), prompt, 32)
    assert len(set(expected)) > 8
    assert _generate(ortops.InferenceSession(fused), prompt, 32) == expected


def _calls_to_fuse(layers):
    body = " ".join(
        f"""kt{n} = Transpose<perm=[0,1,3,2]>(k) s{n} = MatMul(x{n}, kt{n}) masked{n} = Add(s{n}, bias)
        p{n} = Softmax<axis=-1>(masked{n}) x{n + 1} = MatMul(p{n}, v)"""
        for n in range(layers)
    )
    inputs = "float[B,2,S,8] x0, float[B,2,T,8] k, float[B,2,T,8] v, float[B,1,1,T] bias"
    model = ir.from_proto(graph(body, inputs, f"float[?,?,?,?] x{layers}", opset=13))
    with cProfile.Profile() as profile:
        assert fuse_model(model).counts == {"Attention": layers}
    return pstats.Stats(profile).total_calls


def test_work_grows_linearly_with_the_layers():
    assert _calls_to_fuse(80) < 4.2 * _calls_to_fuse(20)
