"""Bad input to a hand-made node fails that run with a clear message, and the session runs on."""

import math
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from ortops._operators import SIGNATURES
from tests.operators.examples import examples, one_for_each_operator
from tests.robustness.child import in_confined_child
from tests.support.accuracy import assert_same_bits
from tests.support.nodes import node_model, open_session, run_session

z, ints = torch.zeros, torch.tensor


def _fails(operator, argument, expected="", got=""):
    pattern = rf"{operator}: {argument}\b[^:]*: expected .*{re.escape(expected)}.*, got .*{re.escape(got)}"
    return pytest.raises(Exception, match=pattern)


def _model(label):
    """An example's operator, feeds and model, and the model's node of ours."""
    operator, feeds, attributes = examples()[label]
    model = node_model(operator, feeds, attributes)
    return operator, feeds, model, model.graph[-1]


_BAD_FEEDS = [
    ("Attention-bias", "query", z(4, 5, 9), "rank 4", "[4, 5, 9]"),
    ("Attention-bias", "key", z(3, 3, 7, 9), "divides", "3"),
    ("Attention-bias", "key", z(2, 2, 7, 9), "3 or 1", "2"),
    ("Attention-bias", "value", z(3, 2, 8, 6), "7", "8"),
    ("Attention-bias", "bias", z(7, 5), "[3, 4, 5, 7]", "[7, 5]"),
    ("Attention-bias", "sinks", z(2), "[4]", "[2]"),
    ("Attention-mask", "seed", ints([1, 2]), "one element", "[2]"),
    ("Attention-packed", "cu_seqlens_q", ints([0, 9, 5]).int(), "never decrease", "5 after 9"),
    ("Attention-packed", "cu_seqlens_k", ints([0, 3, 8]), "7", "8"),
    ("Attention-packed", "query", z(2, 5, 4, 9), "batch size of 1", "2"),
    ("AttentionGrad-bias", "row_max", z(3, 4, 5, 8), "[3, 4, 5]", "[3, 4, 5, 8]"),
    ("AttentionGrad-bias", "row_sum", z(3, 4, 4), "[3, 4, 5]", "[3, 4, 4]"),
    ("AttentionGrad-bias", "output", z(3, 4, 5, 9), "[3, 4, 5, 6]", "[3, 4, 5, 9]"),
    ("AttentionGrad-bias", "key", z(1, 2, 7, 9), "3", "1"),
    ("AttentionGrad-mask", "grad", z(3, 4, 5, 6), "[3, 5, 4, 6]", "[3, 4, 5, 6]"),
    ("DeformableAttention-bilinear", "spatial_shapes", ints([[4, 3], [3, 5]]), "22 pixels", "3 x 5"),
    ("DeformableAttention-bilinear", "level_start_index", ints([-1, 12]), "22 pixels", "-1"),
    ("DeformableAttention-bilinear", "level_of_point", ints([0, 0, 0, 1, 1, 2]), "2 levels", "2"),
    ("DeformableAttention-bilinear", "attention_weights", z(3, 7, 4, 5), "[3, 7, 4, 6]", "[3, 7, 4, 5]"),
    ("DeformableAttentionGrad-discrete", "spatial_shapes", ints([[4, -3], [2, 5]]), "from 0", "4 x -3"),
    ("DeformableAttentionGrad-discrete", "grad", z(3, 7, 4, 5), "[3, 7, 20]", "[3, 7, 4, 5]"),
    ("SoftmaxDropout-rows", "bias", z(3, 7), "[3, 5, 7]", "[3, 7]"),
    ("SoftmaxDropoutGrad-columns", "grad", z(3, 5), "[3, 5, 7]", "[3, 5]"),
    ("Dropout-masked", "mask", z(2, dtype=torch.uint8), "3 bytes", "2"),
    ("DropoutMask-seeded", "shape", ints([3, -5]), "no negative", "[3, -5]"),
    ("KLDiv-mean", "target", z(3, 7), "[3, 5, 7]", "[3, 7]"),
    ("KLDivGrad-mean", "grad", z(1), "[]", "[1]"),
    ("KLDivLogits-warm", "teacher", z(3, 5, 1), "7 classes", "[3, 5, 1]"),
    ("KLDivLogitsGrad-warm", "teacher", z(2, 5, 7), "[3, 5, 7]", "[2, 5, 7]"),
]


@pytest.mark.parametrize(
    ("label", "argument", "value", "expected", "got"), _BAD_FEEDS, ids=[f"{row[0]}-{row[1]}" for row in _BAD_FEEDS]
)
def test_a_bad_feed_fails_only_its_own_run(label, argument, value, expected, got):
    operator, feeds, model, _ = _model(label)
    session = open_session(model, threads=2)
    before = run_session(session, feeds)
    with _fails(operator, argument, expected, got):
        run_session(session, {**feeds, argument: value})
    assert_same_bits(dict(enumerate(run_session(session, feeds))), dict(enumerate(before)))


