"""Tiny random models, with our attention and with one of transformers' own."""

import torch
import transformers

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough that attention is far from uniform.
    "initializer_range": 0.2,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 8}
WINDOWED = {**GROUPED, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
BART = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 2, "decoder_attention_heads": 4}
CONFIGS = {
    "bert": SIZES,
    "modernbert": {**SIZES, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 5},
    "gpt2": SIZES,
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3},
    "gpt_oss": {**WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {**GROUPED, "attention_chunk_size": 4, "intermediate_size_mlp": 32, "num_local_experts": 2},
    "falcon": {**SIZES, "alibi": True},
    "doge": {**GROUPED, "keep_window_size": 64},
    "t5": {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0},
    "bart": {**SIZES, **BART, "init_std": 0.2},
    # These two add the mask in attention of their own.
    "bloom": SIZES,
    "megatron-bert": SIZES,
}


def build(kind, implementation, auto=transformers.AutoModel, **changes):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=implementation).eval()


def batch(lengths=(13, 7, 1), side="right"):
    places = torch.arange(max(lengths))
    mask = ((places if side == "right" else places.flip(0)) < torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(3, 99, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens * mask, "attention_mask": mask}


def results(model, inputs, counted=True):
    """The last hidden states at the `counted` tokens, and the gradient of every parameter."""
    hidden = model(**inputs).last_hidden_state[counted]
    model.zero_grad()
    (hidden * torch.linspace(-1, 1, hidden.numel()).view_as(hidden)).mean().backward()
    return {"hidden": hidden, **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def assert_close(actual, expected):
    """Gradients are judged at the scale of the largest one, as some are zero but for rounding."""
    torch.testing.assert_close(actual.pop("hidden"), expected["hidden"], atol=3e-5, rtol=1e-4)
    gradients = {name: value for name, value in expected.items() if name != "hidden"}
    largest = max(float(value.abs().max()) for value in gradients.values())
    torch.testing.assert_close(actual, gradients, atol=2e-5 * largest, rtol=1e-4)
