"""A checkpoint and its session's options as plain data. `pickle` can follow neither a linked graph nor a session."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from ortops._files.tensors import bytes_of, map_tensors, stored_at

# Those that steer a run. Config entries cannot be listed, and a copy must not write to the original's files.
_OPTIONS = (
    "enable_cpu_mem_arena",
    "enable_mem_reuse",
    "execution_mode",
    "execution_order",
    "graph_optimization_level",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "log_severity_level",
    "log_verbosity_level",
    "logid",
    "use_deterministic_compute",
)


def packed(model: ir.Model, options: onnxruntime.SessionOptions) -> dict[str, Any]:
    """The tensors are kept apart from the graph, which as a protobuf cannot exceed 2 GB."""
    contents: list[bytes] = []

    def taken_out(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        contents.append(bytes_of(tensor))
        return stored_at(tensor, str(len(contents) - 1), 0)

    skeleton = model.clone()
    map_tensors(skeleton, taken_out)
    settings = {name: getattr(options, name) for name in _OPTIONS}
    return {
        "graph": ir.to_proto(skeleton).SerializeToString(),
        "tensors": contents,
        "options": {name: getattr(setting, "value", setting) for name, setting in settings.items()},
    }


def unpacked(state: dict[str, Any]) -> tuple[ir.Model, onnxruntime.SessionOptions]:
    def put_back(stub: ir.TensorProtocol) -> ir.TensorProtocol:
        assert isinstance(stub, ir.ExternalTensor)
        array = np.frombuffer(state["tensors"][int(str(stub.location))], stub.dtype.numpy())
        return ir.Tensor(array.reshape(stub.shape.numpy()), name=stub.name)

    model = ir.from_proto(onnx.load_from_string(state["graph"]))
    map_tensors(model, put_back)
    options = onnxruntime.SessionOptions()
    for name, setting in state["options"].items():
        setattr(options, name, type(getattr(options, name))(setting))
    return model, options
