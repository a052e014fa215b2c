"""`fuse`, `verify` and `bench`, one after the other, on a model with padding."""

import json

import onnx
import pytest

from tests.unpadding.encoders import FILLED, encoder, layer, model_of

TOKENS = "int64[B,S] ids"
# The inputs, and how `shown` follows from them.
MASKS = {
    "any name": (f"{TOKENS}, int64[B,S] keep", "flag = Cast<to=9>(keep) shown = Unsqueeze(flag, v12)"),
    "ids": (TOKENS, "flag = Greater(ids, i0) shown = Unsqueeze(flag, v12)"),
    "four axes": (f"{TOKENS}, int64[B,1,1,S] mask", "shown = Cast<to=9>(mask)"),
    "lengths": (
        f"{TOKENS}, int64[B] lengths",
        "s = Shape(ids) n = Gather(s, i1) places = Range(i0, n, i1) ends = Unsqueeze(lengths, v1) "
        "flag = Less(places, ends) shown = Unsqueeze(flag, v12)",
    ),
}


def save(inputs, mask, path="text.onnx", factor="one"):
    body = f"{mask} e = Gather(table, ids) x = Mul(e, {factor}) {layer('a', 'x', 'y', FILLED[1])}"
    onnx.save(model_of(body, inputs), path)


@pytest.mark.parametrize(("inputs", "mask"), MASKS.values(), ids=MASKS)
def test_verify_needs_no_flag_and_still_sees_a_fault(cli, inputs, mask):
    save(inputs, mask)
    save(inputs, mask, "wrong.onnx", "half")
    assert "Padded positions of y are now zeros." in cli("fuse", "text.onnx", "-o", "fast.onnx", "--unpad").out
    result = cli("verify", "text.onnx", "fast.onnx")
    assert result.status == 0
    assert "Only real tokens are compared" in result.out
    assert cli("verify", "wrong.onnx", "fast.onnx").status == 1


@pytest.mark.parametrize("mask", ["any name", "ids", "lengths"])
def test_bench_pads_both_models_alike_and_counts_the_real_tokens(cli, mask):
    save(*MASKS[mask])
    cli("fuse", "text.onnx", "-o", "fast.onnx", "--unpad")
    result = cli("bench", "text.onnx", "fast.onnx", "--runs", 1, "--shape", "ids=1x40", "--padding", 0.75, "--json")
    for model in json.loads(result.out)["models"]:
        assert model["tokens"] == 40
        # A random id may be the padding's.
        assert model["real_tokens"] in ((9, 10) if mask == "ids" else (10,))


def suggested(cli, *arguments):
    return [item["option"] for item in json.loads(cli("fuse", *arguments, "--json").out)["suggestions"]]


def test_the_report_ends_with_the_options_that_are_left(cli):
    onnx.save(encoder(), "text.onnx")
    report = cli("fuse", "text.onnx", "-o", "plain.onnx").out.partition("\n\n")[0]
    assert [line.split()[0] for line in report.splitlines()[-3:]] == ["Options", "--unpad:", "--precision"]
    assert suggested(cli, "plain.onnx", "-o", "again.onnx") == ["--unpad", "--precision int8"]
    assert suggested(cli, "plain.onnx", "-o", "small.onnx", "--precision", "int8") == ["--unpad"]
    assert suggested(cli, "plain.onnx", "-o", "packed.onnx", "--unpad") == ["--precision int8"]
    assert suggested(cli, "small.onnx", "-o", "both.onnx", "--unpad") == []


@pytest.mark.parametrize(
    "parts",
    [{"mask": ("", "masked@ = Identity(scores@)")}, {"head": "y = ReduceMean(h, v1)"}],
    ids=["no mask", "unmasked mean"],
)
def test_unpad_is_not_suggested_where_it_would_do_nothing(cli, parts):
    onnx.save(encoder(**parts), "text.onnx")
    assert suggested(cli, "text.onnx", "-o", "plain.onnx") == ["--precision int8"]
