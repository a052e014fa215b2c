"""A test case: seeded arguments for one function of `ortops.torch`, and what it should give."""

import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

import ortops.torch
from tests.operators import formulas
from tests.support.accuracy import Expected


class Draw:
    """Seeded tensors. Floating ones have the type under test and require a gradient, unless told otherwise."""

    def __init__(self, dtype=torch.float32, seed=0):
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)

    def leaf(self, values, dtype=None):
        return values.detach().to(dtype or self.dtype).requires_grad_()

    def noise(self, *shape):
        """Normal, in float32 and without a gradient, to make other tensors from."""
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def normal(self, *shape, dtype=None):
        return self.leaf(self.noise(*shape), dtype)

    def visible(self, *shape, share=0.7):
        return self.uniform(*shape) < share

    def bias(self, visible, hidden=-math.inf, dtype=None):
        """A float mask: noise where `visible`, else `hidden`."""
        return self.leaf(self.noise(*visible.shape).masked_fill(~visible, hidden), dtype)


def learned(arguments):
    return {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}


def in_float64(arguments):
    return {
        name: value.detach().double().requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor) and value.is_floating_point()
        else value
        for name, value in arguments.items()
    }


def evaluate(function, arguments, grad):
    """The output, and the gradient of each argument that requires one, by name."""
    output, inputs = function(**arguments), learned(arguments)
    if not output.requires_grad:
        return {"output": output}
    gradients = torch.autograd.grad(output, list(inputs.values()), grad.to(output.dtype))
    return {"output": output.detach(), **dict(zip(inputs, gradients, strict=True))}


def expectations(name, arguments, grad):
    """What `evaluate` should give for the function of this name, by the accuracy rule."""
    formula, doubles = getattr(formulas, name), in_float64(arguments)
    exact, plain = evaluate(formula, doubles, grad), evaluate(formula, arguments, grad)
    terms = evaluate(functools.partial(formula, terms=True), doubles, grad.abs())
    exempt = {"sampling_locations": formulas.near_a_cell_edge(**arguments)} if "sampling_locations" in exact else {}
    return {key: Expected.by_rule(exact[key], plain[key], terms[key], exempt.get(key, False)) for key in exact}


def check(results, expected):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        expected[name].check(result, name)


class Trial:
    """One call, with an incoming gradient."""

    def __init__(self, name, arguments, grad=None):
        self.name, self.arguments, self.function = name, arguments, getattr(ortops.torch, name)
        if grad is None:
            with torch.no_grad():
                like = getattr(formulas, name)(**arguments)
            # A mean divides its gradient, which must stay in float16's normal range.
            grad = (Draw(seed=1).noise(*like.shape) if like.dim() else torch.tensor(48.0)).to(like.dtype)
        self.grad = grad

    @functools.cached_property
    def expected(self):
        return expectations(self.name, self.arguments, self.grad)

    def run(self, function=None):
        return evaluate(function or self.function, self.arguments, self.grad)

    def check(self, function=None):
        expected = self.expected
        check(self.run(function), expected)

    def check_forward(self):
        expected = self.expected["output"]
        with torch.no_grad():
            expected.check(self.function(**self.arguments), "output")


@dataclass(frozen=True)
class Case:
    function: str
    label: str
    arguments: Callable[[Draw], dict]

    def __str__(self):
        return f"{self.function}-{self.label}"

    def trial(self, dtype=torch.float32):
        return _trial(self, dtype)


@functools.lru_cache(maxsize=3)
def _trial(case, dtype):
    return Trial(case.function, case.arguments(Draw(dtype, zlib.crc32(str(case).encode()))))


def cases(function, build, table):
    """A case for each row of `table`: keywords for `build`, which takes a `Draw` first and returns the arguments.

    A keyword may itself be a function of the `Draw`.
    """

    def arguments(row, draw):
        return build(draw, **{name: value(draw) if callable(value) else value for name, value in row.items()})

    return [Case(function, label, functools.partial(arguments, row)) for label, row in table.items()]
