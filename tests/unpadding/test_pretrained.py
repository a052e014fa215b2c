"""Pretrained models on real sentences."""

import numpy as np
import onnx
import pytest
import transformers as hf
from huggingface_hub import hf_hub_download

import ortops
from tests.fusion.architectures import TEXT_AXES, Architecture, Call
from tests.fusion.graphs import session
from tests.unpadding.encoders import assert_same_where_real, sessions

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore")]

SENTENCES = [
    "The ferry leaves at noon, unless the fog is still lying in the harbour.",
    "Who wrote it?",
    "Bread rises faster in a warm kitchen.",
    "Two of the bridges were closed for repairs.",
]
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": hf.AutoModel,
    "intfloat/e5-small-v2": hf.AutoModel,
    "sentence-transformers/all-mpnet-base-v2": hf.AutoModel,
    "FacebookAI/roberta-base": hf.AutoModel,
    "distilbert/distilbert-base-uncased": hf.AutoModel,
    "cross-encoder/ms-marco-MiniLM-L6-v2": hf.AutoModelForSequenceClassification,
}
XENOVA = "Xenova/all-MiniLM-L6-v2"


def sentences(repository):
    """The first is whole. The others are padded on the right, on the left, and on the right with holes."""
    feeds = dict(hf.AutoTokenizer.from_pretrained(repository)(SENTENCES, padding=True, return_tensors="np"))
    shift = int((feeds["attention_mask"][2] == 0).sum())
    for array in feeds.values():
        array[2] = np.roll(array[2], shift)
    feeds["attention_mask"][3, [2, 5, 6]] = 0
    return feeds


def export(repository, path, exporter):
    feeds, network = sentences(repository), MODELS[repository].from_pretrained(repository)
    module = Call(network, lambda m, *tensors: m(**dict(zip(feeds, tensors, strict=True)))[0])
    Architecture(module, lambda *_: feeds, dict.fromkeys(feeds, TEXT_AXES), 0).export(path, exporter)


def unpadded(model):
    fused, report = ortops.fuse(model, unpad=True)
    assert report.counts["UnpaddedAttention"] == report.counts["Attention"] >= 6
    assert not report.near_misses
    return fused, report


def assert_unpads(model, feeds):
    batch = {value.name: feeds[value.name] for value in model.graph.input}
    alone = {name: array[1:2, :5] for name, array in batch.items()}
    assert_same_where_real(model, unpadded(model)[0], [batch, alone], 1e-4)


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
@pytest.mark.parametrize("repository", MODELS)
def test_exports(repository, exporter, tmp_path):
    export(repository, tmp_path / "model.onnx", exporter)
    assert_unpads(onnx.load(tmp_path / "model.onnx"), sentences(repository))


def test_an_old_file_that_adds_its_mask():
    assert_unpads(onnx.load(hf_hub_download(XENOVA, "onnx/model.onnx")), sentences(XENOVA))


def test_a_quantized_file_stays_as_near_to_the_float_one():
    exact, quantized = (onnx.load(hf_hub_download(XENOVA, f"onnx/model{kind}.onnx")) for kind in ("", "_quantized"))
    feeds = sentences(XENOVA)
    real = feeds["attention_mask"] == 1
    expected = session(exact).run(None, feeds)[0][real]

    def error(candidate):
        return np.linalg.norm(candidate.run(None, feeds)[0][real] - expected)

    fused, report = unpadded(quantized)
    assert "DynamicQuantizeLinear no longer sees the padding" in str(report)
    assert max(map(error, sessions(fused))) < 1.2 * error(session(quantized))
