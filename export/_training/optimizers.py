"""The updates of `torch.optim.SGD`, `Adam` and `AdamW`, in standard ONNX.

Each node is one pass over memory as large as the model, so scalars are multiplied with one another first, and Adam's
moments are kept divided by `1 - beta`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ortops._operators.builder import Builder
from ortops.torch import _private

# Takes the name of an optimizer's tensor, its first value (None for zeros), and the rule for its next value, which
# it returns.
Carry = Callable[[str, Tensor | None, Callable[[ir.Value], ir.Value]], ir.Value]

# These choose among PyTorch's implementations of the same formula.
_NO_EFFECT = {"foreach", "fused", "capturable"}
_SHARED = {"lr", "weight_decay", "maximize", *_NO_EFFECT}
_ADAM = {"betas", "eps", "amsgrad", "decoupled_weight_decay", *_SHARED}
_OPTIONS = {
    torch.optim.SGD: {"momentum", "dampening", "nesterov", *_SHARED},
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
}


def check_optimizer(optimizer: Any) -> None:
    # A subclass may step differently.
    if type(optimizer) not in _OPTIONS:
        raise TypeError(f"optimizer: expected torch.optim.SGD, Adam or AdamW, got {type(optimizer).__name__}")
    if _private.has_step_hooks(optimizer):
        raise NotImplementedError("optimizer: step hooks are not supported")
    for group in optimizer.param_groups:
        for name in sorted(optimizer.defaults.keys() - _OPTIONS[type(optimizer)]):
            if group.get(name):
                raise NotImplementedError(f"optimizer: the option {name}={group[name]!r} is not supported")


class Group:
    """Writes the updates of one parameter group. `rate` and `steps`, the number taken so far, are float64 scalars."""

    def __init__(self, g: Builder, options: Mapping[str, Any], rate: ir.Value, steps: ir.Value) -> None:
        self._g, self._options, self._rate, self._steps = g, options, rate, steps
        self._adam_factors = functools.cache(self._compute_adam_factors)

    def update(self, parameter: ir.Value, gradient: ir.Value, state: Mapping[str, Any], carry: Carry) -> ir.Value:
        """The parameter's next value. `state` is what the optimizer has gathered for it in PyTorch, if anything."""
        g, options = self._g, self._options

        def scalar(number: float | ir.Value) -> ir.Value:
            return g.Cast(number if isinstance(number, ir.Value) else self._double(number), to=parameter.dtype)

        if options["maximize"]:
            gradient = g.Neg(gradient)
        if (decay := options["weight_decay"]) and options.get("decoupled_weight_decay"):
            kept = g.Mul(parameter, scalar(g.Sub(self._double(1), g.Mul(self._rate, self._double(decay)))))
        else:
            kept, gradient = parameter, g.Add(gradient, g.Mul(parameter, scalar(decay))) if decay else gradient
        rule = self._adam if "betas" in options else self._sgd
        direction, size = rule(gradient, state, carry, scalar)
        return g.Sub(kept, g.Mul(direction, scalar(size)))

    def _sgd(
        self, gradient: ir.Value, state: Mapping[str, Any], carry: Carry, scalar: Callable[..., ir.Value]
    ) -> tuple[ir.Value, ir.Value]:
        g, momentum, dampening = self._g, self._options["momentum"], self._options["dampening"]
        if not momentum:
            return gradient, self._rate
        first, added = state.get("momentum_buffer"), gradient
        if dampening:  # which spares the gradient that starts the buffer
            share = self._double(1 - dampening)
            share = g.Where(g.Less(self._steps, self._double(1)), self._double(1), share) if first is None else share
            added = g.Mul(gradient, scalar(share))
        velocity = carry("momentum", first, lambda old: g.Add(g.Mul(old, scalar(momentum)), added))
        return g.Add(gradient, g.Mul(velocity, scalar(momentum))) if self._options["nesterov"] else velocity, self._rate

    def _adam(
        self, gradient: ir.Value, state: Mapping[str, Any], carry: Carry, scalar: Callable[..., ir.Value]
    ) -> tuple[ir.Value, ir.Value]:
        g = self._g
        beta1, beta2 = map(float, self._options["betas"])

        def first(name: str, beta: float) -> Tensor | None:
            return state[name] / (1 - beta) if name in state else None

        total = carry("sum", first("exp_avg", beta1), lambda old: g.Add(g.Mul(old, scalar(beta1)), gradient))
        squares = carry(
            "sum_of_squares",
            first("exp_avg_sq", beta2),
            lambda old: g.Add(g.Mul(old, scalar(beta2)), g.Mul(gradient, gradient)),
        )
        if self._options["amsgrad"]:
            squares = carry("largest_sum_of_squares", first("max_exp_avg_sq", beta2), functools.partial(g.Max, squares))
        epsilon, size = self._adam_factors(float(state.get("step", 0)))
        return g.Div(total, g.Add(g.Sqrt(squares), scalar(epsilon))), size

    def _compute_adam_factors(self, earlier_steps: float) -> tuple[ir.Value, ir.Value]:
        """Epsilon and the step size, with both bias corrections and the moments' scales folded in."""
        g = self._g
        count = g.Add(self._steps, self._double(earlier_steps + 1))
        mean_weight, square_weight = (
            g.Div(self._double(1 - float(beta)), g.Sub(self._double(1), g.Pow(self._double(beta), count)))
            for beta in self._options["betas"]
        )
        root = g.Sqrt(square_weight)
        return g.Div(self._double(self._options["eps"]), root), g.Div(g.Mul(self._rate, mean_weight), root)

    def _double(self, number: Any) -> ir.Value:
        return self._g.constant(np.array(float(number), np.float64))
