"""The loss in evaluation mode, as a second forward pass beside a training step's."""

from __future__ import annotations

import onnx_ir as ir

from ortops.export._training.translation import Passes

_PREFIX = "ortops/evaluation/"


def join(step: Passes, evaluation: Passes) -> ir.Value:
    """Move the nodes of `evaluation` into `step`, where they read the same inputs and weights. Returns their loss."""
    source, target = evaluation.model.graph, step.model.graph
    loss = evaluation.g.Identity(evaluation.loss)
    source.extend(evaluation.g.nodes)
    source.outputs.clear()
    for name, value in evaluation.inputs.items():
        value.replace_all_uses_with(step.inputs[name])
    for name in list(source.initializers):
        value = source.initializers.pop(name)
        value.name = _PREFIX + name
        target.register_initializer(value)
    nodes = list(source)
    source.remove(nodes)
    for node in nodes:
        node.name = f"{_PREFIX}{node.name}"
        for value in node.outputs:
            value.name = value.name and _PREFIX + value.name
    target.extend(nodes)
    step.model.functions.update(evaluation.model.functions)
    step.model.opset_imports.update(evaluation.model.opset_imports)
    return loss
