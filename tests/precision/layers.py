"""Small graphs with weights, and the checks that every fusion under a precision must pass."""

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.transformers.float16 import convert_float_to_float16

import ortops
from tests.fusion import graphs
from tests.fusion.graphs import assert_same_results, feeds_for, fuse

WIDTH, HIDDEN = 48, 80
ROWS = f"float[B,S,{WIDTH}] x"
SIZES = [{"B": 3, "S": 7}, {"B": 1, "S": 1}]
# As a share of an output's largest value.
TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-2, "int8": 4e-2}


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


def matrix(depth, columns, seed=0):
    return normal(depth, columns, seed=seed) / np.float32(depth**0.5)


_USUAL = {
    **{name: matrix(WIDTH, WIDTH, seed) for seed, name in enumerate(("w", "wq", "wk", "wv"))},
    **{name: normal(WIDTH, seed=seed) for seed, name in enumerate(("b", "gain", "shift"))},
    "up": matrix(WIDTH, HIDDEN),
    "gate": matrix(WIDTH, HIDDEN, 1),
    "down": matrix(HIDDEN, WIDTH),
    "table": normal(100, WIDTH),
    "last": [-1],
    "end": [2**63 - 1],
    **{name: np.float32(value) for name, value in {"two": 2, "three": 3, "epsilon": 1e-3}.items()},
}


def graph(body, inputs=ROWS, outputs="float[?,?,?] y", opset=18, functions="", **arrays):
    """A model with those of the usual weights and of `arrays` that it reads. A Python float is a float32."""
    arrays = {name: np.float32(value) if type(value) is float else value for name, value in arrays.items()}
    model = graphs.graph(body, inputs, outputs, opset, functions, **(_USUAL | arrays))
    read = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    kept = [tensor for tensor in model.graph.initializer if tensor.name in read]
    model.graph.ClearField("initializer")
    model.graph.initializer.extend(kept)
    return model


def becomes(model, operators, precision="float32", all_feeds=None, tolerance=None):
    """Require these nodes, constants aside, and the same results with the library, without it and lowered."""
    result = fuse(model, precision=precision)
    if operators is not None:
        assert sorted(op for op in result.operators if op != "Constant") == sorted(operators), str(result.report)
    all_feeds = all_feeds or [feeds_for(model, sizes) for sizes in SIZES]
    assert_same_results(model, result.model, all_feeds, tolerance or TOLERANCES[precision])
    return result


def in_float16(model, keep_io_types=False):
    converted = ir.from_proto(convert_float_to_float16(model, keep_io_types=keep_io_types))
    converted.graph.sort()
    return ir.to_proto(converted)


def stored_weights(model):
    return [tensor for tensor in model.graph.initializer if len(tensor.dims) == 4]


def stored_types(model):
    return [onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in stored_weights(model)]


def run(model, feeds):
    return graphs.session(model, ortops.InferenceSession).run(None, feeds)


def standard_nodes_among_layers(model):
    """The operators of the nodes that read, at any remove, what one of our nodes after the embeddings wrote."""
    written, found = set(), []
    for node in model.graph.node:
        is_ours = node.domain == "ortops"
        is_reached = written.intersection(node.input) and node.op_type != "Shape"
        if is_reached or (is_ours and node.op_type not in ("Embedding", "TokenMask", "Unpad")):
            written.update(node.output)
            found += [] if is_ours else [node.op_type]
    return found
