"""`gradients` and `training_step`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx_ir.passes import common as ir_passes
from torch import nn

from ortops._files import to_proto
from ortops._operators.bodies import attach_bodies
from ortops._session import InferenceSession
from ortops._training import layout
from ortops.export._output import Destination, check_destination, check_opset, write
from ortops.export._training import evaluation, repeatable
from ortops.export._training.inputs import Arguments
from ortops.export._training.optimizers import check_optimizer
from ortops.export._training.tracing import trace
from ortops.export._training.translation import Passes, translate
from ortops.export._training.updating import Recipe, State, write_update
from ortops.export._training.weights import Weight, initialize, weights_of

_LARGEST_FOLDED = 8192  # elements of a weight on which the exporter's optimizer still computes
_ABOUT_ARGUMENTS = ("kwargs", "input_names", "dynamic_shapes", "dynamic_axes")
_FOR_THE_EXPORTER = ("opset_version", "custom_translation_table", "verbose", "report", "artifacts_dir")


def gradients(model: nn.Module, args: Any, f: Destination, *, wrt: Sequence[str] | None = None, **kwargs: Any) -> None:
    """Write a graph whose outputs are `model`'s "loss", and "<name>.grad" for each name in `wrt`.

    `wrt` lists parameters and inputs; the default is every parameter that requires a gradient. The model is taken in
    the mode that it is in, and left unchanged. docs/training.md lists the options.
    """
    stay_inputs = bool(kwargs.pop("keep_initializers_as_inputs", False))
    arguments, weights = _prepare(model, args, f, kwargs)
    sources = _sources(wrt, arguments, weights)
    passes = _both_passes(model, arguments, weights, list(dict.fromkeys(sources.values())), kwargs)
    g, outputs = passes.g, {}
    for name, source in sources.items():
        like = passes.inputs[source]
        result = passes.gradients.get(source) or g.cast_like(g.ConstantOfShape(g.Shape(like)), like)
        outputs[f"{name}.grad"] = result, like
    _finish(passes, outputs)
    for weight in weights:
        value = passes.inputs[weight.name]
        if value.uses():
            initialize(passes.model.graph, value, weight.tensor, stays_input=stay_inputs)
        else:
            passes.model.graph.inputs.remove(value)
    write(passes.model, f, external_data=kwargs.get("external_data", False))


def training_step(
    model: nn.Module,
    args: Any,
    f: Destination,
    *,
    optimizer: torch.optim.Optimizer,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    **kwargs: Any,
) -> None:
    """Write a graph that takes one step of `optimizer` on `model`'s loss, for `ortops.Trainer` to run.

    `optimizer` is a `torch.optim.SGD`, `Adam` or `AdamW`, and training goes on from its state. A step takes the mean
    gradient of `accumulate` batches, clipped to `max_grad_norm` as by `clip_grad_norm_`. The model is taken in the mode
    that it is in. Both are left unchanged. docs/training.md lists the options.
    """
    check_optimizer(optimizer)
    recipe = Recipe(optimizer, max_grad_norm, accumulate)
    arguments, weights = _prepare(model, args, f, kwargs)
    trained = _trained(optimizer, weights)
    passes = _both_passes(model, arguments, weights, [weight.name for weight in trained], kwargs)
    graph, state = passes.model.graph, State(passes)
    batches = state.counter(layout.BATCHES)
    with torch.random.fork_rng(devices=[]):
        key = passes.g.Add(state.add(layout.SEED, torch.randint(2**62, ())), batches)
    repeatable.draw_from(graph, key)
    updated = write_update(passes, state, recipe, trained)
    outputs = {layout.following(name): (value, passes.inputs[name]) for name, value in state.following.items()}

    why_no_evaluation = ""
    try:
        evaluating = _evaluation_pass(model, arguments, weights, key, kwargs)
    except Exception as error:  # Some models have a loss in training mode only, and they still train.
        why_no_evaluation = f"the model could not be exported in evaluation mode: {error}"
    else:
        loss = passes.loss if evaluating is None else evaluation.join(passes, evaluating)
        outputs[layout.EVALUATION_LOSS] = loss, (evaluating or passes).loss

    _finish(passes, outputs)
    for name, tensor in ({weight.name: weight.tensor for weight in weights} | state.first).items():
        stays_input = name in state.following or name == layout.LEARNING_RATES
        initialize(graph, passes.inputs[name], tensor, stays_input=stays_input)
    saved = model.state_dict(keep_vars=True)
    keys = {name: weight.name for weight in weights for name in weight.names if name in saved}
    arrays = {name: _content(passes.inputs[name]) for name in keys.values()}
    header = layout.Header(
        layout.FORMAT,
        weights=keys,
        fingerprints={name: layout.fingerprint(array) for name, array in arrays.items()},
        row_fingerprints={
            name: layout.row_fingerprints(array)
            for name, array in arrays.items()
            if name in state.following and 1 < array.size <= _LARGEST_FOLDED
        },
        accumulate=int(accumulate),
        updated=updated if accumulate > 1 else (),
        why_no_evaluation=why_no_evaluation,
    )
    layout.seal(passes.model, header)
    write(passes.model, f, external_data=kwargs.get("external_data", False))


def _evaluation_pass(
    model: nn.Module, arguments: Arguments, weights: Sequence[Weight], key: ir.Value, options: Mapping[str, Any]
) -> Passes | None:
    """None if the model is in evaluation mode already, so that the step's own loss serves."""
    if not any(module.training for module in model.modules()):
        return None
    passes = _both_passes(model, arguments, weights, (), options)
    passes.model.graph.outputs.append(passes.loss)
    _check_loads(passes.model)
    repeatable.draw_from(passes.model.graph, key)
    return passes


