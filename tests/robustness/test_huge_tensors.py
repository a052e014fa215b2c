"""Tensors of more than 2^31 elements. All but their ends is untouched zeros, which take no memory."""

import math

import numpy as np
import pytest
import torch

import ortops.torch
from tests.operators.attention_cases import heads
from tests.operators.case import Draw, Trial, check, evaluate, expectations, learned
from tests.operators.cases import activations, distributions, logits, sampling, scores
from tests.support.accuracy import assert_same_bits
from tests.support.philox import kept, packed

pytestmark = pytest.mark.large


def _ending_in(end, length):
    """A tensor of this length on its first axis."""
    memory = torch.from_numpy(np.zeros(length * end[0].nbytes, np.uint8))
    tensor = memory.view(end.dtype).view(length, *end.shape[1:])
    tensor[-len(end) :] = end.detach()
    return tensor


def _behind_many_batches(arguments):
    """Arguments with a batch of one, as the last of so many that the largest tensor passes 2^31 elements."""
    tensors = learned(arguments)
    length = 2**31 // max(tensor.numel() for tensor in tensors.values()) + 2
    return {**arguments, **{name: _ending_in(tensor, length) for name, tensor in tensors.items()}}, length


@pytest.mark.parametrize(
    ("name", "build", "options"),
    [("dropout", activations, {"p": 0.3}), ("softmax_dropout", scores, {"p": 0.3})],
)
def test_rows_with_dropout(name, build, options):
    arguments = build(Draw(torch.float16), (1, 7, 1001), seed=5, **options)
    huge, length = _behind_many_batches(arguments)
    (source,) = learned(arguments)
    huge[source].requires_grad_()
    grad = Draw(seed=1).noise(1, 7, 1001).half()
    expected = expectations(name, {**arguments, "first": (length - 1) * 7007}, grad)
    results = evaluate(getattr(ortops.torch, name), huge, _ending_in(grad, length))
    check({key: result[-1:] for key, result in results.items()}, expected)


def test_a_mask_whose_counter_passes_32_bits():
    mask = ortops.torch.dropout_mask([2**35 + 800], 0.5, 5)
    assert_same_bits(mask[-200:], packed(kept([1600], 0.5, 5, first=2**35 - 800)))


_SMALL_OUTPUTS = {
    "attention": lambda draw: heads(draw, b=1, h=1, q=1, k=1000, d=256, dv=3),
    "deformable_attention": lambda draw: sampling(draw, b=1, h=2, c=64, levels=((60, 40), (3, 4))),
    "kl_div": lambda draw: distributions(draw, (1, 5001), reduction="sum"),
    "kl_div_logits": lambda draw: logits(draw, (1, 5001), reduction="sum"),
}


@pytest.mark.parametrize("name", _SMALL_OUTPUTS)
def test_the_last_batch_and_its_gradient(name, front_end):
    trial = Trial(name, _SMALL_OUTPUTS[name](Draw(torch.bfloat16)))
    expected = trial.expected
    huge, length = _behind_many_batches(trial.arguments)
    largest = max(learned(trial.arguments), key=lambda key: huge[key].numel())
    huge[largest].requires_grad_()
    with front_end():
        results = evaluate(trial.function, huge, _ending_in(trial.grad, length) if trial.grad.dim() else trial.grad)
    ends = {key: result[-1:] if result.dim() else result for key, result in results.items()}
    check(ends, {key: expected[key] for key in ("output", largest)})


def test_attention_with_a_mask_and_dropout_bits_past_32_bits(front_end):
    length, rows = math.isqrt(2**32) + 100, 3
    draw = Draw(torch.float16)
    arguments = heads(draw, b=1, h=1, q=length, d=8, dropout_p=0.3, seed=5)
    mask = draw.visible(rows, length, share=0.002)
    last = {"query": arguments["query"][:, :, -rows:], "attn_mask": mask, "first": (length - rows) * length}
    grad = torch.zeros(1, 1, length, 8)
    grad[:, :, -rows:] = draw.noise(rows, 8)
    expected = expectations("attention", {**arguments, **last}, grad[:, :, -rows:].half())
    with front_end():
        results = evaluate(ortops.torch.attention, {**arguments, "attn_mask": _ending_in(mask, length)}, grad)
    check({key: t[:, :, -rows:] if key in ("output", "query") else t for key, t in results.items()}, expected)
