"""From the gradients of a batch to the next state: accumulation, clipping and the optimizer."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ortops._operators.builder import Builder
from ortops._training import layout
from ortops.export._training.optimizers import Group
from ortops.export._training.translation import Passes
from ortops.export._training.weights import Weight

_CLIPPING_EPSILON = 1e-6  # that of `clip_grad_norm_`


@dataclass(frozen=True)
class Recipe:
    optimizer: torch.optim.Optimizer
    max_grad_norm: float | None
    accumulate: int

    def __post_init__(self) -> None:
        norm, count = self.max_grad_norm, self.accumulate
        if isinstance(norm, bool) or not isinstance(norm, numbers.Real | None):
            raise TypeError(f"max_grad_norm: expected a number or None, got {type(norm).__name__}")
        if norm is not None and not norm > 0:
            raise ValueError(f"max_grad_norm: expected a positive number, or None for no clipping, got {norm}")
        if isinstance(count, bool) or not isinstance(count, numbers.Integral):
            raise TypeError(f"accumulate: expected an integer, got {type(count).__name__}")
        if count < 1:
            raise ValueError(f"accumulate: expected 1 or more batches for each update, got {count}")


class State:
    """The tensors that one step hands to the next."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self.first: dict[str, Tensor] = {}
        self.following = dict(passes.changed)

    def add(self, name: str, first: Tensor) -> ir.Value:
        self.first[name] = first
        return self._input(name, ir.tensor(first))

    def counter(self, name: str) -> ir.Value:
        count = self.add(name, torch.tensor(0))
        self.following[name] = self._passes.g.Add(count, 1)
        return count

    def gradient_sum(self, parameter: str) -> ir.Value:
        """The sum as it stands. The following one has this batch's gradient too."""
        name = layout.gradient_sum(parameter)
        total = self._input(name, self._passes.inputs[parameter])
        self.following[name] = self._passes.g.Add(total, self._passes.gradients[parameter])
        return total

    def carry(self, parameter: str, kind: str, first: Tensor | None, rule: Callable[[ir.Value], ir.Value]) -> ir.Value:
        name = layout.optimizer_tensor(parameter, kind)
        old = self._input(name, self._passes.inputs[parameter]) if first is None else self.add(name, first)
        self.following[name] = rule(old)
        return self.following[name]

    def _input(self, name: str, like: Any) -> ir.Value:
        self._passes.inputs[name] = ir.val(name, like.dtype, like.shape)
        self._passes.model.graph.inputs.append(self._passes.inputs[name])
        return self._passes.inputs[name]


def write_update(passes: Passes, state: State, recipe: Recipe, trained: Mapping[Weight, int]) -> list[str]:
    """Returns the state that the update changes. `trained` has the number of each parameter's group."""
    g, optimizer = passes.g, recipe.optimizer
    # As in PyTorch, a parameter without a gradient does not even decay.
    gradients = {weight: passes.gradients[weight.name] for weight in trained if weight.name in passes.gradients}
    if recipe.accumulate > 1:
        gradients = {weight: state.gradient_sum(weight.name) for weight in gradients}
    of_each_batch = set(state.following)
    factor = _factor(g, recipe, gradients)
    given_rates = torch.tensor([float(group["lr"]) for group in optimizer.param_groups], dtype=torch.float64)
    rates = state.add(layout.LEARNING_RATES, given_rates)
    count = g.Cast(state.counter(layout.STEPS), to=ir.DataType.DOUBLE)
    groups = [Group(g, options, g.Gather(rates, index), count) for index, options in enumerate(optimizer.param_groups)]
    for weight, gradient in gradients.items():
        parameter = passes.inputs[weight.name]
        scaled = gradient if factor is None else g.Mul(gradient, g.cast_like(factor, parameter))
        gathered, carry = optimizer.state.get(weight.tensor, {}), functools.partial(state.carry, weight.name)
        state.following[weight.name] = groups[trained[weight]].update(parameter, scaled, gathered, carry)
    return [name for name in state.following if name not in of_each_batch]


def _factor(g: Builder, recipe: Recipe, sums: Mapping[Weight, ir.Value]) -> ir.Value | None:
    """The one float64 that takes the mean and clips it, so that both cost a single pass over memory."""
    share = _double(g, 1 / recipe.accumulate)
    if recipe.max_grad_norm in (None, math.inf):
        return share if recipe.accumulate > 1 else None
    squares = (_sum_of_squares(g, total, weight.tensor.dim()) for weight, total in sums.items())
    norm = g.Mul(g.Sqrt(g.Sum(*squares)), share)
    ratio = g.Div(_double(g, recipe.max_grad_norm), g.Add(norm, _double(g, _CLIPPING_EPSILON)))
    # Not `Min`, which need not pass a NaN on.
    return g.Mul(g.Where(g.Greater(ratio, _double(g, 1)), _double(g, 1), ratio), share)


def _sum_of_squares(g: Builder, tensor: ir.Value, rank: int) -> ir.Value:
    """Row by row, and then in float64: one float32 sum over an embedding table would lose digits and threads."""
    rows = g.ReduceSumSquare(tensor, list(range(1, rank))) if rank > 1 else g.Mul(tensor, tensor)
    return g.ReduceSum(g.Cast(rows, to=ir.DataType.DOUBLE), keepdims=0)


def _double(g: Builder, number: Any) -> ir.Value:
    return g.constant(np.array(float(number), np.float64))
