"""Options that travel between sessions, and files that ONNX Runtime saves."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ortops

CPU = ["CPUExecutionProvider"]
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 2, 5, 8), np.float32)}


@pytest.fixture(scope="module")
def fused():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        g (float[1, 2, s, 8] x) => (float[1, 2, s, 8] y) {
            keys = Transpose<perm = [0, 1, 3, 2]>(x)
            scores = MatMul(x, keys)
            weights = Softmax<axis = -1>(scores)
            y = MatMul(weights, x)
        }""")
    return ortops.fuse(model)[0].SerializeToString()


def _by_path(model, options):
    options.register_custom_ops_library(ortops.get_library_path())
    return onnxruntime.InferenceSession(model, options, CPU)


def _ours(model, options):
    return ortops.InferenceSession(model, options, CPU)


def _plain(model, options):
    return onnxruntime.InferenceSession(model, options, CPU)


def _kernels(start, model, options, folder):
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = start(model, options)
    session.run(None, FEEDS)
    events = json.loads(Path(session.end_profiling()).read_text())
    return {event["args"]["op_name"] for event in events if event["cat"] == "Node"}, session


@pytest.mark.parametrize(
    "starts",
    [(_ours, _ours, _ours), (_by_path, _by_path, _by_path), (_by_path, _ours, _by_path), (_ours, _plain, _ours)],
    ids=lambda starts: "".join(start.__name__ for start in starts),
)
def test_options_taken_from_a_session_keep_the_kernels(starts, fused, tmp_path):
    options = onnxruntime.SessionOptions()
    for start in starts:
        kernels, session = _kernels(start, fused, options, tmp_path)
        assert kernels == {"Attention"}
        options = session.get_session_options()


def test_a_session_that_is_made_again_keeps_the_kernels(fused, tmp_path):
    def restarted(model, options):
        session = _ours(model, options)
        session.set_providers(CPU)
        return session

    assert _kernels(restarted, fused, onnxruntime.SessionOptions(), tmp_path)[0] == {"Attention"}


def test_arguments_are_those_of_the_runtime(fused):
    by_position = ortops.InferenceSession(fused, None, CPU, [{}])
    by_name = ortops.InferenceSession(path_or_bytes=fused, sess_options=None, providers=CPU, provider_options=[{}])
    assert by_position.get_providers() == by_name.get_providers() == CPU
    with pytest.raises(ValueError, match="same length"):
        ortops.InferenceSession(fused, None, CPU, [{}, {}], enable_fallback=0)


def _optimized(start, model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    expected = start(model, options).run(None, FEEDS)[0]
    return {node.domain for node in onnx.load(path).graph.node}, expected


def test_a_file_optimized_with_the_library_needs_it_until_it_is_fused_again(fused, tmp_path):
    domains, expected = _optimized(_ours, fused, tmp_path / "saved.onnx")
    assert "ortops" in domains
    with pytest.raises(Exception, match="not a registered function"):
        _plain(str(tmp_path / "saved.onnx"), None)
    for cure in (ortops.lower(tmp_path / "saved.onnx"), ortops.fuse(tmp_path / "saved.onnx")[0]):
        np.testing.assert_allclose(_plain(cure.SerializeToString(), None).run(None, FEEDS)[0], expected, atol=1e-5)


def test_a_file_optimized_without_the_library_has_lost_our_nodes(fused, tmp_path):
    assert "ortops" not in _optimized(_plain, fused, tmp_path / "saved.onnx")[0]
