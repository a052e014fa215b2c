"""Do the main job with the installed ortops, in an environment without PyTorch."""

import importlib
import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import ortops

CHECKOUT = Path(__file__).parents[1]
MODEL = CHECKOUT / "examples/cpp/attention.onnxtxt"
GOLDEN = CHECKOUT / "tests/compatibility/golden"


def check_fuse_and_run(folder: Path) -> None:
    original = onnx.parser.parse_model(MODEL.read_text())
    onnx.save(original, folder / "model.onnx")
    command = Path(sysconfig.get_path("scripts"), "ortops")
    subprocess.run([command, "fuse", "model.onnx", "-o", "fast.onnx"], cwd=folder, check=True)

    fused = onnx.load(folder / "fast.onnx")
    assert [node.op_type for node in fused.graph.node if node.domain == "ortops"] == ["Attention"]
    del fused.functions[:]  # so that only the library can run the node
    random = np.random.default_rng(0)
    feeds = {name: random.standard_normal((2, 4, 70, 16), np.float32) for name in "qkv"}
    got = ortops.InferenceSession(fused.SerializeToString()).run(None, feeds)
    expected = onnxruntime.InferenceSession(original.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(got, expected, atol=2e-5)


def check_every_operator() -> None:
    """Golden models hold their inputs and their expected outputs. The half types would need PyTorch to read."""
    paths = sorted(GOLDEN.glob("*-float32.onnx"))
    assert paths
    for path in paths:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # it warns of initializers that are inputs too
        session = ortops.InferenceSession(path, options)
        outputs = dict(zip((output.name for output in session.get_outputs()), session.run(None, {}), strict=True))
        for name in (name for name in outputs if not name.endswith(".expected")):
            expected = outputs[f"{name}.expected"]
            bound = 34 * np.spacing(np.abs(expected).max(initial=0)) if expected.dtype == np.float32 else 0
            np.testing.assert_allclose(outputs[name], expected, 0, bound, err_msg=f"{path.name}: {name}")


def check_names_the_extra(module: str) -> None:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        assert "[torch]" in str(error), error
    else:
        raise AssertionError(f"{module} was imported without PyTorch")


def main() -> None:
    assert importlib.util.find_spec("torch") is None, "this check needs an environment without PyTorch"
    assert Path(ortops.get_library_path()).with_name("py.typed").is_file()
    with tempfile.TemporaryDirectory() as folder:
        check_fuse_and_run(Path(folder))
    check_every_operator()
    check_names_the_extra("ortops.torch")
    check_names_the_extra("ortops.export")
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "onnx", "numpy", "protobuf"))
    print(f"ortops works on Python {sys.version.split()[0]} with {packages}")


if __name__ == "__main__":
    main()
