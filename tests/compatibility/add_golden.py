"""Adds a golden model for each example that has none: `python -m tests.compatibility.add_golden`.

A golden file stands for the models that users exported with an earlier release, so none is ever changed or removed.
It holds its inputs as initializers, and beside each output `x` the constant output `x.expected`.
"""

from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from ortops._operators.bodies import attach_bodies, our_nodes
from tests.operators.attention_cases import exact_in_any_precision
from tests.operators.case import Draw
from tests.operators.examples import examples, one_for_each_operator
from tests.support.accuracy import DTYPES
from tests.support.nodes import node_model, open_session, run_session

FOLDER = Path(__file__).parent / "golden"


def _describe(value, tensor):
    stored = TorchTensor(tensor, value.name)
    value.dtype, value.shape = stored.dtype, stored.shape
    return stored


def golden_model(operator, feeds, attributes):
    model = node_model(operator, feeds, attributes)
    graph, results = model.graph, run_session(open_session(model), feeds)
    for output, result in zip(list(graph.outputs), results, strict=True):
        _describe(output, result)
        expected = ir.Value(name=f"{output.name}.expected")
        expected.const_value = _describe(expected, result)
        graph.register_initializer(expected)
        graph.outputs.append(expected)
    # They stay inputs too, or the runtime would fold the node away as it loads.
    for value in graph.inputs:
        value.const_value = _describe(value, feeds[value.name])
        graph.register_initializer(value)
    attach_bodies(model)
    return model


def add_missing(folder):
    """Every example in float32, and one of each operator in the half types."""
    every = {**examples(), "Attention-precision": ("Attention", *exact_in_any_precision(Draw()))}
    for dtype in DTYPES:
        for label, example in (every if dtype == torch.float32 else one_for_each_operator(dtype)).items():
            if dtype != torch.float32 and example[0] == "DropoutMask":
                continue
            (node,) = our_nodes(node_model(*example))
            path = folder / f"r{node.attributes.get_int('revision')}-{label}-{str(dtype).removeprefix('torch.')}.onnx"
            if not path.exists():
                path.write_bytes(ir.to_proto(golden_model(*example)).SerializeToString())


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    add_missing(FOLDER)
