"""The accuracy rule that every operator keeps, and equality of bits."""

import math
from dataclasses import dataclass

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def ulp(value, dtype):
    """The spacing of `dtype` at `value`."""
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** math.floor(math.log2(max(value, info.smallest_normal)))


def _largest(values):
    """The largest finite magnitude."""
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


@dataclass(frozen=True)
class Expected:
    """A float64 result and how far from it another may be, outside the `exempt` places."""

    exact: torch.Tensor
    dtype: torch.dtype
    bound: float
    exempt: torch.Tensor | bool = False

    @classmethod
    def by_rule(cls, exact, plain, terms, exempt=False):
        """Twice the error of `plain`, 4 ulp of its type at the largest value, and 16 float32 ulp at the largest term.

        `plain` is the formula in the type under test. `terms` are the sums of absolute terms before cancellation.
        """
        plain_error = _largest((plain.double() - exact).masked_fill_(torch.as_tensor(exempt), 0))
        bound = 2 * plain_error + 4 * ulp(_largest(exact), plain.dtype) + 16 * ulp(_largest(terms), torch.float32)
        return cls(exact, plain.dtype, bound, exempt)

    def check(self, actual, label="result"):
        assert actual.shape == self.exact.shape, f"{label}: shape {actual.shape}, expected {self.exact.shape}"
        assert actual.dtype == self.dtype, f"{label}: {actual.dtype}, expected {self.dtype}"
        actual = actual.detach().double()
        error = (actual - self.exact).abs()
        right = (error <= self.bound) | (actual == self.exact) | (actual.isnan() & self.exact.isnan())
        wrong = ~(right | (actual.isfinite() & self.exempt))
        if wrong.any():
            worst = error.nan_to_num(math.inf).masked_fill(~wrong, -1).argmax()
            at = tuple(int(index) for index in torch.unravel_index(worst, error.shape))
            raise AssertionError(
                f"{label}: {int(wrong.sum())} of {wrong.numel()} are wrong. The worst, at {at}, is {actual[at]:.9g} "
                f"for {self.exact[at]:.9g}: off by {error[at]:.3g}, where {self.bound:.3g} is allowed"
            )


def assert_same_bits(actual, expected, label="result"):
    """For two tensors, or two dictionaries of them. Any NaN counts as the same as any other."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same_bits(actual[name], expected[name], f"{label}: {name}")
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    differs = (actual != expected) | (actual.signbit() != expected.signbit())
    differs &= ~(actual.isnan() & expected.isnan())
    assert not differs.any(), f"{label}: {int(differs.sum())} of {differs.numel()} differ, first {differs.nonzero()[0]}"
