import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortops._options import PLAIN, Options, Padding, record_options, record_padding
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


@pytest.mark.parametrize("fill", [-1e4, -1e9, 1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("fills", [1, 50])
def test_a_fill_does_not_set_the_scale(cli, fill, fills):
    def filled(name, values, fill=fill):
        return returning(name, np.float32([*values, *[fill] * fills]))

    reference = filled("a.onnx", [0.5, -2, 0])
    assert cli("verify", reference, filled("b.onnx", [0.5, -2, 1e-4])).status == 0
    assert cli("verify", reference, filled("b.onnx", [0.5, -2, 1e-2])).status == 1
    assert cli("verify", reference, filled("b.onnx", [0.5, -2, 0], fill / 2)).status == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_number_gives_no_verdict(cli, value):
    result = cli("verify", *(returning(name, np.float32([value] * 3)) for name in "ab"), "--json")
    assert (result.status, json.loads(result.out)["verdict"]) == (2, "unknown")


def test_the_cosine_is_printed(cli):
    result = cli("verify", returning("a", np.float32([1, 0])), returning("b", np.float32([3, 4])))
    assert "0.6000000" in result.out


@pytest.mark.parametrize(
    "fault",
    [
        "y = Mul(x, kept)",  # the same as the reference on any mask that starts with a real token and has no hole
        "n = Shape<start = 1>(x)  m = Mod(n, two)  f = Cast<to = 1>(m)  z = Mul(x, real)  y = Add(z, f)",
        "z = Mul(x, real)  flat = Reshape(z, pairs)  size = Shape(x)  y = Reshape(flat, size)",
    ],
    ids=["padding", "odd lengths", "fails on odd sizes"],
)
def test_a_fault_at_another_size_or_padding_is_caught(cli, fault):
    text = """g (float[b, s] x, int64[b, s] mask) => (float[b, s] y)
        <int64 axis = {1}, int64 two = {2}, int64[2] pairs = {-1, 2}, float zero = {0}> {
            real = Cast<to = 1>(mask)  left = CumSum<reverse = 1>(real, axis)  any = Greater(left, zero)
            kept = Cast<to = 1>(any)  BODY
        }"""
    for name, body in {"a": "y = Mul(x, real)", "b": fault}.items():
        save(parse(text.replace("BODY", body)), Path(name))
    np.savez("usual.npz", x=np.ones((1, 4), np.float32), mask=[[1, 1, 1, 0]])
    assert cli("verify", "a", "b", "--inputs", "usual.npz").status == 0
    assert cli("verify", "a", "b").status == 1


def test_sizes_that_the_reference_refuses_are_dropped(cli):
    text = "g (float[b, s] x) => (float[n, 128] y) <int64[2] rows = {-1, 128}> { y = Reshape(x, rows) }"
    result = cli("verify", *[save(parse(text), Path("a"))] * 2, "--json")
    assert (result.status, json.loads(result.out)["further_inputs"]) == (0, [])


def layers(path, count=4, *, step="Identity", gain=1.0, change=lambda index, weight: weight, options=PLAIN, last=""):
    """`x + step(sin(x @ w))`, `count` times over, where `change` has been over each weight."""
    random = np.random.default_rng(0)
    weights = {f"w{i}": change(i, random.standard_normal((64, 64), np.float32) * gain / 8) for i in range(count)}
    body = " ".join(
        f"p{i} = MatMul(x{i}, w{i})  t{i} = Sin(p{i})  "
        + (
            f"q{i}, u{i}, z{i} = DynamicQuantizeLinear(t{i})  s{i} = DequantizeLinear(q{i}, u{i}, z{i})"
            * (step == "int8")
        )
        + (f"s{i} = {step}(t{i})" * (step != "int8"))
        + f"  x{i + 1} = Add(x{i}, s{i})"
        for i in range(count)
    )
    output, end = ("int64[b, s, 1] y", f"y = {last}") if last else ("float[b, s, 64] y", "y = Identity")
    model = parse(f"g (float[b, s, 64] x0) => ({output}) {{ {body}  {end}(x{count}) }}", **weights)
    metadata = {}
    record_options(metadata, options)
    onnx.helper.set_model_props(model, metadata)
    return save(model, Path(path))


def last_digit(_, weight):
    return np.nextafter(weight, np.float32(9))


def in_int8(_, weight):
    scales = np.abs(weight).max(0) / 127
    return np.round(weight / scales) * scales


def test_a_model_that_requantizes_is_judged_against_its_own_noise(cli):
    reference = layers("a", 8, step="int8")
    right = layers("b", 8, step="int8", change=last_digit)
    assert cli("verify", reference, right, "--tolerance", 1e-3).status == 1
    result = cli("verify", reference, right)
    assert (result.status, "within the noise" in result.out) == (0, True)
    assert cli("verify", reference, layers("c", 8, step="int8", change=lambda _, w: w * 1.02)).status == 1


def test_noise_that_drowns_the_comparison_gives_no_verdict(cli):
    result = cli("verify", layers("a", 30, gain=30), layers("b", 30, gain=30, change=last_digit))
    assert (result.status, "drowns" in result.out) == (2, True)


def test_a_lower_precision_is_allowed_its_own_rounding_and_no_more(cli):
    reference, int8 = layers("a"), Options(precision="int8")
    assert cli("verify", reference, layers("b", change=in_int8, options=int8)).status == 0
    for options in (PLAIN, Options(precision="float32"), Options(precision="bfloat16")):
        assert cli("verify", reference, layers("b", change=in_int8, options=options)).status == 1
    for doubled in range(4):
        wrong = layers("b", change=lambda i, w, at=doubled: in_int8(i, w) * (2 if i == at else 1), options=int8)
        assert cli("verify", reference, wrong).status == 1


def test_a_few_labels_may_change_in_a_lower_precision_only(cli):
    options = {"last": "ArgMax<axis = -1>", "change": in_int8}
    reference = layers("a", last=options["last"])
    assert cli("verify", reference, layers("b", **options, options=Options(precision="int8"))).status == 0
    assert cli("verify", reference, layers("b", **options)).status == 1


@pytest.mark.parametrize(("name", "value"), [("keep", 0), ("ids", 3)])
def test_only_the_real_tokens_of_an_unpadded_file_count(cli, name, value):
    text = f"""g (int64[b, s] ids, int64[b, s] keep) => (float[s, b, 4] y)
        <int64 pad = {{{value}}}, int64[1] last = {{2}}, float zero = {{0}}, float one = {{1}}> {{
            x = Gather(table, ids)  is = Equal({name}, pad)  padded = Unsqueeze(is, last)  BODY
            y = Transpose<perm = [1, 0, 2]>(z)
        }}"""
    table, metadata = np.random.default_rng(0).standard_normal((99, 4), np.float32), {}
    record_padding(metadata, Padding(name, {"y": (1, 0)}, value))
    save(parse(text.replace("BODY", "z = Identity(x)"), table=table), Path("a"))
    for body, recorded, status in [
        ("z = Where(padded, zero, x)", metadata, 0),
        ("z = Where(padded, zero, x)", {}, 1),
        ("z = Where(padded, x, one)", metadata, 1),
    ]:
        model = parse(text.replace("BODY", body), table=table)
        onnx.helper.set_model_props(model, recorded)
        assert cli("verify", "a", save(model, Path("b"))).status == status
    (result,) = json.loads(cli("bench", "b", "--runs", 1, "--padding", 0.75, "--json").out)["models"]
    assert result["tokens"] == 256
    assert abs(result["real_tokens"] - 64) <= 2