@pytest.mark.parametrize("label", examples())
def test_every_input_refuses_float64(label):
    operator, feeds, attributes = examples()[label]
    for argument, tensor in feeds.items():
        bad = {**feeds, argument: tensor.double()}
        with _fails(operator, argument, got="float64"):
            run_session(open_session(node_model(operator, bad, attributes)), bad)


@pytest.mark.parametrize("label", one_for_each_operator())
def test_an_attribute_of_the_wrong_type_never_passes_for_absent(label):
    for name, default in SIGNATURES[examples()[label][0]].attributes.items():
        for wrong in ("1", 1 if isinstance(default, float) else 1.0, [1.0], ir.tensor(np.ones(1)), ["1"]):
            operator, feeds, model, node = _model(label)
            node.attributes[name] = ir.convenience.convert_attribute(name, wrong)
            if "default_scale" in node.attributes and name == "scale":
                node.attributes["default_scale"] = ir.AttrInt64("default_scale", 0)
            with _fails(operator, name):
                run_session(open_session(model), feeds)


@pytest.mark.parametrize(
    ("label", "name", "value", "expected", "got"),
    [
        ("Attention-bias", "key_perm", (0, 1, 1, 3), "permutation", "[0, 1, 1, 3]"),
        ("Attention-bias", "output_perm", (0, 1, 2), "permutation", "[0, 1, 2]"),
        ("Attention-bias", "softcap", -1.0, "positive", "-1"),
        ("Attention-packed", "mean_of_hidden_rows", 1, "0", "1"),
        ("AttentionGrad-mask", "dropout_p", math.nan, "between 0 and 1", "nan"),
        ("AttentionGrad-mask", "wanted", -1, "0 to 31", "-1"),
        ("SoftmaxDropout-rows", "axis", 3, "-3 to 2", "3"),
        ("Dropout-seeded", "dropout_p", 1.5, "between 0 and 1", "1.5"),
        ("KLDiv-mean", "reduction", 4, "3 (batchmean)", "4"),
        ("KLDivLogits-warm", "temperature", 0.0, "positive", "0"),
    ],
)
def test_a_bad_attribute(label, name, value, expected, got):
    operator, feeds, model, node = _model(label)
    node.attributes[name] = ir.convenience.convert_attribute(name, value)
    with _fails(operator, name, expected, got):
        run_session(open_session(model), feeds)


@pytest.mark.parametrize(
    ("label", "argument"),
    [("Attention-bias", "value"), ("Attention-mask", "seed"), ("Dropout-masked", "mask"), ("KLDiv-mean", "target")],
)
def test_a_missing_input(label, argument):
    operator, feeds, model, node = _model(label)
    node.replace_input_with(SIGNATURES[operator].inputs.index(argument), None)
    with _fails(operator, argument, got="nothing"):
        run_session(open_session(model), feeds)


@pytest.mark.parametrize("kind", ["strings", "sequence"])
def test_an_input_that_is_no_tensor_of_numbers(kind):
    _, feeds, model, node = _model("KLDiv-mean")
    strings = ir.node("Constant", [], {"value_strings": ["a"]})
    source = strings if kind == "strings" else ir.node("SequenceConstruct", [node.inputs[1]])
    node.prepend(source)
    node.replace_input_with(1, source.outputs[0])

    def run():
        with pytest.raises(Exception, match=r"KLDiv: target: expected|invalid.*KLDiv|KLDiv.*invalid"):
            run_session(open_session(model), feeds)

    in_confined_child(run)


@pytest.mark.parametrize("label", examples())
def test_a_newer_revision_is_refused_with_advice_to_upgrade(label):
    operator, _, model, node = _model(label)
    newer = SIGNATURES[operator].revision + 1
    node.attributes["revision"] = ir.AttrInt64("revision", newer)
    with pytest.raises(Exception, match=rf"{operator}: revision: expected .*, got {newer}.*upgrade ortops"):
        open_session(model)


def test_a_node_may_leave_out_what_it_does_not_use():
    feeds = {name: examples()["Attention-bias"][1][name] for name in ("query", "key", "value")}
    complete = ir.to_proto(node_model("Attention", feeds, {}))
    expected = run_session(open_session(complete), feeds)
    del complete.graph.node[:]
    complete.graph.node.append(onnx.helper.make_node("Attention", list(feeds), ["output_out"], domain="ortops"))
    assert_same_bits(run_session(open_session(complete), feeds)[0], expected[0])
