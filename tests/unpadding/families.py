"""Tiny random text models, each with one of the heads that people export."""

import numpy as np
import torch
import transformers as hf

from tests.fusion.architectures import DECODER, ENCODER, TEXT_AXES, VOCABULARY, WIDTH, Architecture, Call
from tests.fusion.graphs import padding

_SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SMALL = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_layer": 2, "n_head": 4, "initializer_range": 0.3, **_SPECIAL}
_T5 = {"vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_MODERN = {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2, **_SPECIAL}
_BIDIRECTIONAL = {
    "use_bidirectional_attention": True,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8, "share_att_key": True}


def feeds(batch, length, _=0):
    mask = padding(batch, length)
    return {"input_ids": np.random.default_rng(length).integers(3, VOCABULARY, mask.shape) * mask, "mask": mask}


def _tokens(output, _):
    return output.last_hidden_state


def _logits(output, _):
    return output.logits


def _pooled(output, _):
    return output.last_hidden_state, output.pooler_output


def _spans(output, _):
    return output.start_logits, output.end_logits


def _mean(output, mask):
    """As sentence-transformers pools."""
    tokens = output.last_hidden_state
    weights = mask.unsqueeze(-1).expand(tokens.size()).to(tokens.dtype)
    return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=1)


def _largest_logits(output, mask):
    return (output.logits.relu().log1p() * mask.unsqueeze(-1)).max(1).values


def _last(output, _):
    return output.last_hidden_state[:, -1]


def _every_pooling(output, mask):
    """The token embeddings, and the first, largest, position-weighted mean and last real token side by side."""
    tokens = output.last_hidden_state
    batch, length, width = tokens.shape
    weights = mask.unsqueeze(-1).expand(tokens.size()).to(tokens.dtype)
    largest = tokens.masked_fill(weights == 0, -1e9).max(1).values
    rising = weights * torch.arange(1, length + 1).unsqueeze(0).unsqueeze(-1).expand(tokens.size()).to(tokens.dtype)
    place = length - 1 - mask.flip(1).max(1).indices
    last = (tokens * weights).gather(1, place.view(batch, 1, 1).repeat(1, 1, width)).squeeze(1)
    mean = (tokens * rising).sum(1) / rising.sum(1).clamp(min=1e-9)
    return tokens, torch.cat([tokens[:, 0], mean, last], 1), largest


_CLASSIFIER = hf.AutoModelForSequenceClassification
FAMILIES = {
    "bert": (hf.AutoModel, lambda: hf.BertConfig(**ENCODER), _pooled),
    "bert_mean": (hf.AutoModel, lambda: hf.BertConfig(**ENCODER), _mean),
    "bert_classifier": (_CLASSIFIER, lambda: hf.BertConfig(**ENCODER), _logits),
    "distilbert_spans": (
        hf.AutoModelForQuestionAnswering,
        lambda: hf.DistilBertConfig(hidden_dim=48, **ENCODER),
        _spans,
    ),
    "roberta_classifier": (_CLASSIFIER, lambda: hf.RobertaConfig(**ENCODER), _logits),
    "mpnet": (hf.AutoModel, lambda: hf.MPNetConfig(**ENCODER), _mean),
    "albert": (hf.AutoModel, lambda: hf.AlbertConfig(embedding_size=16, **ENCODER), _pooled),
    "modernbert": (hf.AutoModel, lambda: hf.ModernBertConfig(**ENCODER, **_MODERN), _tokens),
    "modernbert_classifier": (_CLASSIFIER, lambda: hf.ModernBertConfig(**ENCODER, **_MODERN), _logits),
    "t5": (hf.AutoModelForTextEncoding, lambda: hf.T5Config(**_T5), _tokens),
    "deberta": (hf.AutoModel, lambda: hf.DebertaV2Config(**ENCODER, **_RELATIVE), _tokens),
    "deberta_classifier": (_CLASSIFIER, lambda: hf.DebertaV2Config(**ENCODER, **_RELATIVE), _logits),
    "clip": (hf.AutoModel, lambda: hf.CLIPTextConfig(**ENCODER, **_SPECIAL), _pooled),
    "qwen3": (hf.AutoModel, lambda: hf.Qwen3Config(**DECODER), _tokens),
    "qwen3_last": (hf.AutoModel, lambda: hf.Qwen3Config(**DECODER), _last),
    "gpt2_classifier": (_CLASSIFIER, lambda: hf.GPT2Config(**_SMALL), _logits),
    "bloom": (hf.AutoModelForCausalLM, lambda: hf.BloomConfig(n_embed=WIDTH, **_SMALL), _logits),
    "gptj": (hf.AutoModel, lambda: hf.GPTJConfig(rotary_dim=4, **_SMALL), _tokens),
    "electra_classifier": (_CLASSIFIER, lambda: hf.ElectraConfig(embedding_size=16, **ENCODER), _logits),
    "xlm_roberta_poolings": (hf.AutoModel, lambda: hf.XLMRobertaConfig(**ENCODER), _every_pooling),
    "nomic": (hf.AutoModel, lambda: hf.NomicBertConfig(**ENCODER), _mean),
    "roformer": (hf.AutoModel, lambda: hf.RoFormerConfig(**ENCODER), _tokens),
    "embedding_gemma": (hf.AutoModel, lambda: hf.Gemma3TextConfig(**_BIDIRECTIONAL, **DECODER), _mean),
    "splade": (hf.AutoModelForMaskedLM, lambda: hf.BertConfig(**ENCODER), _largest_logits),
    "gemma2_last": (hf.AutoModel, lambda: hf.Gemma2Config(sliding_window=3, **DECODER), _last),
}


def build(name, is_eager=False):
    """Unless `is_eager`, with the attention that transformers prefers for the family."""
    kind, configure, head = FAMILIES[name]
    config = configure()
    config._attn_implementation = "eager" if is_eager else None
    config.use_cache = False
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = hf.CLIPTextModel(config) if name == "clip" else kind.from_config(config)
    module = Call(network, lambda m, ids, mask: head(m(input_ids=ids, attention_mask=mask), mask))
    return Architecture(module, feeds, {"input_ids": TEXT_AXES, "mask": TEXT_AXES}, 2)
