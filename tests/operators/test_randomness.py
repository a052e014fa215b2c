"""The dropout bits: Philox as specified, a fair share, and independence."""

import itertools
import math

import pytest
import torch

import ortops.torch
from ortops.torch import dropout, dropout_mask
from tests.operators.attention_cases import heads
from tests.operators.case import Draw, Trial
from tests.operators.cases import COUNTS, TASKS, activations, scores
from tests.support.accuracy import assert_same_bits
from tests.support.philox import kept, packed

_MANY = 2**20


def _bits(p=0.5, **randomness):
    return dropout(torch.ones(_MANY), p, **randomness) != 0


def _assert_share(bits, share):
    """Within five standard deviations."""
    assert abs(float(bits.double().mean()) - share) <= 5 * math.sqrt(share * (1 - share) / bits.numel())


def test_the_mask_is_philox_at_every_size(isa, front_end):
    for count in (*COUNTS, *TASKS, 8 * 32768 + 1):
        with front_end():
            mask = dropout_mask([count], 0.4, 11, 2)
        assert_same_bits(mask, packed(kept([count], 0.4, 11, 2)), f"{count} elements")


@pytest.mark.parametrize("seed", [0, 2**32 - 1, 2**32, 2**63, 2**64 - 1, -1, -(2**63), torch.tensor(-7)], ids=str)
@pytest.mark.parametrize("offset", [0, 2**32 + 1, 2**64 - 1])
def test_all_64_bits_of_seed_and_offset_count(seed, offset, isa):
    assert_same_bits(dropout_mask((3, 5, 67), 0.5, seed, offset), packed(kept((3, 5, 67), 0.5, seed, offset)))


@pytest.mark.parametrize("steps", [0, 0.4, 0.5, 0.6, 1.5, 2.5, 32767, 32768, 32769, 65535, 65535.5, 65536])
def test_the_threshold_is_the_rounded_probability(steps, isa):
    assert_same_bits(dropout_mask([2**19], steps / 65536, 1), packed(kept([2**19], steps / 65536, 1)))


def test_the_ends_of_the_range_and_of_the_last_byte(front_end):
    with front_end():
        assert dropout_mask([11], 0.0, 1).tolist() == [0xFF, 0b111]
        assert dropout_mask([11], 1.0, 1).tolist() == [0, 0]
        assert dropout_mask([], 0.0, 1).tolist() == [1]
        assert_same_bits(dropout_mask([_MANY], 1 - 0.9, 1), dropout_mask([_MANY], 0.1, 1))


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_the_kept_share_is_right_in_every_lane(p):
    bits = _bits(p, seed=1)
    for part in (bits, *bits.view(-1, 8).unbind(1)):
        _assert_share(part, 1 - p)


def test_masks_are_independent_across_seeds_offsets_calls_and_places():
    torch.manual_seed(0)
    masks = [_bits(seed=seed, offset=offset) for seed in (0, 1, 2**32) for offset in (0, 1, 2**32)]
    masks += [_bits(), _bits(), *(masks[0].roll(shift) for shift in (1, 8, 64, 1024, 32768))]
    for one, other in itertools.combinations(masks, 2):
        _assert_share(one == other, 0.5)


_WITH_DROPOUT = {
    "attention": lambda p: heads(Draw(), dropout_p=p),
    "softmax_dropout": lambda p: scores(Draw(), p=p),
    "dropout": lambda p: activations(Draw(), p=p),
}


@pytest.mark.parametrize("name", _WITH_DROPOUT)
def test_without_a_seed_the_generator_decides(name):
    trial = Trial(
        name, _WITH_DROPOUT[name](0.5), torch.ones_like(getattr(ortops.torch, name)(**_WITH_DROPOUT[name](0)))
    )
    torch.manual_seed(3)
    first, second = trial.run(), trial.run()
    torch.manual_seed(3)
    assert_same_bits(trial.run(), first)
    assert not torch.equal(first["output"], second["output"])


@pytest.mark.parametrize("name", _WITH_DROPOUT)
def test_the_generator_is_left_alone_when_nothing_need_be_drawn(name):
    state = torch.get_rng_state()
    getattr(ortops.torch, name)(**_WITH_DROPOUT[name](0.0))
    getattr(ortops.torch, name)(**_WITH_DROPOUT[name](0.5), seed=1)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_backward_pass_draws_the_same_bits_and_stores_none():
    input, saved = torch.ones(5000, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = dropout(input)
    assert_same_bits(torch.autograd.grad(output.sum(), input)[0], output.detach())
    assert [tensor.numel() for tensor in saved] == [1]


def test_a_seed_that_changes_before_the_backward_pass_is_noticed():
    seed = torch.tensor(1)
    output = dropout(torch.ones(9, requires_grad=True), seed=seed)
    seed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
