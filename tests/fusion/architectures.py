"""Tiny random models of many families. Each recipe takes sizes, so that a test can run others than it exported."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers as hf
from torch import nn

from tests.fusion.graphs import padding

VOCABULARY = 60
WIDTH = 32
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2}
ENCODER = {**SIZES, "num_attention_heads": 4, "initializer_range": 0.3}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}


def _ids(batch, length):
    return np.random.default_rng(length).integers(3, VOCABULARY, (batch, length))


def _floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


class Call(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *tensors):
        return self.function(self.network, *tensors)


@dataclass
class Architecture:
    module: nn.Module
    # Takes the batch, the length and another length (of the cache or the memory).
    feeds: Callable[[int, int, int], dict]
    axes: dict
    attentions: int

    def export(self, path, exporter):
        feeds = self.feeds(3, 7, 5)
        if exporter == "script":
            options = {"dynamo": False, "opset_version": 17, "dynamic_axes": self.axes}
        else:
            shapes = tuple(dict.fromkeys(self.axes[name], torch.export.Dim.DYNAMIC) for name in feeds)
            options = {"dynamic_shapes": {"tensors": shapes}, "verbose": False, "external_data": False}
            options["opset_version"] = 23 if exporter == "opset23" else None
        tensors = tuple(torch.from_numpy(array) for array in feeds.values())
        torch.onnx.export(self.module.eval(), tensors, path, input_names=list(feeds), **options)


TEXT_AXES = {0: "batch", 1: "length"}


def text_model(config, implementation, masked=True):
    config.use_cache = False
    network = hf.AutoModel.from_config(config, attn_implementation=implementation)
    names = ["input_ids", "attention_mask"][: 1 + masked]
    return Architecture(
        Call(network, lambda m, *tensors: m(**dict(zip(names, tensors, strict=True))).last_hidden_state),
        lambda b, s, _: dict(zip(names, (_ids(b, s), padding(b, s)), strict=False)),
        dict.fromkeys(names, TEXT_AXES),
        2,
    )


def with_cache(network):
    """A language model whose keys and values enter and leave the graph."""
    config = network.config
    names = [f"past.{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]

    def step(network, ids, mask, *past):
        cache = hf.DynamicCache()
        for layer in range(config.num_hidden_layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = network(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def feeds(batch, length, past):
        cached = _floats(len(names), batch, config.num_key_value_heads, past, config.head_dim)
        tokens = {"input_ids": _ids(batch, length), "attention_mask": padding(batch, past + length)}
        return {**tokens, **dict(zip(names, cached, strict=True))}

    axes = {"input_ids": TEXT_AXES, "attention_mask": {0: "batch", 1: "total"}}
    axes.update({name: {0: "batch", 2: "past"} for name in names})
    return Architecture(Call(network, step), feeds, axes, config.num_hidden_layers)


def _cached(config, implementation):
    return with_cache(hf.AutoModelForCausalLM.from_config(config, attn_implementation=implementation))


def _translation(config, implementation):
    def run(network, ids, mask, target):
        return network(input_ids=ids, attention_mask=mask, decoder_input_ids=target, use_cache=False)[0]

    return Architecture(
        Call(hf.AutoModel.from_config(config, attn_implementation=implementation), run),
        lambda b, s, t: {"input_ids": _ids(b, s), "attention_mask": padding(b, s), "target": _ids(b, max(t, 1))},
        {"input_ids": TEXT_AXES, "attention_mask": TEXT_AXES, "target": {0: "batch", 1: "other"}},
        3,
    )


def _sequence_to_sequence(config_class, **more):
    sides = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
    return config_class(vocab_size=VOCABULARY, d_model=WIDTH, init_std=0.3, pad_token_id=0, **sizes, **more)


def _whisper(implementation):
    config = _sequence_to_sequence(hf.WhisperConfig, num_mel_bins=8, max_source_positions=10)
    network = hf.AutoModel.from_config(config, attn_implementation=implementation)
    return Architecture(
        Call(network, lambda m, audio, ids: m(audio, decoder_input_ids=ids, use_cache=False)[0]),
        lambda b, s, _: {"audio": _floats(b, 8, 20), "input_ids": _ids(b, s)},
        {"audio": {0: "batch"}, "input_ids": TEXT_AXES},
        3,
    )


def _vision(config, implementation):
    return Architecture(
        Call(hf.AutoModel.from_config(config, attn_implementation=implementation), lambda m, image: m(image)[0]),
        lambda b, *_: {"image": _floats(b, 3, 32, 32)},
        {"image": {0: "batch"}},
        2,
    )


def _layer(network, function, attentions=1):
    """A `torch.nn` layer that takes a sequence, a memory and the memory's padding (True = hidden)."""
    return Architecture(
        Call(network, function),
        lambda b, s, t: {"x": _floats(b, s, WIDTH), "y": _floats(b, t + 2, WIDTH), "hide": padding(b, t + 2) == 0},
        {"x": TEXT_AXES, "y": {0: "batch", 1: "other"}, "hide": {0: "batch", 1: "other"}},
        attentions,
    )


