"""Valid models that hold more than weights and tensors."""

import numpy as np
import onnx
import pytest

import ortops
from ortops._files import load_model, save_model
from tests.files.models import count, encoder, parse, run, tokens

ML = ', "ai.onnx.ml": 4'


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        (np.int64, f"y, {', '.join(f'p{n}' for n in range(299))} = Split(x, sizes)"),
        (
            np.int32,
            "parts = SplitToSequence(x, sizes)  first = Constant<value_int = 0>()  y = SequenceAt(parts, first)",
        ),
    ],
    ids=["Split", "SplitToSequence"],
)
def test_long_lists_of_sizes_stay_in_the_model_file(tmp_path, dtype, body):
    model = parse(f"g (float[600] x) => (float[2] y) {{ {body} }}", sizes=np.full(300, 2, dtype))
    save_model(load_model(model), tmp_path / "m.onnx", external_data=True)
    assert run(tmp_path / "m.onnx", {"x": np.arange(600, dtype=np.float32)})[0].tolist() == [0, 1]


def test_the_tables_of_a_node_stay_in_the_model_file(tmp_path):
    numbers = ", ".join(map(str, range(300)))
    tables = f"keys_tensor = double[300] {{{numbers}}}, values_tensor = double[300] {{{numbers}}}"
    body = f"y = ai.onnx.ml.LabelEncoder<{tables}, default_tensor = double[1] {{-1}}>(x)"
    model = parse(f"g (double[2] x) => (double[2] y) {{ {body} }}", domains=ML)
    save_model(load_model(model), tmp_path / "m.onnx", external_data=True)
    assert run(tmp_path / "m.onnx", {"x": np.array([299.0, 300.0])})[0].tolist() == [299, -1]


def test_a_classifier_that_returns_maps_is_fused_and_lowered(tmp_path):
    model = encoder()
    head = parse(
        """g (map(int64, float) extra) => (seq(map(int64, float)) classes, float[1, 2] vector) {
            mean = ReduceMean(hidden)
            score = Flatten(mean)
            classes = ai.onnx.ml.ZipMap<classlabels_int64s = [4]>(score)
            vector = ai.onnx.ml.DictVectorizer<int64_vocabulary = [3, 5]>(extra)
        }"""
    ).graph
    model.graph.MergeFrom(head)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    before, feeds = model.SerializeToString(), tokens() | {"extra": {5: 1.5}}
    fused, _ = ortops.fuse(model, tmp_path / "fast.onnx")
    assert count(fused, "Attention") == 1
    assert model.SerializeToString() == before
    for result in (fused, ortops.lower(tmp_path / "fast.onnx")):
        onnx.checker.check_model(result)
        assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
        assert run(result, feeds)[1] == [pytest.approx(run(model, feeds)[1][0], abs=1e-5)]


def test_a_map_inside_a_branch_keeps_its_type():
    branch = "() => (seq(map(int64, float)) r) { r = ai.onnx.ml.ZipMap<classlabels_int64s = [1]>(x) }"
    body = f"y = If(c) <then_branch = t {branch}, else_branch = e {branch}>"
    model = parse(f"g (float[1, 1] x, bool c) => (seq(map(int64, float)) y) {{ {body} }}", domains=ML)
    fused, _ = ortops.fuse(model)
    assert fused.graph.node[0].attribute[0].g.output == model.graph.node[0].attribute[0].g.output
    onnx.checker.check_model(fused)  # the original fails the full check: If's schema lists no maps


def test_a_sparse_constant_is_not_called_invalid():
    model = parse("g () => (float[2] y) { y = Constant() }")
    parts = (onnx.numpy_helper.from_array(array) for array in (np.float32([1]), np.int64([0])))
    model.graph.node[0].attribute.append(
        onnx.helper.make_attribute("sparse_value", onnx.helper.make_sparse_tensor(*parts, [2]))
    )
    with pytest.raises(ValueError, match="cannot keep: Sparse"):
        ortops.fuse(model)
