"""The error bounds of docs/precision.md, on real text, pictures and speech. `-s` prints the figures."""

import shutil
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers as hf
from scipy.io import wavfile
from scipy.signal import resample_poly

import ortops
from benchmarks.serving.samples import sentences
from ortops import _native
from ortops._cli import main
from tests.fusion.architectures import Call
from tests.precision.layers import standard_nodes_among_layers
from tests.precision.pretrained import MODELS, tokens

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore")]


def open_session(path, threads=1, kind=ortops.InferenceSession):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return kind(path, options)


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    """The export of a model, or with a precision its unpadded fusion. Each is made once."""
    folder = tmp_path_factory.mktemp("pretrained")

    def file_of(name, precision=None):
        path = folder / f"{name}-{precision}.onnx"
        if not path.exists() and precision is None:
            MODELS[name].export(path)
        elif not path.exists():
            ortops.fuse(file_of(name), path, unpad=True, precision=precision)
        return path

    yield file_of
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", MODELS)
def test_error_bounds_on_every_tile(name, file_of, monkeypatch):
    model, errors = MODELS[name], {}
    all_feeds = model.feeds()
    reference = open_session(file_of(name), kind=onnxruntime.InferenceSession)
    expected = [reference.run(None, feeds)[0] for feeds in all_feeds]
    monkeypatch.delenv("ORTOPS_ISA", raising=False)
    for tiles in _native.tile_sets():
        monkeypatch.setenv("ORTOPS_MATMUL", tiles)
        for precision in ("bfloat16", "int8"):
            errors[precision, tiles] = model.error(expected, open_session(file_of(name, precision)), all_feeds)
            print(f"{name} {precision} {tiles}: {errors[precision, tiles]:.2g}")
    bounds = {"bfloat16": model.bound / 10, "int8": model.bound}
    assert {key: error for key, error in errors.items() if not error <= bounds[key[0]]} == {}


@pytest.mark.parametrize("name", MODELS)
def test_an_int8_file_is_small_and_all_ours(name, file_of):
    fused = file_of(name, "int8")
    assert fused.stat().st_size < 0.3 * file_of(name).stat().st_size
    # A classifier picks the first token.
    assert standard_nodes_among_layers(onnx.load(fused)) == ["Gather"] * (name == "cross-encoder")


@pytest.mark.parametrize("name", ["minilm", "mpnet", "cross-encoder"])
def test_a_sentence_has_the_same_bits_alone_and_in_any_batch(name, file_of):
    texts, repository = sentences()[:12], MODELS[name].repository
    one, two = (open_session(file_of(name, "int8"), threads) for threads in (1, 2))
    alone = [one.run(None, tokens(repository, [text]))[0][0] for text in texts]
    for session, chosen in ((one, range(12)), (two, range(11, 0, -2)), (two, [3, 3]), (two, [7])):
        batch = session.run(None, tokens(repository, [texts[index] for index in chosen]))[0]
        for row, index in zip(batch, chosen, strict=True):
            np.testing.assert_array_equal(row[: len(alone[index])], alone[index])


def test_verify_passes_int8_and_fails_any_one_layer_with_doubled_scales(file_of, tmp_path):
    original, fused = file_of("minilm"), file_of("minilm", "int8")
    assert main(["verify", str(original), str(fused)]) == 0
    model = onnx.load(fused)
    scales = [
        tensor for tensor in model.graph.initializer if tensor.name.endswith(".scale") and "neutral" not in tensor.name
    ]
    assert len(scales) == 6 * 6 + 2
    for tensor in scales:
        right = tensor.raw_data
        tensor.raw_data = (np.frombuffer(right, np.float32) * 2).tobytes()
        onnx.save(model, tmp_path / "wrong.onnx")
        tensor.raw_data = right
        assert main(["verify", str(original), str(tmp_path / "wrong.onnx")]) == 1, tensor.name


def _spoken(text, path):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
    rate, samples = wavfile.read(path)
    return resample_poly(samples / 2**15, 16000, rate).astype(np.float32)


def _transcript(encoder, decoder, features, tokenizer):
    (memory,) = encoder.run(None, {"features": features})
    ids = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    while ids[-1] != tokenizer.eos_token_id and len(ids) < 60:
        ids.append(int(decoder.run(None, {"ids": np.array([ids]), "memory": memory})[0].argmax()))
    return tokenizer.decode(ids, skip_special_tokens=True).strip()


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
def test_whisper_writes_the_same_transcript_in_int8(tmp_path):
    network = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=torch.float32)
    processor = hf.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    text = "The weather will be cold tomorrow morning, so please remember to close all the windows before you leave."
    features = processor(
        _spoken(text, tmp_path / "speech.wav"), sampling_rate=16000, return_tensors="pt"
    ).input_features

    def next_token(network, ids, memory):
        return network.proj_out(network.model.decoder(ids, encoder_hidden_states=memory, use_cache=False)[0][:, -1])

    encoder, decoder = tmp_path / "encoder.onnx", tmp_path / "decoder.onnx"
    encode = Call(network, lambda network, features: network.model.encoder(features)[0]).eval()
    torch.onnx.export(encode, (features,), encoder, dynamo=False, input_names=["features"])
    torch.onnx.export(
        Call(network, next_token).eval(),
        (torch.ones(1, 5, dtype=torch.int64), torch.zeros(1, 1500, 384)),
        decoder,
        input_names=["ids", "memory"],
        dynamic_shapes={"tensors": ({1: torch.export.Dim.DYNAMIC}, {})},
        verbose=False,
    )
    plain = (open_session(path, kind=onnxruntime.InferenceSession) for path in (encoder, decoder))
    expected = _transcript(*plain, features.numpy(), processor.tokenizer)
    assert "cold tomorrow morning" in expected
    for path in (encoder, decoder):
        report = ortops.fuse(path, path, precision="int8")[1]
        assert (report.counts["FeedForward"], report.near_misses) == (4, ())
        print(report)
    print(expected)
    assert _transcript(open_session(encoder), open_session(decoder), features.numpy(), processor.tokenizer) == expected
