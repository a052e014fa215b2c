import math
from unittest import mock

import pytest
import torch

import ortops.torch
from ortops.torch import ascend as torch_npu
from ortops.torch._arguments import draw_seed
from ortops.torch.ascend.contrib.function import fuse_add_softmax_dropout
from ortops.torch.ascend.contrib.module import DropoutWithByteMask
from tests.operators.case import Draw, Trial
from tests.support import philox
from tests.support.front_ends import Recorder


def next_seed():
    """The seed that the next call will draw."""
    with torch.random.fork_rng():
        return int(draw_seed())


def test_the_names_are_where_torch_npu_keeps_them():
    assert ortops.torch.ascend is torch_npu
    assert torch_npu.contrib.module.DropoutWithByteMask is torch_npu.DropoutWithByteMask
    assert torch_npu.contrib.function.fuse_add_softmax_dropout is torch_npu.fuse_add_softmax_dropout


@pytest.mark.parametrize("size", [[], [0], [1], [127], [128], [3, 43], [32, 3, 3]])
def test_gen_mask_is_padded_to_128_bits(size):
    mask = torch_npu._npu_dropout_gen_mask(torch.ones(1), size, p=0.3, seed=5, offset=9, parallel=False, sync=True)
    bits = philox.packed(philox.kept(size, 0.3, 5, 9))
    assert mask.shape == (math.ceil(math.prod(size) / 128) * 16,)
    assert torch.equal(mask[: len(bits)], bits)
    assert not mask[len(bits) :].any()


@pytest.mark.parametrize("shape", [(1,), (32, 3, 3)])
def test_do_mask(shape, dtype, front_end):
    x = Draw(dtype).normal(*shape)
    mask = torch_npu._npu_dropout_gen_mask(x, shape, 0.25, 3, 0)
    assert torch_npu.npu_dropout_do_mask(x, mask, 0.25)[1] is mask
    with front_end():
        Trial("dropout", {"input": x, "p": 0.25, "seed": 3}).check(
            lambda input, **_: torch_npu.npu_dropout_do_mask(input, mask, 0.25)[0]
        )


@pytest.mark.parametrize(("p", "dim"), [(0.0, -1), (0.25, -1), (0.25, 1), (1.0, 0)])
def test_dropout_with_add_softmax(p, dim, dtype):
    draw = Draw(dtype)
    arguments = {"scores": draw.normal(3, 5, 37), "mask": draw.normal(3, 1, 37), "scale": 0.4, "dim": dim}

    def call(scores, mask, **_):
        return torch_npu.npu_dropout_with_add_softmax(scores, mask, 0.4, p, dim)

    Trial("softmax_dropout", arguments).check(lambda **a: call(**a)[1])
    Trial("softmax_dropout", {**arguments, "p": p, "seed": next_seed()}).check(lambda **a: call(**a)[2])
    mask, softmax, out = call(**arguments)
    assert mask.shape == (80,)
    assert torch.equal(torch_npu.npu_dropout_do_mask(softmax, mask, p)[0], out)


@pytest.mark.parametrize(
    ("training", "shape", "uses_p"),
    [
        (True, (4, 8, 128, 3), True),
        (True, (1, 64, 384, 2), True),
        (False, (4, 8, 128, 3), False),
        (True, (4, 7, 128, 3), False),
        (True, (4, 8, 3, 128), False),
        (True, (32, 128, 128), False),
    ],
)
def test_fuse_add_softmax_dropout_uses_p_or_the_module_as_torch_npu_does(training, shape, uses_p):
    draw, module = Draw(), mock.Mock(side_effect=lambda probabilities: probabilities)
    arguments = {"scores": draw.normal(*shape), "mask": draw.normal(*shape[-2:]), "scale": 0.125, "p": 0.25}
    trial = Trial("softmax_dropout", {**arguments, "training": uses_p, "dim": 2, "seed": next_seed()})
    trial.check(lambda scores, mask, **_: fuse_add_softmax_dropout(training, module, mask, scores, 64, 0.25, 2))
    assert module.call_count == (0 if uses_p else 1)


def test_an_expanded_mask_of_another_type_stays_small():
    draw = Draw()
    scores, mask = draw.noise(2, 3, 9, 37), draw.noise(37).half().expand(2, 3, 9, 37)
    with Recorder() as recorder:
        actual = fuse_add_softmax_dropout(True, None, mask, scores, 64, 0)
    assert recorder.calls[0][1]["bias"].stride() == (0, 0, 0, 1)
    torch.testing.assert_close(actual, (scores / 8 + mask).softmax(-1))


def test_outside_training_the_module_has_the_last_word():
    x = torch.zeros(2, 4)
    assert torch.equal(fuse_add_softmax_dropout(False, torch.neg, x, x, 64), torch.full((2, 4), -0.25))


def test_dropout_with_byte_mask(dtype):
    module, x = DropoutWithByteMask(0.25, max_seed=7), Draw(dtype).normal(32, 3, 3)
    Trial("dropout", {"input": x, "p": 0.25, "seed": next_seed()}).check(lambda input, **_: module(input))
    assert module.eval()(x) is x
    ones = torch.ones(99, dtype=dtype)
    assert DropoutWithByteMask(inplace=True)(ones) is ones
    assert set(ones.tolist()) == {0, 2}


def test_multi_scale_deformable_attn(dtype, front_end):
    draw = Draw(dtype)
    arguments = {
        "value": draw.normal(2, 30, 3, 8),
        "spatial_shapes": torch.tensor([[6, 4], [3, 2]], dtype=torch.int32),
        "level_start_index": torch.tensor([0, 24], dtype=torch.int32),
        "sampling_locations": draw.leaf(draw.uniform(2, 7, 3, 2, 4, 2)),
        "attention_weights": draw.normal(2, 7, 3, 2, 4),
    }

    def call(spatial_shapes, level_start_index, **rest):
        levels = {"value_spatial_shapes": spatial_shapes, "value_level_start_index": level_start_index}
        return torch_npu.multi_scale_deformable_attn(**levels, **rest)

    with front_end():
        Trial("deformable_attention", arguments).check(call)


@pytest.mark.parametrize("given", [torch.float64, torch.float32, torch.float16])
def test_multi_scale_deformable_attn_casts_as_mx_driving_does(dtype, given):
    draw, shapes, starts = Draw(), torch.tensor([[2, 3]]), torch.tensor([0])
    value = draw.noise(1, 6, 2, 4).to(dtype)
    locations = draw.uniform(1, 3, 2, 1, 2, 2).to(given).requires_grad_()
    weights = draw.noise(1, 3, 2, 1, 2).to(given)
    actual = torch_npu.multi_scale_deformable_attn(value, shapes.float(), starts.short(), locations, weights)
    expected = ortops.torch.deformable_attention(value, shapes, starts, locations.to(dtype), weights.to(dtype))
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(output.sum(), locations)[0] for output in (actual, expected)))
