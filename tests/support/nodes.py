"""Models of one hand-made node, and sessions that take and return PyTorch tensors."""

import ctypes

import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype

import ortops
from ortops._operators import SIGNATURES
from ortops._operators.builder import Builder
from ortops._operators.signature import DOMAIN, DOMAIN_VERSION, MIN_OPSET


def graph_input(name, tensor):
    """Of any shape, so that one session takes good and bad tensors."""
    return ir.Value(name=name, type=ir.TensorType(from_torch_dtype(tensor.dtype)))


def model_of(builder, inputs, outputs):
    """`outputs` maps names to values."""
    for name, value in outputs.items():
        value.name = f"{name}_out"
    opsets = {"": MIN_OPSET, DOMAIN: DOMAIN_VERSION}
    return ir.Model(
        ir.Graph(inputs, list(outputs.values()), nodes=builder.nodes, opset_imports=opsets, name="test"), ir_version=10
    )


def node_model(operator, feeds, attributes, constants=None):
    """One complete node, with a graph input for each tensor of `feeds`. `constants` are fixed in the graph."""
    g, signature = Builder(MIN_OPSET), SIGNATURES[operator]
    inputs = {name: graph_input(name, tensor) for name, tensor in feeds.items()}
    fixed = {name: g.constant(tensor.numpy()) for name, tensor in (constants or {}).items()}
    outputs = signature.emit(g, {**inputs, **fixed}, **attributes)
    return model_of(g, list(inputs.values()), dict(zip(signature.outputs, outputs, strict=False)))


def open_session(model, threads=1, library=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    kind = ortops.InferenceSession if library else onnxruntime.InferenceSession
    return kind(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def run_to_values(session, feeds):
    """All outputs, in order. They are `OrtValue`s because numpy has no bfloat16."""
    dense = {name: tensor.detach().contiguous() for name, tensor in feeds.items()}
    return session.run_with_ort_values(None, {name: _to_ort(tensor) for name, tensor in dense.items()})


def run_session(session, feeds):
    return [to_tensor(value) for value in run_to_values(session, feeds)]


def run_node(operator, feeds, **attributes):
    return run_session(open_session(node_model(operator, feeds, attributes)), feeds)


def _to_ort(tensor):
    if tensor.dtype != torch.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(tensor.numpy())
    bits = tensor.view(torch.uint16).numpy()
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(ir.DataType.BFLOAT16))


def to_tensor(value):
    tensor = torch.empty(value.shape(), dtype=to_torch_dtype(ir.DataType(value.element_type())))
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor
