"""Whole exported models, run with padding on the right, on the left, in holes and everywhere."""

import functools

import numpy as np
import onnx
import pytest

from ortops._options import Options, recorded_options
from tests.fusion.graphs import fuse
from tests.unpadding import families
from tests.unpadding.encoders import assert_same_where_real, obstacles, rows_of_products, unpads, values_of

pytestmark = pytest.mark.filterwarnings("ignore")

BATCHES = [families.feeds(*sizes) for sizes in ((4, 11), (1, 1))]
QUICK = {
    *((name, "script", False) for name in ("distilbert_spans", "roberta_classifier", "mpnet", "modernbert", "t5")),
    *((name, "script", False) for name in ("deberta", "clip", "qwen3_last")),
    ("bert_mean", "dynamo", False),
}
ALSO_EAGER = ("bert", "modernbert", "qwen3", "clip")


def _variants():
    # `torch.export` takes T5 with eager attention only.
    cases = [(name, "script", False) for name in families.FAMILIES]
    cases += [(name, "dynamo", name == "t5") for name in families.FAMILIES]
    cases += [(name, "script", True) for name in ALSO_EAGER] + [("bert_mean", "opset23", False)]
    return [pytest.param(*case, marks=() if case in QUICK else pytest.mark.large) for case in cases]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(name, exporter, is_eager):
        path = tmp_path_factory.mktemp(name) / "model.onnx"
        families.build(name, is_eager).export(path, exporter)
        return onnx.load(path)

    return export


def with_holes():
    """Whichever end a model reads is real."""
    mask = np.array([[1, 0, 0, 1, 1, 0, 1], [1, 1, 0, 0, 0, 0, 1]])
    return {"input_ids": np.arange(3, 17).reshape(mask.shape) * mask, "mask": mask}


@pytest.mark.parametrize(("name", "exporter", "is_eager"), _variants())
def test_families(name, exporter, is_eager, exported):
    result, given = unpads(exported(name, exporter, is_eager), BATCHES, tolerance=1e-4), with_holes()
    assert max(rows_of_products(result.model, given)) == given["mask"].sum()
    assert not obstacles(result)


@pytest.mark.parametrize(
    "steps",
    [
        [{}, {"unpad": True}],
        [{"precision": "float32"}, {"unpad": True}],
        [{"unpad": True}, {"precision": "float32"}],
    ],
    ids=["plain_first", "precision_first", "unpad_first"],
)
def test_options_combine_on_a_file_fused_earlier(steps, exported):
    model = fused = exported("roberta_classifier", "script", False)
    for options in steps:
        fused = fuse(fused, **options).model
    asked = Options(**steps[0], **steps[1])
    operators = [node.op_type for node in fused.graph.node]
    assert recorded_options({entry.key: entry.value for entry in fused.metadata_props}) == asked
    assert operators.count("UnpaddedAttention") == 2
    repadded = [node.output[0] for node in fused.graph.node if node.op_type == "Repad"]
    assert {array.shape[1] for array in values_of(fused, repadded, BATCHES[0])} == {1}
    assert ("MatMul" in operators) == (asked.precision is None)
    assert_same_where_real(model, fused, BATCHES, 1e-4)


def test_little_is_left_around_our_nodes(exported):
    """No check of sizes, and one `Shape`, which cuts the table of positions."""
    operators = fuse(exported("bert_mean", "dynamo", False), unpad=True, precision="int8").operators
    assert operators.count("Shape") == 1
    assert not {"Equal", "Where", "Concat", "Abs", "Gather"} & set(operators)
