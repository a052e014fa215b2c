"""The two registered functions, called as a model would call them."""

import subprocess
import sys
import types

import pytest
import torch
import transformers
from transformers import masking_utils as masks

from tests.transformers_models import tiny

PADDING = tiny.batch((9, 6), "left")["attention_mask"].bool()
FUNCTIONS = {
    "causal": masks.causal_mask_function,
    "bidirectional": masks.bidirectional_mask_function,
    "window": masks.sliding_window_causal_mask_function(3),
    "window-around": masks.sliding_window_bidirectional_mask_function(2),
    "chunks": masks.chunked_causal_mask_function(3, torch.tensor([0, 3])),
    "either": masks.or_masks(masks.causal_mask_function, masks.sliding_window_bidirectional_overlay(1)),
    "own": masks.and_masks(masks.causal_mask_function, lambda batch, head, query, key: key % 2 == 0),
}


def attend(*arguments, module=None, **options):
    return transformers.AttentionInterface()["ortops"](module, *arguments, **options)[0]


def make_mask(**request):
    return transformers.AttentionMaskInterface()["ortops"](**request)


def heads(queries=9, keys=9):
    return [torch.randn(2, 4, length, 8) for length in (queries, keys, keys)]


def sdpa(query, key, value, **options):
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)


@pytest.mark.parametrize("padding", [None, PADDING], ids=["full", "padded"])
@pytest.mark.parametrize("place", [(9, 9, 0, 0), (3, 9, 6, 0), (2, 5, 7, 4), (4, 12, torch.tensor(5), 0)], ids=str)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_mask_means_what_transformers_own_do(function, place, padding):
    request = dict(zip(("q_length", "kv_length", "q_offset", "kv_offset"), place, strict=True))
    request |= {"batch_size": 2, "mask_function": FUNCTIONS[function], "attention_mask": padding}
    mask, tensors = make_mask(**request), heads(*place[:2])
    visible = masks.sdpa_mask(**request, allow_is_causal_skip=False)
    assert (mask.shape, mask.size(), mask.dim(), mask.dtype) == (visible.shape, visible.shape, 4, torch.float32)
    output = attend(*tensors, mask)
    assert mask.built is None
    assert output.is_contiguous()
    torch.testing.assert_close(output, sdpa(*tensors, attn_mask=visible))
    assert torch.equal(torch.cat([mask])[...] + 0, masks.eager_mask(**request))


def test_a_mask_that_a_model_writes_to_is_followed():
    mask, tensors = make_mask(batch_size=2, q_length=9, kv_length=9), heads()
    mask[:, :, :4, :4] = 0
    visible = torch.ones(9, 9, dtype=torch.bool).tril() | (torch.arange(9) < 4)
    torch.testing.assert_close(attend(*tensors, mask), sdpa(*tensors, attn_mask=visible))


def test_a_mask_for_other_lengths_is_refused():
    with pytest.raises(ValueError, match="broadcasts"):
        attend(*heads(9, 11), make_mask(batch_size=2, q_length=9, kv_length=9))


def test_without_a_mask_the_module_and_the_keywords_decide():
    tensors, decoder = heads(), types.SimpleNamespace(is_causal=True)
    torch.testing.assert_close(attend(*tensors, None, module=decoder), sdpa(*tensors, is_causal=True))
    torch.testing.assert_close(attend(*tensors, None, module=decoder, is_causal=False), sdpa(*tensors))
    band = torch.ones(9, 9, dtype=torch.bool).tril().triu(-2)
    torch.testing.assert_close(attend(*tensors, None, module=decoder, sliding_window=3), sdpa(*tensors, attn_mask=band))
    newest = heads(1, 9)
    torch.testing.assert_close(attend(*newest, None, module=decoder), sdpa(*newest))


def test_learned_queries_broadcast_over_the_batch():
    query, key, value = heads()
    query = query[:1].requires_grad_()
    ours, theirs = attend(query, key, value, None), sdpa(query, key, value)
    torch.testing.assert_close(*(torch.autograd.grad(output, query, theirs) for output in (ours, theirs)))


@pytest.mark.parametrize("name", ["output_attentions", "head_mask", "sinks", "block_indices", "read_index"])
def test_what_cannot_be_honoured_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f'"ortops": {name}: '):
        attend(*heads(), None, **{name: torch.ones(4)})


def test_lengths_beside_a_dense_mask_are_refused():
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        attend(*heads(), torch.zeros(9, 9), cu_seq_lens_q=torch.tensor([0, 4, 18]))


def test_transformers_is_optional():
    script = """
import sys
import ortops.torch
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
ortops.torch.register_with_transformers()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "ModuleNotFoundError: register_with_transformers needs transformers" in result.stderr
