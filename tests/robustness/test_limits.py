"""Each limit that docs/numerics.md states. One step past it is refused before any work or allocation.

The large tensors are one number, expanded. To compute on them would use up the child's memory or its time.
"""

import inspect
import re

import pytest
import torch

import ortops.torch
from tests.operators.case import Draw, Trial
from tests.robustness.child import in_confined_child

_FLOAT32 = torch.finfo(torch.float32)


def _ones(*shape):
    return torch.ones(()).expand(shape)


def _attend(query, key, value):
    return ortops.torch.attention(_ones(*query), _ones(*key), _ones(*value))


def _sample(height, width, channels=1):
    """The first pixel of one level."""
    value, locations = _ones(1, height * width, 1, channels), torch.zeros(1, 1, 1, 1, 1, 2)
    weights = _ones(1, 1, 1, 1, 1)
    return ortops.torch.deformable_attention(value, [(height, width)], None, locations, weights, mode="discrete")


def _distil(temperature):
    return ortops.torch.kl_div_logits(torch.zeros(2, 3), torch.zeros(2, 3), temperature=temperature)


_AXES = "axes shorter than 2^31"
_PAST_A_LIMIT = {
    "elements": (lambda: ortops.torch.kl_div(_ones(2**32, 1), _ones(1, 2**31)), "below 2^63"),
    "bytes": (lambda: ortops.torch.dropout(_ones(2**61)), "below 2^63"),
    "mask bits": (lambda: ortops.torch.dropout_mask([2**32, 2**31], 0.5, 1), "fewer than 2^63 elements"),
    "batch": (lambda: _attend(*[(2**31, 1, 1, 1)] * 3), _AXES),
    "heads": (lambda: _attend((2**31, 1, 1), (1, 1), (1, 1)), _AXES),
    "queries": (lambda: _attend((2**31, 1), (1, 1), (1, 1)), _AXES),
    "keys": (lambda: _attend((1, 1), (2**31, 1), (2**31, 1)), _AXES),
    "width": (lambda: _attend((1, 2**31), (1, 2**31), (1, 1)), _AXES),
    "value width": (lambda: _attend((1, 1), (1, 1), (1, 2**31)), _AXES),
    "pixels": (lambda: _sample(2**16, 2**15), "fewer than 2^31 pixels"),
    "channels": (lambda: _sample(1, 1, 2**24 + 1), "at most 2^24 channels"),
    "level height": (lambda: _sample(2**24 + 1, 1), "from 0 to 2^24"),
    "level width": (lambda: _sample(1, 2**24 + 1), "from 0 to 2^24"),
    "low seed": (lambda: ortops.torch.dropout(_ones(1), seed=-(2**63) - 1), "64 bits"),
    "high offset": (lambda: ortops.torch.dropout(_ones(1), offset=2**64), "64 bits"),
    "low temperature": (lambda: _distil(_FLOAT32.smallest_normal / 2), "positive finite"),
    "high temperature": (lambda: _distil(_FLOAT32.max * 2), "positive finite"),
}
_AT_A_LIMIT = {
    "pixels": (lambda: _sample(2**24, 127), 1),
    "level width": (lambda: _sample(1, 2**24), 1),
    "channels": (lambda: _sample(1, 1, 2**24), 1),
    "low temperature": (lambda: _distil(_FLOAT32.smallest_normal), 0),
    "high temperature": (lambda: _distil(_FLOAT32.max), 0),
}


@pytest.mark.parametrize("limit", _PAST_A_LIMIT)
def test_past_a_limit_the_refusal_is_quick_and_names_it(limit):
    call, message = _PAST_A_LIMIT[limit]

    def run():
        with pytest.raises(ValueError, match=re.escape(message)):
            call()

    in_confined_child(run, spare_bytes=2**26, processor_seconds=5)


@pytest.mark.parametrize("limit", _AT_A_LIMIT)
def test_at_a_limit_the_result_is_right(limit):
    call, expected = _AT_A_LIMIT[limit]

    def run():
        assert call().unique_consecutive().tolist() == [expected]

    in_confined_child(run)


@pytest.mark.parametrize("function", ["softmax_dropout", "kl_div", "kl_div_logits"])
def test_the_rank_has_no_limit(function, front_end):
    draw, between = Draw(), [1] * 20
    first, second = draw.normal(2, *between, 3, *between, 5), draw.leaf(draw.uniform(3, *between, 5))
    names = inspect.getfullargspec(getattr(ortops.torch, function)).args
    trial = Trial(function, dict(zip(names, (first, second), strict=True)))
    with front_end():
        trial.check()