def _content(value: ir.Value) -> NDArray[Any]:
    assert value.const_value is not None
    return value.const_value.numpy()


def _prepare(model: nn.Module, args: Any, f: Destination, options: Mapping[str, Any]) -> tuple[Arguments, list[Weight]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    known = (*_ABOUT_ARGUMENTS, *_FOR_THE_EXPORTER, "external_data")
    if unknown := [name for name, value in options.items() if name not in known and (name, value) != ("dynamo", True)]:
        raise TypeError(f"expected options among {', '.join(known)}, got {', '.join(unknown)}")
    check_destination(f)
    check_opset(options.get("opset_version"))
    arguments, weights = Arguments(model, args, **_chosen(options, _ABOUT_ARGUMENTS)), weights_of(model)
    names = Counter([layout.LOSS, *(item.name for item in arguments.inputs), *(n for w in weights for n in w.names)])
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"inputs, weights and the output 'loss' need different names, got {repeated} twice")
    return arguments, weights


def _chosen(options: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _sources(wrt: Sequence[str] | None, arguments: Arguments, weights: Sequence[Weight]) -> dict[str, str]:
    """For each name in `wrt`, the graph input that it means: tied parameters have several names."""
    if wrt is None:
        wrt = [weight.name for weight in weights if weight.is_parameter and weight.tensor.requires_grad]
    known = {item.name: (item.name, item.example) for item in arguments.inputs}
    known |= {name: (weight.name, weight.tensor) for weight in weights for name in weight.names}
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    if not names:
        raise ValueError("wrt: expected at least one name, or by default a parameter that requires a gradient")
    for name in names:
        if name not in known:
            inputs = [item.name for item in arguments.inputs]
            raise ValueError(f"wrt: expected a name from named_parameters() or one of {inputs}, got {name!r}")
        if not known[name][1].is_floating_point():
            raise TypeError(f"wrt: {name!r} is {known[name][1].dtype}, which has no gradient")
    return {name: known[name][0] for name in names}


def _trained(optimizer: torch.optim.Optimizer, weights: Sequence[Weight]) -> dict[Weight, int]:
    """Each parameter to train, with the number of its group."""
    by_identity = {id(weight.tensor): weight for weight in weights}
    trained = {}
    for index, group in enumerate(optimizer.param_groups):
        for tensor in group["params"]:
            if id(tensor) not in by_identity:
                raise ValueError(
                    f"optimizer: group {index} has a tensor of shape {list(tensor.shape)} that is not in the model"
                )
            if tensor.requires_grad:
                trained[by_identity[id(tensor)]] = index
    for weight in trained:
        if weight.tensor.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{weight.name!r}: expected float32 or float64 to train, got {weight.tensor.dtype}")
    if not trained:
        raise ValueError("optimizer: none of its parameters requires a gradient")
    return trained


def _both_passes(
    model: nn.Module, arguments: Arguments, weights: Sequence[Weight], wrt: Sequence[str], options: Mapping[str, Any]
) -> Passes:
    traced = trace(model, arguments, weights, wrt)
    passes = translate(traced, arguments.inputs, weights, _chosen(options, _FOR_THE_EXPORTER))
    repeatable.scatter_in_order(passes.model.graph)
    return passes


def _finish(passes: Passes, outputs: Mapping[str, tuple[ir.Value, ir.Value]]) -> None:
    """Give the graph the loss and `outputs`, each a result and a value of its type and shape, and see that it loads."""
    model, graph = passes.model, passes.model.graph
    for name, (result, like) in {layout.LOSS: (passes.loss, passes.loss), **outputs}.items():
        # An `Identity` copies, so it is only for a value that has another name to keep.
        output = passes.g.Identity(result) if result.producer() is None or result.is_graph_output() else result
        output.name, output.type, output.shape = name, like.type, like.shape
        graph.outputs.append(output)
    graph.extend(passes.g.nodes)
    graph.sort()
    ir_passes.RemoveUnusedNodesPass()(model)
    ir_passes.ClearMetadataAndDocStringPass()(model)
    ir_passes.NameFixPass()(model)
    attach_bodies(model)
    _check_loads(model)


def _check_loads(model: ir.Model) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        InferenceSession(to_proto(model).SerializeToString(), options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise NotImplementedError(f"ONNX Runtime cannot run this model's passes in their types: {error}") from error
