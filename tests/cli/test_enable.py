import subprocess
import sys

import ortops
from tests.files.models import encoder

SCRIPT = """if True:
    import json, pathlib
    import numpy as np
    from onnxruntime import InferenceSession as Earlier, SessionOptions

    def has_kernel(make):
        session = make()
        session.run(None, dict.fromkeys(("input_ids", "attention_mask"), np.ones((1, 3), np.int64)))
        events = json.loads(pathlib.Path(session.end_profiling()).read_text())
        return any(event["args"].get("op_name") == "Attention" for event in events if event["cat"] == "Node")

    def profiled(options=None):
        options = options or SessionOptions()
        options.enable_profiling = True
        return options

    class Subclass(Earlier):
        pass

    import ortops
    ortops.InferenceSession("fast.onnx")
    assert not has_kernel(lambda: Earlier("fast.onnx", profiled()))

    ortops.enable()
    patched = Earlier.__init__
    ortops.enable()
    assert Earlier.__init__ is patched
    by_path = profiled()
    by_path.register_custom_ops_library(ortops.get_library_path())
    for make in (
        lambda: Earlier("fast.onnx", profiled(), ["CPUExecutionProvider"], [{}]),
        lambda: Earlier(path_or_bytes="fast.onnx", sess_options=profiled()),
        lambda: Earlier("fast.onnx", by_path),
        lambda: Earlier("fast.onnx", profiled(Earlier("fast.onnx").get_session_options())),
        lambda: Subclass("fast.onnx", profiled()),
        lambda: ortops.InferenceSession("fast.onnx", profiled()),
    ):
        assert has_kernel(make)
    Earlier("bare.onnx")
"""


def test_sessions_get_the_kernels_after_enable_and_not_before(tmp_path):
    """In a process of its own, since it cannot be undone."""
    bare, _ = ortops.fuse(encoder(), tmp_path / "fast.onnx")
    bare.ClearField("functions")  # Without them it loads only with the library.
    (tmp_path / "bare.onnx").write_bytes(bare.SerializeToString())
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
