"""Exporting a function and running the file, with the library and without it."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import ortops
import ortops.export

both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Call(torch.nn.Module):
    """A function as a module, in eval mode. Any `modules` are its first arguments."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(modules)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def options_for(inputs, dynamo, axes=None):
    """`axes` has a dict of axis to name for each input of a `Call`."""
    names = [f"input{index}" for index in range(len(inputs))]
    options = {"dynamo": dynamo, "input_names": names}
    if axes is not None:
        options |= (
            {"dynamic_shapes": (tuple(axes),)} if dynamo else {"dynamic_axes": dict(zip(names, axes, strict=True))}
        )
    return options


def export(model, inputs, dynamo, axes=None, **options):
    stream = io.BytesIO()
    ortops.export.to_onnx(model, tuple(inputs), stream, **options_for(inputs, dynamo, axes), **options)
    proto = onnx.load_from_string(stream.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    return proto


def export_plainly(model, inputs, dynamo, path, axes=None, **options):
    torch.onnx.export(model, tuple(inputs), path, verbose=False, **options_for(inputs, dynamo, axes), **options)
    return onnx.load(path)


def our_operators(proto):
    return [node.op_type for node in proto.graph.node if node.domain == "ortops"]


def open_session(proto, library=True):
    return (ortops if library else onnxruntime).InferenceSession(proto.SerializeToString())


def run(session, inputs):
    """Through `OrtValue`, as NumPy has no bfloat16."""
    fed = {item.name for item in session.get_inputs()}
    feeds = {f"input{index}": _to_ort(tensor) for index, tensor in enumerate(inputs) if f"input{index}" in fed}
    return [_to_torch(value) for value in session.run_with_ort_values(None, feeds)]


def _to_ort(tensor):
    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:
        bits = tensor.view(torch.int16).numpy()
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(tensor.numpy())


def _to_torch(value):
    if value.element_type() == onnx.TensorProto.BFLOAT16:
        return torch.from_dlpack(value._ortvalue.to_dlpack()).clone()
    return torch.from_numpy(np.array(value.numpy()))


def assert_matches(proto, model, inputs, libraries=(True, False)):
    with torch.no_grad():
        expected = model(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for library in libraries:
        for actual, wanted in zip(run(open_session(proto, library), inputs), expected, strict=True):
            tolerance = TOLERANCES.get(wanted.dtype, 0)
            torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=tolerance)
