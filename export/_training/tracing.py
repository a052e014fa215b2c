"""One PyTorch graph for a model's forward and backward pass.

The model runs on fake tensors under real autograd, so custom `autograd.Function`s, hooks, `no_grad` regions and
checkpointing all mean what they mean in eager mode. `torch.export` would lose them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
    is_concrete_int,
)

from ortops.export._training.decompositions import decompositions
from ortops.export._training.inputs import Arguments, Input
from ortops.export._training.substitutes import substituted
from ortops.export._training.weights import Weight
from ortops.export._undisturbed import plain_tensors, undisturbed
from ortops.torch import _private


@dataclass
class Trace:
    """`module` takes the inputs and then the weights. It returns the loss, a gradient for each of `differentiated`,
    and the value after the pass of each of `carried`."""

    module: torch.fx.GraphModule
    differentiated: list[str]
    carried: list[str]


def trace(model: nn.Module, arguments: Arguments, weights: Sequence[Weight], wrt: Sequence[str]) -> Trace:
    """A name in `wrt` that the loss does not depend on is left out of `differentiated`.

    With no `wrt`, this traces the loss alone, in evaluation mode.
    """
    names = [item.name for item in arguments.inputs] + [weight.name for weight in weights]
    carried = [weight for weight in weights if weight.name not in wrt]
    writable = {item.name for item in arguments.inputs} | {weight.name for weight in carried}
    differentiated: list[str] = []
    plain = [(name, tensor, _private.version_of(tensor)) for name, tensor in plain_tensors(model).items()]

    def both_passes(*tensors: Tensor) -> list[Tensor]:
        leaves = dict(zip(names, tensors, strict=True))
        # The model may write to these, and a graph may not write to its inputs.
        seen = {name: leaf.clone() if name in writable else leaf for name, leaf in leaves.items()}
        for weight in weights:
            for table, key in weight.slots:
                table[key] = seen[weight.name]
        args, kwargs = arguments.with_tensors([seen[item.name] for item in arguments.inputs])
        if not wrt:
            model.eval()  # only now, as a module's own `train` may write to its weights
        loss = _loss_of(model(*args, **kwargs))
        if changed := [name for name in wrt if _private.version_of(leaves[name])]:
            raise ValueError(f"the model changes {changed} in its forward pass, and they are also to be trained")
        if changed := [name for name, tensor, version in plain if _private.version_of(tensor) != version]:
            raise ValueError(f"the model changes {changed} in its forward pass; register them as buffers")
        if not wrt:
            return [loss]
        if not loss.requires_grad:
            raise ValueError("the loss does not depend on anything whose gradient is wanted")
        results = torch.autograd.grad(loss, [leaves[name] for name in wrt], allow_unused=True)
        found = {name: result for name, result in zip(wrt, results, strict=True) if result is not None}
        differentiated.extend(found)
        return [loss, *found.values(), *(_after_pass(weight) for weight in carried)]

    mode = _private.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with torch.inference_mode(False), torch.enable_grad():
        fakes = [_fake(mode, item.example, item.dynamic) for item in arguments.inputs]
        fakes += [_fake(mode, weight.tensor, {}) for weight in weights]
        for name, fake in zip(names, fakes, strict=True):
            fake.requires_grad_(name in wrt)
        try:
            with undisturbed(model), _private.compiling_state(), mode:
                module = make_fx(substituted()(both_passes), decompositions())(*fakes)
        except GuardOnDataDependentSymNode as error:
            raise NotImplementedError(
                "the model's control flow depends on a tensor's values, which one graph cannot follow; "
                "the traceback above shows where"
            ) from error
    for item, fake in zip(arguments.inputs, fakes, strict=False):
        _check_still_dynamic(item, fake)
    _check_no_weight_is_constant(module, weights)
    return Trace(module, differentiated, [weight.name for weight in carried] if wrt else [])


def _fake(mode: Any, example: Tensor, dynamic: dict[int, Any]) -> Tensor:
    # PyTorch treats sizes 0 and 1 as special cases. A fake has no content, so it can be larger than its example.
    shape = [max(size, 2) if axis in dynamic else size for axis, size in enumerate(example.shape)]
    kinds = [DimDynamic.DYNAMIC if axis in dynamic else DimDynamic.STATIC for axis in range(len(shape))]
    context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
    fake: Tensor = mode.from_tensor(torch.empty(shape, dtype=example.dtype, device="cpu"), symbolic_context=context)
    return fake


def _loss_of(result: Any) -> Tensor:
    """The result itself, or its `loss`, as an attribute or an entry."""
    if not isinstance(result, Tensor):
        kind = type(result).__name__
        result = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        if not isinstance(result, Tensor):
            raise TypeError(
                f"the model's result: expected a scalar loss, got {kind} with no tensor named `loss`; "
                "a transformers model computes one when its inputs include `labels`"
            )
    if any(size != 1 for size in result.shape) or not result.is_floating_point():
        raise ValueError(
            f"the model's result: expected a scalar floating loss, got {result.dtype} of shape {list(result.shape)}"
        )
    return result.reshape(())


def _after_pass(weight: Weight) -> Tensor:
    table, key = weight.slots[0]
    result: Tensor = table[key]
    if result is None or result.shape != weight.tensor.shape or result.dtype != weight.tensor.dtype:
        raise ValueError(f"the model changes the shape or type of {weight.name!r} in its forward pass")
    return result.detach()


def _check_still_dynamic(item: Input, fake: Tensor) -> None:
    for axis, given in item.dynamic.items():
        if is_concrete_int(fake.shape[axis]) and given != Dim.AUTO:
            raise ValueError(
                f"axis {axis} of {item.name!r} is to be dynamic, but the model needs it to be {int(fake.shape[axis])}; "
                "use `x.shape[0]` for `len(x)`, and mark the axis in every input that has it"
            )


def _check_no_weight_is_constant(module: torch.fx.GraphModule, weights: Sequence[Weight]) -> None:
    constants = {id(getattr(module, str(node.target))) for node in module.graph.find_nodes(op="get_attr")}
    if hidden := [weight.name for weight in weights if id(weight.tensor) in constants]:
        raise ValueError(
            f"the model reads {hidden} through a reference of its own, such as a plain list, which tracing cannot "
            "follow; read them from their modules"
        )
