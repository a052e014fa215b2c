import onnx
import pytest

import ortops
from ortops._options import Options, Padding, record_padding, recorded_options, recorded_padding
from tests.files.models import parse

RELU = "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"


def record(model):
    return recorded_options({entry.key: entry.value for entry in model.metadata_props})


def test_a_plain_fuse_records_nothing():
    assert not ortops.fuse(parse(RELU))[0].metadata_props


def test_options_add_up_over_several_calls_and_outlive_lower():
    model, _ = ortops.fuse(parse(RELU), precision="bfloat16")
    assert record(model) == Options(False, "bfloat16")
    for options, expected in [
        ({"unpad": True}, Options(True, "bfloat16")),
        ({"precision": "int8"}, Options(True, "int8")),
        ({"precision": "float32"}, Options(True, "int8")),
        ({}, Options(True, "int8")),
    ]:
        model, _ = ortops.fuse(model, **options)
        assert record(model) == record(ortops.lower(model)) == expected


def test_the_command_takes_the_options(cli):
    assert cli("fuse", "model.onnx", "-o", "fast.onnx", "--unpad", "--precision", "int8").status == 0
    assert record(onnx.load("fast.onnx")) == Options(True, "int8")
    assert "invalid choice: 'int4'" in cli("fuse", "model.onnx", "-o", "fast.onnx", "--precision", "int4").err


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="float32, bfloat16, int8, got 'fp16'"):
        ortops.fuse(parse(RELU), precision="fp16")
    with pytest.raises(TypeError, match="unpad must be True or False, got 'no'"):
        ortops.fuse(parse(RELU), unpad="no")


def test_the_record_of_padding_is_read_back():
    metadata, paddings = {}, (Padding("mask", {"hidden": (1, 0)}), Padding("ids", {}, 1))
    for padding in paddings:
        record_padding(metadata, padding)
    assert recorded_padding(metadata) == paddings


@pytest.mark.parametrize(
    ("key", "read"), [("ortops.precision", recorded_options), ("ortops.padding", recorded_padding)]
)
def test_a_record_that_cannot_be_read_is_named(key, read):
    with pytest.raises(ValueError, match=key):
        read({key: "[4]"})
