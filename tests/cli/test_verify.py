import json
from pathlib import Path

import numpy as np
import pytest

from tests.files.models import encoder, parse, save


def returning(path, array):
    """A model whose output `y` is `array`."""
    kind = {"float32": "float", "float16": "float16", "int64": "int64"}[array.dtype.name]
    return save(parse(f"g (float[1] x) => ({kind}[n] y) {{ y = Identity(w) }}", w=array), Path(path))


@pytest.mark.parametrize(
    ("a", "b", "dtype", "status"),
    [
        ([100, 0], [100, 0.09], "float32", 0),
        ([100, 0], [100, 0.11], "float32", 1),
        ([1e-9, 0], [0, 0], "float32", 1),
        ([0, 0], [0, 0], "float32", 0),
        ([0, 0], [0, 1e-9], "float32", 1),
        ([], [], "float32", 0),
        ([1, 1], [1], "float32", 1),
        ([1, 2], [1, np.nan], "float32", 1),
        ([1, np.nan], [1, 2], "float32", 1),
        ([1, np.nan], [1, np.nan], "float32", 0),
        ([1, np.inf], [1, -np.inf], "float32", 1),
        ([1, np.inf], [2, np.inf], "float32", 1),
        ([100, 0], [100, 0.9], "float16", 0),
        ([100, 0], [100, 1.1], "float16", 1),
        ([50000, 7], [50001, 7], "int64", 1),
        ([2**60], [2**60 + 1], "int64", 1),
    ],
)
def test_the_verdict(cli, a, b, dtype, status):
    paths = returning("a.onnx", np.array(a, dtype)), returning("b.onnx", np.array(b, dtype))
    assert cli("verify", *paths).status == status
    assert json.loads(cli("verify", *paths, "--json").out)["agree"] == (status == 0)


def test_the_error_is_printed_and_the_tolerance_can_be_set(cli):
    paths = returning("a.onnx", np.float32([10, 0])), returning("b.onnx", np.float32([10, 0.5]))
    assert "5.00e-01  1.00e+01  5.00e-02  DIFFERS" in cli("verify", *paths, "--tolerance", 0.04).out
    assert cli("verify", *paths, "--tolerance", 0.06).status == 0


def test_a_fused_model_agrees_and_other_weights_do_not(cli):
    cli("fuse", "model.onnx", "-o", "fast.onnx")
    assert cli("verify", "model.onnx", "fast.onnx").status == 0
    assert cli("verify", "model.onnx", save(encoder(seed=1), Path("other.onnx"))).status == 1


def test_a_model_that_ignores_its_mask_is_caught(cli):
    careless = encoder()
    next(tensor for tensor in careless.graph.initializer if tensor.name == "lowest").float_data[0] = 0
    save(careless, Path("careless.onnx"))
    for batch in (1, 2):
        assert cli("verify", "model.onnx", "careless.onnx", "--shape", f"batch={batch}").status == 1
    np.savez("full.npz", attention_mask=np.ones((3, 5), bool))
    result = cli("verify", "model.onnx", "careless.onnx", "--inputs", "full.npz")
    assert result.status == 0
    assert "input_ids 3x5" in result.out


def test_outputs_are_matched_by_name(cli):
    text = "g (float[4] x) => (OUTPUTS) { a = Relu(x)  b = Neg(x) }"
    lists = {"ab": "float[4] a, float[4] b", "ba": "float[4] b, float[4] a", "a": "float[4] a"}
    for name, outputs in lists.items():
        save(parse(text.replace("OUTPUTS", outputs)), Path(name))
    assert cli("verify", "ab", "ba").status == 0
    result = cli("verify", "ab", "a")
    assert result.status == 1
    assert "only in A" in result.out


@pytest.mark.parametrize(("half", "code"), [("float16", 10), ("bfloat16", 16)])
def test_a_half_model_is_compared_with_a_float_one(cli, half, code):
    save(parse("g (float[n, 4] x) => (float[n, 4] y) { y = Sin(x) }"), Path("float.onnx"))
    for function in ("Sin", "Cos"):
        body = f"a = Cast<to = 1>(x)  b = {function}(a)  y = Cast<to = {code}>(b)"
        save(parse(f"g ({half}[3, 4] x) => ({half}[3, 4] y) {{ {body} }}"), Path(function))
    assert cli("verify", "float.onnx", "Sin").status == 0
    assert cli("verify", "float.onnx", "Cos").status == 1


def test_sequences_are_compared_item_by_item(cli):
    for function in ("Relu", "Abs"):
        body = f"a = {function}(x)  y = SequenceConstruct(x, a)"
        save(parse(f"g (float[64] x) => (seq(float[64]) y) {{ {body} }}"), Path(function))
    outputs = json.loads(cli("verify", "Relu", "Abs", "--json").out)["outputs"]
    assert [(output["name"], output["agrees"]) for output in outputs] == [("y[0]", True), ("y[1]", False)]
