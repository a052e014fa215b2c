"""From a traced forward and backward pass to an ONNX graph in which every weight is still an input."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs

from ortops._operators.builder import Builder
from ortops.export import _dynamo, _reductions
from ortops.export._training import windows
from ortops.export._training.inputs import Input
from ortops.export._training.tracing import Trace
from ortops.export._training.weights import Weight
from ortops.torch import _private


@dataclass
class Passes:
    """A model without outputs, the values to make them from, and a builder for further nodes."""

    model: ir.Model
    g: Builder
    # The model's inputs and weights.
    inputs: dict[str, ir.Value]
    loss: ir.Value
    gradients: dict[str, ir.Value]
    # What the forward pass leaves in the buffers that it changes.
    changed: dict[str, ir.Value]


def translate(trace: Trace, inputs: Sequence[Input], weights: Sequence[Weight], options: Mapping[str, Any]) -> Passes:
    table = {torch.ops.aten.copy.default: _dynamo.translation(_copy), **_reductions.translations()}
    table.update(windows.translations())
    table.update(options.get("custom_translation_table") or {})
    options = {"verbose": False, **options, "custom_translation_table": table}
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about our trace, not the user's model
            program = torch.onnx.export(_as_program(trace.module), **options)
    except torch.onnx.OnnxExporterError as error:
        if missing := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(error)):
            raise NotImplementedError(
                f"the model or its backward pass uses {missing[1]}, which has no ONNX form"
            ) from error
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if isinstance(cause, NotImplementedError):
            raise NotImplementedError(str(cause)) from error
        raise
    assert program is not None
    graph = program.model.graph
    names = [item.name for item in inputs] + [weight.name for weight in weights]
    by_name = dict(zip(names, graph.inputs, strict=True))
    for name, value in by_name.items():
        value.name = name
    _name_axes(graph, inputs)
    results = iter(list(graph.outputs))
    graph.outputs.clear()
    loss = next(results)
    gradients = {name: next(results) for name in trace.differentiated}
    after = {name: _before_copies(next(results)) for name in trace.carried}
    changed = {name: value for name, value in after.items() if value is not by_name[name]}
    return Passes(program.model, Builder(graph.opset_imports[""]), by_name, loss, gradients, changed)


def _copy(g: Builder, target: ir.Value, source: ir.Value, non_blocking: bool = False) -> list[ir.Value]:
    """The exporter's own translation does not broadcast, as `x[:, 0] = 1` needs."""
    return [g.Expand(g.cast_like(source, target), g.Shape(target))]


def _as_program(module: torch.fx.GraphModule) -> ExportedProgram:
    """Wrap the graph as it is. Tracing it again with `torch.export` would take as long as all else."""
    graph = module.graph
    graph.eliminate_dead_code()
    placeholders = list(graph.find_nodes(op="placeholder"))
    inputs = [specs.InputSpec(specs.InputKind.USER_INPUT, specs.TensorArgument(n.name), None) for n in placeholders]
    constants = {}
    for index, node in enumerate(graph.find_nodes(op="get_attr")):
        name = f"constant_{index}"
        constants[name] = getattr(module, str(node.target))
        with graph.inserting_before(placeholders[0]):
            lifted = graph.placeholder(name)
        lifted.meta["val"] = placeholders[0].meta["val"].fake_mode.from_tensor(constants[name], static_shapes=True)
        node.replace_all_uses_with(lifted)
        graph.erase_node(node)
        inputs.insert(index, specs.InputSpec(specs.InputKind.CONSTANT_TENSOR, specs.TensorArgument(lifted.name), name))
    results: Any = graph.output_node().args[0]
    outputs = [specs.OutputSpec(specs.OutputKind.USER_OUTPUT, specs.TensorArgument(n.name), None) for n in results]
    structure = _private.pytree.tree_structure
    call = ModuleCallSignature([], [], structure(((0,) * len(placeholders), {})), structure((0,) * len(outputs)))
    graph.set_codegen(torch.fx.graph.CodeGen())
    return ExportedProgram(
        root={},
        graph=graph,
        graph_signature=specs.ExportGraphSignature(inputs, outputs),
        state_dict={},
        range_constraints={},
        module_call_graph=[ModuleCallEntry("", call)],
        constants=constants,
        verifiers=[_private.TrainingIRVerifier],
    )


def _name_axes(graph: ir.Graph, inputs: Sequence[Input]) -> None:
    """Put the user's names for dynamic axes in the place of the tracer's."""
    names = {}
    for item, value in zip(inputs, graph.inputs, strict=False):
        assert value.shape is not None
        own = {axis: item.axis_name(axis) for axis in item.dynamic if not isinstance(value.shape[axis], int)}
        names.update({str(value.shape[axis]): name for axis, name in own.items()})
        value.shape = ir.Shape([own.get(axis, size) for axis, size in enumerate(value.shape)])
    for node in graph:
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])


def _before_copies(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type == "Identity" and node.inputs[0] is not None:
        value = node.inputs[0]
    return value
