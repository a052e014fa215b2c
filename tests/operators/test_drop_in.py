"""Code written for PyTorch's functions relies on more than their values."""

import pytest
import torch

import ortops.torch
from tests.support.front_ends import Recorder


def test_merging_the_heads_is_a_view_when_compiled_too():
    def merged(x):
        heads = x.transpose(1, 2)
        return ortops.torch.attention(heads, heads, heads).transpose(1, 2).view(2, 9, -1)

    x = torch.randn(2, 9, 3, 8)
    assert torch.equal(torch.compile(merged, backend="aot_eager", fullgraph=True)(x), merged(x))


def test_dropout_keeps_channels_last_and_its_bits():
    x = torch.randn(2, 3, 4, 5)
    output = ortops.torch.dropout(x.contiguous(memory_format=torch.channels_last), seed=1)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(output, ortops.torch.dropout(x, seed=1))


def test_dropout_in_eval_mode_passes_anything_through():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert ortops.torch.Dropout().eval()(nested) is nested


def test_autocast_leaves_an_expanded_mask_expanded():
    x, mask = torch.randn(2, 4, 70, 8), torch.randn(2, 1, 1, 70)
    with torch.autocast("cpu"), Recorder() as recorder:
        output = ortops.torch.attention(x, x, x, mask.expand(2, 4, 70, 70))
    ((_, tensors, _),) = recorder.calls
    assert tensors["bias"].untyped_storage().nbytes() == 2 * mask.numel()
    x = x.bfloat16()
    assert torch.equal(output, ortops.torch.attention(x, x, x, mask.bfloat16()))


def test_torch_func_grad_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"Attention: torch\.func"):
        torch.func.grad(lambda x: ortops.torch.attention(x, x, x).sum())(torch.randn(5, 8))


def test_a_soft_cap_that_float32_cannot_hold_is_refused():
    x = torch.randn(5, 8)
    with pytest.raises(ValueError, match="softcap"):
        ortops.torch.attention(x, x, x, softcap=1e-60)


def test_a_probability_that_rounds_to_one_drops_everything_in_float64():
    x = torch.ones(5, dtype=torch.float64, requires_grad=True)
    ortops.torch.dropout(x, 1 - 1e-9, seed=0).sum().backward()
    assert not x.grad.any()
