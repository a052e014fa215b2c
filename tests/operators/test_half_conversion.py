"""Every half number in, and every rounding decision out, on each instruction set."""

import math

import pytest
import torch

import ortops.torch
from tests.support.nodes import run_node

pytestmark = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


def _every(half):
    return torch.arange(-(2**15), 2**15).short().view(half)


def _flushed(values):
    """The kernels take float32's subnormals, which bfloat16 shares, for zero."""
    return values.masked_fill(values.float().abs() < torch.finfo(torch.float32).smallest_normal, 0)


def _assert_equal(actual, expected):
    torch.testing.assert_close(actual.flatten(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 64])
def test_every_number_is_read_exactly(half, width, isa):
    # With one key, attention's output before rounding is the value.
    value = _every(half).view(-1, 1, 1, width)
    zeros = torch.zeros(len(value), 1, 1, 1, dtype=half)
    output, _, _, unrounded = run_node("Attention", {"query": zeros, "key": zeros, "value": value}, wanted=0b1111)
    _assert_equal(unrounded, _flushed(_every(half)).float())
    _assert_equal(output, _flushed(_every(half)))


@pytest.mark.parametrize("step", [1, 2], ids=["adjacent", "strided"])
def test_every_number_passes_through_a_row_operator(half, step, isa):
    input = _every(half).repeat_interleave(step)[::step]
    output = ortops.torch.dropout(input, 0.0, mask=torch.full((2**13,), 255, dtype=torch.uint8))
    _assert_equal(output, _flushed(input))


def test_results_round_to_nearest_even(half, isa):
    numbers = _every(half).float()
    numbers = numbers[numbers.isfinite()].double().unique()
    beyond = 2 * numbers[-1:] - numbers[-2:-1]
    numbers = torch.cat([-beyond, numbers, beyond])
    ties = ((numbers[1:] + numbers[:-1]) / 2).float()
    far = torch.tensor([math.inf, -math.inf, math.nan, 3.4e38, -3.4e38, 1e5, 1e-30])
    odd_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    wide = _flushed(torch.cat([ties, ties.nextafter(far[0]), ties.nextafter(far[1]), far, odd_nans]))
    # A value of one, sampled with a float32 weight, is that weight rounded.
    weights = wide.view(1, -1, 1, 1, 1)
    one, locations = torch.ones(1, 1, 1, 1, dtype=half), torch.zeros(*weights.shape, 2)
    output = ortops.torch.deformable_attention(one, [(1, 1)], None, locations, weights, mode="discrete")
    _assert_equal(output, wide.to(half))