def _multihead(implementation):
    def run(network, x, y, hide):
        return network(x, y, y, key_padding_mask=hide, need_weights=implementation == "eager")[0]

    return _layer(nn.MultiheadAttention(WIDTH, 4, batch_first=True), run)


def _transformer_encoder(_):
    network = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(WIDTH, 4, 48, batch_first=True), 2, enable_nested_tensor=False
    )
    return _layer(network, lambda m, x, y, hide: m(y, src_key_padding_mask=hide) + x.mean(), 2)


def _einsum(_):
    def run(network, x, y, hide):
        query, key, value = (network(t).reshape(t.shape[0], t.shape[1], 4, 8) for t in (x, y, y * 2))
        scores = torch.einsum("bihd,bjhd->bhij", query, key) / 8**0.5
        weights = scores.masked_fill(hide[:, None, None, :], -1e9).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, value).flatten(2)

    return _layer(nn.Linear(WIDTH, WIDTH), run)


def _textbook(_):
    def run(network, x, y, hide):
        batch, length, width = x.shape
        query, key, value = network(x).reshape(batch, length, 3, 4, 8).permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(-2, -1) * 8**-0.5
        scores = scores.masked_fill(torch.ones(length, length).tril() == 0, float("-inf"))
        return (scores.softmax(-1) @ value).transpose(1, 2).reshape(batch, length, width) + y.mean() + hide.sum()

    return _layer(nn.Linear(WIDTH, 3 * WIDTH), run)


_GPT2 = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_layer": 2, "n_head": 4, "initializer_range": 0.3}
_T5 = {"vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
_SWIN = {"image_size": 32, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4, "initializer_range": 0.3}
_GEMMA = {"sliding_window": 4, "attn_logit_softcapping": 2.0}

RECIPES = {
    "distilbert": lambda i: text_model(hf.DistilBertConfig(hidden_dim=48, **ENCODER), i),
    "roberta": lambda i: text_model(hf.RobertaConfig(**ENCODER), i),
    "mpnet": lambda i: text_model(hf.MPNetConfig(**ENCODER), i),
    "gpt2": lambda i: text_model(hf.GPT2Config(**_GPT2), i),
    "llama_unmasked": lambda i: text_model(hf.LlamaConfig(**DECODER), i, masked=False),
    "gemma2": lambda i: text_model(hf.Gemma2Config(**DECODER, **_GEMMA), i),
    "qwen2_cache": lambda i: _cached(hf.Qwen2Config(**DECODER), i),
    "mistral_cache": lambda i: _cached(hf.MistralConfig(sliding_window=4, **DECODER), i),
    "t5": lambda i: _translation(hf.T5Config(**_T5), i),
    "bart": lambda i: _translation(_sequence_to_sequence(hf.BartConfig), i),
    "whisper": _whisper,
    "vit": lambda i: _vision(hf.ViTConfig(image_size=32, patch_size=8, **ENCODER), i),
    "swin": lambda i: _vision(hf.SwinConfig(**_SWIN), i),
    "multihead": _multihead,
    "transformer_encoder": _transformer_encoder,
    "einsum": _einsum,
    "textbook": _textbook,
}


def build(name, implementation):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return RECIPES[name](implementation)
