"""The tools that the other tests measure with must themselves be right, and able to fail."""

import math

import pytest
import torch
from torch.nn import functional

from tests.operators import formulas
from tests.operators.case import Draw
from tests.operators.cases import TYPICAL
from tests.support.accuracy import Expected, assert_same_bits, ulp
from tests.support.philox import philox


# From Random123's kat_vectors.
@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_published_answers(counter, key, answer):
    assert philox(counter, key).tolist() == answer


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_the_rule_rejects_zeros_a_stray_nan_and_a_wrong_scale(case, dtype):
    for expected in case.trial(dtype).expected.values():
        right = expected.exact.to(expected.dtype).contiguous()
        expected.check(right)
        with_nan, with_infinity = right.clone(), right.clone()
        with_nan.view(-1)[-1], with_infinity.view(-1)[0] = math.nan, math.inf
        scaled = right * (1.001 if dtype == torch.float32 else 1.25)
        for wrong in (torch.zeros_like(right), with_nan, with_infinity, scaled, right[None], right.double()):
            with pytest.raises(AssertionError):
                expected.check(wrong)


def test_the_rule_wants_a_nan_where_the_formula_has_one():
    exact = torch.tensor([1, math.nan], dtype=torch.float64)
    expected = Expected.by_rule(exact, exact.float(), exact)
    assert expected.bound == 20 * 2**-23
    expected.check(exact.float())
    with pytest.raises(AssertionError):
        expected.check(torch.ones(2))


@pytest.mark.parametrize("value", [0.0, 1e-7, 0.75, 1.0, 300.0])
def test_an_ulp_is_the_step_to_the_next_number(value, dtype):
    number = torch.tensor(value, dtype=dtype)
    assert ulp(float(number), dtype) == float(number.nextafter(number + 100)) - float(number)


@pytest.mark.parametrize("other", [-0.0, 1e-45, math.nan])
def test_bits_tell_the_nearest_numbers_apart(other):
    with pytest.raises(AssertionError):
        assert_same_bits(torch.tensor([other]), torch.zeros(1))


def test_the_formulas_agree_with_pytorch_where_it_has_the_function():
    draw = Draw(torch.float64)
    heads = draw.normal(2, 4, 9, 8), draw.normal(2, 2, 11, 8), draw.normal(2, 2, 11, 5)
    for options in ({"is_causal": True}, {"attn_mask": draw.visible(9, 11)}, {"attn_mask": draw.normal(4, 1, 11)}):
        theirs = functional.scaled_dot_product_attention(*heads, enable_gqa=True, **options)
        torch.testing.assert_close(formulas.attention(*heads, **options), theirs)
    input, target = draw.normal(3, 7), draw.normal(3, 7).exp()
    for options in ({"reduction": "batchmean"}, {"reduction": "none", "log_target": True}):
        theirs = functional.kl_div(input, target, **options)
        torch.testing.assert_close(formulas.kl_div(input, target, **options), theirs)
