"""Whole exported models with random weights: what remains of them, and what they compute."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers as hf

import ortops
from benchmarks import models
from ortops._fusion.rules.linear.constants import fixed_values
from ortops.export import to_onnx
from tests.fusion import architectures
from tests.fusion.architectures import DECODER, ENCODER
from tests.fusion.graphs import assert_close, assert_same_results, fuse, session
from tests.precision.layers import in_float16, run, standard_nodes_among_layers, stored_types
from tests.precision.pretrained import cosine_error
from tests.unpadding.encoders import encoder

pytestmark = pytest.mark.filterwarnings("ignore")

SPECIAL_TOKENS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
FAMILIES = {
    "bert": lambda: hf.BertConfig(**ENCODER),
    "modernbert": lambda: hf.ModernBertConfig(local_attention=4, **ENCODER, **SPECIAL_TOKENS),
    "gemma3": lambda: hf.Gemma3TextConfig(sliding_window=4, **DECODER),
    "qwen3": lambda: hf.Qwen3Config(**DECODER),
    "roformer": lambda: hf.RoFormerConfig(**ENCODER),
}


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def export(architecture, folder, exporter):
    architecture.export(folder / "model.onnx", exporter)
    return onnx.load(folder / "model.onnx")


def text_model(family):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return architectures.text_model(FAMILIES[family](), "eager")


@pytest.mark.parametrize(
    ("family", "exporter"),
    [
        ("gemma3", "script"),
        *(large(family, "script") for family in FAMILIES if family != "gemma3"),
        large("modernbert", "opset23"),
    ],
)
def test_nothing_but_our_nodes_remains_of_an_encoder(family, exporter, tmp_path):
    architecture = text_model(family)
    model = export(architecture, tmp_path, exporter)
    result = fuse(model, precision="float32")
    assert standard_nodes_among_layers(result.model) == []
    batch = 1 if exporter == "opset23" else 3  # The original's RotaryEmbedding does not broadcast its tables.
    assert_same_results(model, result.model, [architecture.feeds(batch, 11, 0), architecture.feeds(1, 1, 0)])
    assert standard_nodes_among_layers(ortops.fuse(model, unpad=True, precision="int8")[0]) == []


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_attention_is_told_the_precision(precision):
    for unpad in (False, True):
        fused, _ = ortops.fuse(encoder(), unpad=unpad, precision=precision)
        nodes = [node for node in fused.graph.node if node.op_type.endswith("Attention")]
        told = [next((a.i for a in node.attribute if a.name == "precision"), 1) for node in nodes]
        assert told == [{"float32": 1, "bfloat16": 16, "int8": 3}[precision]] * 2


@pytest.mark.parametrize(
    ("name", "exporter"),
    [("qwen2_cache", "script"), large("mistral_cache", "dynamo")],
)
def test_decoders_with_a_cache(name, exporter, tmp_path):
    architecture = architectures.build(name, "sdpa")
    model = export(architecture, tmp_path, exporter)
    result = fuse(model, precision="float32")
    layers = {"Attention": 2, "QueryKeyValue": 2, "Rotary": 4, "GatedFeedForward": 2, "Linear": 3, "Embedding": 1}
    assert result.report.counts == layers
    all_feeds = [architecture.feeds(*sizes) for sizes in ((3, 11, 3), (1, 1, 6), (2, 9, 0))]
    assert_same_results(model, result.model, all_feeds)

    # The cache keeps its type, and is never converted as a whole.
    half, report = ortops.fuse(in_float16(model), precision="float32")
    assert report.counts == layers
    caches = {value.name for value in (*half.graph.input[2:], *half.graph.output[1:])}
    assert not [node for node in half.graph.node if node.op_type == "Cast" and node.input[0] in caches]
    feeds = {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in all_feeds[1].items()}
    for actual, expected in zip(run(half, feeds), session(model).run(None, all_feeds[1]), strict=True):
        assert_close(actual, expected.astype(np.float16), 2e-2)


@pytest.mark.parametrize("dynamo", [False, large(True)])
def test_to_onnx_takes_the_precision(dynamo, tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True).eval()
    x = torch.randn(2, 9, 64)
    to_onnx(layer, (x,), tmp_path / "layer.onnx", dynamo=dynamo, precision="int8", input_names=["x"])
    model = onnx.load(tmp_path / "layer.onnx")
    assert set(stored_types(model)) == {"INT8"}
    assert not {"MatMul", "Gemm", "LayerNormalization", "Erf", "Gelu"} & {node.op_type for node in model.graph.node}
    assert 0 < cosine_error(layer(x).detach().numpy(), run(model, {"x": x.numpy()})[0]).max() < 1e-4


@pytest.mark.large
@pytest.mark.parametrize("name", ["deformable_detr", "mask2former"])
def test_detectors(name, tmp_path):
    example = models.build(name, small=True)
    example.export(tmp_path / "model.onnx", "script")
    expected = example.module(*example.inputs.values())[0].numpy()
    for precision in ("float32", "int8"):
        fused, report = ortops.fuse(tmp_path / "model.onnx", precision=precision)
        assert {"DeformableAttention", "FeedForward", "Linear"} <= report.counts.keys()
        assert not report.near_misses
        # Layers that read only the learned queries are left for the engine to fold.
        nodes = ir.from_proto(fused).graph
        fixed, products = fixed_values(nodes), (node for node in nodes if node.op_type in ("MatMul", "Gemm"))
        assert not [node.name for node in products if node.inputs[1] in fixed and node.inputs[0] not in fixed]
        actual = run(fused, example.feeds)[0]
        if precision == "float32":
            assert_close(actual, expected, 1e-4)
        assert cosine_error(expected.ravel(), actual.ravel()) < 1e-3
