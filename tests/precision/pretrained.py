"""Pretrained models with small samples of real inputs, and how the error of each is measured."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers as hf

from benchmarks.models import Example
from benchmarks.serving.samples import articles, pictures, sentences

QUERY = "how many people had to leave their homes today?"
TEXT_AXES = {0: "batch", 1: "sequence"}


def cosine_error(expected, actual):
    a, b = (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True) for vectors in (expected, actual))
    return np.square(a - b).sum(-1) / 2  # 1 - cosine, without the cancellation


def _pooled(expected, actual, feeds):
    return cosine_error(*((x * feeds["attention_mask"][..., None]).sum(1) for x in (expected, actual)))


def _divergence(expected, actual, _):
    p, q = (torch.from_numpy(logits).log_softmax(-1) for logits in (expected, actual))
    return (p.exp() * (p - q)).sum(-1).numpy().ravel()


def tokens(repository, texts, longest=256):
    tokenizer = hf.AutoTokenizer.from_pretrained(repository)
    return dict(tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="np"))


def _texts(repository):
    return [tokens(repository, texts) for texts in (sorted(sentences()[:600:25], key=len), articles()[100:102])]


def _pairs(repository):
    return [tokens(repository, [(QUERY, text) for text in sentences()[:16]])]


def _prompts(repository):
    return [tokens(repository, [text], 96) for text in articles()[:200:50]]


@dataclass(frozen=True)
class Pretrained:
    repository: str
    exporter: str
    # Of the mean error in int8. bfloat16 gets a tenth.
    bound: float
    batches: Callable = _texts
    # One number for each sentence, picture or token.
    errors: Callable = _pooled
    loader: type = hf.AutoModel
    output: str = "last_hidden_state"
    axes: dict = field(default_factory=TEXT_AXES.copy)
    options: dict = field(default_factory=dict)

    def feeds(self):
        return self.batches(self.repository)

    def export(self, path):
        network = self.loader.from_pretrained(self.repository, dtype=torch.float32)
        inputs = {name: torch.from_numpy(array[:2]) for name, array in self.feeds()[0].items()}
        Example(network, inputs, (self.output,), self.axes, self.options).export(path, self.exporter)

    def error(self, expected, session, all_feeds):
        results = (session.run(None, feeds)[0].astype(np.float64) for feeds in all_feeds)
        errors = map(self.errors, (array.astype(np.float64) for array in expected), results, all_feeds)
        return np.concatenate(list(errors)).mean()


MODELS = {
    "minilm": Pretrained("sentence-transformers/all-MiniLM-L6-v2", "dynamo", 1e-3),
    "e5-small": Pretrained("intfloat/e5-small-v2", "script", 1e-3),
    "mpnet": Pretrained("sentence-transformers/all-mpnet-base-v2", "script", 1e-3),
    # Its scores run from -11 to 11. The error is their mean absolute difference.
    "cross-encoder": Pretrained(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "script",
        0.1,
        _pairs,
        lambda expected, actual, _: np.abs(expected - actual).ravel(),
        hf.AutoModelForSequenceClassification,
        "logits",
    ),
    "dinov2": Pretrained(
        "facebook/dinov2-small",
        "dynamo",
        3e-3,
        lambda _: [{"pixel_values": picture} for picture in pictures(4)],
        lambda expected, actual, _: cosine_error(expected[:, 0], actual[:, 0]),
        axes={},
    ),
    "smollm2": Pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "script",
        0.01,
        _prompts,
        _divergence,
        hf.AutoModelForCausalLM,
        "logits",
        {1: "sequence"},
        {"use_cache": False},
    ),
}
