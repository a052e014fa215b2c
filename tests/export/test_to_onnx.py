"""What `to_onnx` takes, what it writes and what it leaves alone."""

import contextlib
import copy

import onnx
import onnxruntime
import pytest
import torch
from torch import nn, randn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import ortops
import ortops.torch as ot
from ortops.export import to_onnx
from tests.export.running import Call, assert_matches, both_exporters, export, our_operators

NEWEST_OPSET = 26  # that ONNX Runtime loads


def layer():
    return Call(lambda linear, x: ot.softmax_dropout(sdpa(linear(x), x, x)), nn.Linear(32, 32))


def example(batch=2):
    return (randn(batch, 3, 32),)


@pytest.mark.parametrize(
    ("dynamo", "opset"), [(True, 18), (True, 23), (True, NEWEST_OPSET), (False, 18), (False, 20)], ids=str
)
def test_opsets(dynamo, opset):
    model = layer()
    proto = export(model, example(), dynamo, opset_version=opset)
    assert {item.domain: item.version for item in proto.opset_import} == {"": opset, "ortops": 1}
    assert our_operators(proto) == ["Attention", "SoftmaxDropout"]
    assert_matches(proto, model, example())


@both_exporters
def test_bad_arguments_fail_before_the_model_runs(dynamo, tmp_path):
    model = Call(lambda x: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=r"opset_version: expected 18 to \d+, got 17"):
        to_onnx(model, example(), tmp_path / "m.onnx", dynamo=dynamo, opset_version=17)
    with pytest.raises(OSError, match="there is no folder"):
        to_onnx(model, example(), tmp_path / "absent" / "m.onnx", dynamo=dynamo)
    with pytest.raises(TypeError, match="expected a path or a binary file object, got int"):
        to_onnx(model, example(), 3, dynamo=dynamo)


@both_exporters
def test_a_failed_export_changes_nothing(dynamo, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match="expected 'BHSD'"):
        to_onnx(Call(lambda x: ot.attention(x, x, x, layout="?")), example(), path, dynamo=dynamo)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"
    assert torch.backends.mha.get_fastpath_enabled()


@both_exporters
@pytest.mark.parametrize("external", [False, True])
def test_files_written(dynamo, external, tmp_path):
    model = layer()
    options = {"external_data": True} if external else {}
    to_onnx(model, example(), tmp_path / "m.onnx", dynamo=dynamo, input_names=["input0"], **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"][: 1 + external]
    assert_matches(onnx.load(tmp_path / "m.onnx"), model, example())


@both_exporters
def test_the_model_and_the_generator_are_left_as_found(dynamo):
    model = Call(lambda norm, drop, frozen, x: frozen(drop(norm(x))), nn.BatchNorm1d(3), ot.Dropout(), nn.Dropout())
    model.train().parts[2].eval()
    inputs, before, generator = example(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    export(model, inputs, dynamo)
    assert [module.training for module in model.parts] == [True, True, False]
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), generator)


@both_exporters
def test_a_write_to_a_plain_attribute_is_undone(dynamo):
    model = Call(lambda linear, x: linear(x) * linear.calls.add_(1), nn.Linear(32, 32))
    model.parts[0].calls, model.unused = torch.zeros(()), torch.eye(2).to_sparse()
    with pytest.raises(torch.onnx.OnnxExporterError, match="as buffer") if dynamo else contextlib.nullcontext():
        export(model, example(), dynamo)
    assert model.parts[0].calls == 0


def test_onnxscript_has_no_complaint_about_our_translations(caplog):
    export(layer(), example(), dynamo=True)
    assert not [record.message for record in caplog.records if record.name.startswith("onnxscript")]


def test_an_exported_program():
    model = layer()
    program = torch.export.export(model, example(), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    before = str(program)
    proto = to_onnx(program, input_names=["input0"]).model_proto
    assert our_operators(proto) == ["Attention", "SoftmaxDropout"] and str(program) == before
    assert_matches(proto, model, example(5))


@pytest.mark.parametrize("script", [lambda model: torch.jit.trace(model, example()), torch.jit.script])
def test_a_script_module(script):
    class Attend(nn.Module):
        def forward(self, x):
            return sdpa(x * 2, x, x, is_causal=True)

    proto = export(script(Attend().eval()), example(), dynamo=False)
    assert our_operators(proto) == ["Attention"]
    assert_matches(proto, Attend(), example())


@pytest.mark.parametrize("option", [{"keep_initializers_as_inputs": True}, {"export_params": False}], ids=str)
def test_weights_as_inputs(option):
    proto = export(layer(), example(), dynamo=True, optimize=False, **option)
    weights = {"parts.0.weight", "parts.0.bias"}
    assert {item.name for item in proto.graph.input} == {"input0", *weights}
    assert (weights <= {item.name for item in proto.graph.initializer}) == option.get("export_params", True)


def test_verify_warns_of_a_wrong_translation(recwarn):
    import onnxscript

    model = Call(lambda x: sdpa(x, x, x).sin())
    to_onnx(model, example(), verify=True)
    assert not [warning for warning in recwarn if "differs" in str(warning.message)]
    table = {torch.ops.aten.sin.default: lambda x: onnxscript.opset18.Cos(x)}
    with pytest.warns(UserWarning, match="differs from PyTorch"):
        to_onnx(model, example(), verify=True, custom_translation_table=table)


@pytest.mark.large
@both_exporters
def test_a_model_over_2_gb(dynamo, tmp_path):
    table = nn.Embedding(2**19 + 2**12, 1024, _weight=torch.zeros(2**19 + 2**12, 1024))
    table.weight.data[-3:] = randn(3, 1024)
    model = Call(lambda table, ids: sdpa(*[table(ids)] * 3), table)
    ids, path = torch.tensor([[0, 2**19 + 2**12 - 1, 2**19 + 2**12 - 2]]), tmp_path / "m.onnx"
    to_onnx(model, (ids,), path, dynamo=dynamo, input_names=["ids"])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    onnx.checker.check_model(path)
    for runtime in (ortops, onnxruntime):
        (output,) = runtime.InferenceSession(path).run(None, {"ids": ids.numpy()})
        torch.testing.assert_close(torch.from_numpy(output), model(ids).detach())
