import warnings

import onnxruntime
import pytest

import ortops
from tests.files.models import encoder, save

GPU = [("CUDAExecutionProvider", {}), "CPUExecutionProvider"]


def messages(model, providers):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ortops.InferenceSession(model, providers=providers)
    return [str(warning.message) for warning in caught if "ortops" in str(warning.message)]


def test_a_gpu_provider_is_warned_of_only_with_our_nodes(tmp_path):
    fused, _ = ortops.fuse(encoder())
    for source in (fused.SerializeToString(), save(fused, tmp_path / "fast.onnx")):
        (message,) = messages(source, GPU)
        assert "CUDAExecutionProvider would have to copy" in message
        assert not messages(source, None)
    assert not messages(encoder().SerializeToString(), GPU)


def test_an_old_onnxruntime_is_named(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.9.0")
    with pytest.raises(ImportError, match=r"onnxruntime 1\.24 or later, found 1\.9\.0"):
        ortops.register()
