"""The models, what they are given, and how their error is measured."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines import Feeds
from benchmarks.serving.samples import articles, pictures, sentences

Floats = NDArray[np.float64]
_QUERY = "how many people had to leave their homes today?"


@dataclass(frozen=True, eq=False)
class Model:
    folder: str
    repository: str
    loader: str  # a class of transformers
    output: str
    error: Callable[[Floats, Floats, Feeds], float]
    # Inputs for NNCF, from text that no work uses.
    calibration: Callable[[], list[Feeds]]
    dynamic: Mapping[int, str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    runs_in_ctranslate2: bool = False


@dataclass(frozen=True, eq=False)
class Work:
    name: str
    model: Model
    feeds: Callable[[], Feeds]
    # The speed-up that the project aims for, in float32, bfloat16 and int8.
    targets: tuple[float, float, float]


def _cosine_error(expected: Floats, actual: Floats) -> float:
    a, b = (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True) for vectors in (expected, actual))
    return float(np.square(a - b).sum(-1).mean() / 2)  # 1 - cosine, without the cancellation


def _pooled_error(expected: Floats, actual: Floats, feeds: Feeds) -> float:
    real = feeds["attention_mask"][..., None] > 0
    # An engine that takes lists of tokens pads only to the longest.
    return _cosine_error(*(np.where(real[:, : x.shape[1]], x, 0).sum(1) for x in (expected, actual)))


def _class_token_error(expected: Floats, actual: Floats, _: Feeds) -> float:
    return _cosine_error(expected[:, 0], actual[:, 0])


def _score_error(expected: Floats, actual: Floats, _: Feeds) -> float:
    return float(np.abs(expected - actual).mean())


def _divergence(expected: Floats, actual: Floats, _: Feeds) -> float:
    p, q = (logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True) for logits in (expected, actual))
    return max(float((np.exp(p) * (p - q)).sum(-1).mean()), 0.0)


@functools.cache
def _tokenizer(repository: str) -> Any:
    import huggingface_hub
    import tokenizers

    return tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(repository, "tokenizer.json"))


def tokens(model: Model, texts: list[Any], padded_to: int | None = None, longest: int = 512) -> Feeds:
    encoder = _tokenizer(model.repository)
    encoder.enable_truncation(longest)
    encoder.enable_padding(length=padded_to)
    encoded = encoder.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
    if model is not SMOLLM2:
        fields["token_type_ids"] = "type_ids"
    return {name: np.array([getattr(one, part) for one in encoded], np.int64) for name, part in fields.items()}


def _spare_articles() -> list[str]:
    return articles()[-32:]


MINILM: Model = Model(
    "minilm",
    "sentence-transformers/all-MiniLM-L6-v2",
    "AutoModel",
    "last_hidden_state",
    _pooled_error,
    lambda: [tokens(MINILM, [text]) for text in (*sentences()[-96:], *_spare_articles())],
    {0: "batch", 1: "sequence"},
    runs_in_ctranslate2=True,
)
CROSS_ENCODER: Model = Model(
    "cross-encoder",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "AutoModelForSequenceClassification",
    "logits",
    _score_error,
    lambda: [tokens(CROSS_ENCODER, [pair]) for pair in zip(sentences()[-32:], _spare_articles(), strict=True)],
    {0: "batch", 1: "sequence"},
)
DINOV2 = Model(
    "dinov2",
    "facebook/dinov2-small",
    "AutoModel",
    "last_hidden_state",
    _class_token_error,
    lambda: [{"pixel_values": picture} for picture in pictures(33)[1:]],
)
SMOLLM2: Model = Model(
    "smollm2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "AutoModelForCausalLM",
    "logits",
    _divergence,
    lambda: [tokens(SMOLLM2, [text], longest=96) for text in _spare_articles()],
    {1: "sequence"},
    {"use_cache": False, "logits_to_keep": 32},
)


def _middle_of_the_sorted() -> list[str]:
    """As sentence-transformers batches a corpus: sorted by the number of characters."""
    ordered = sorted(sentences(), key=len)
    return ordered[len(ordered) // 2 :][:32]


def prompt(length: int) -> Feeds:
    return tokens(SMOLLM2, ["\n\n".join(articles()[:8])], longest=length)


WORKS = (
    Work("MiniLM, 32 sentences", MINILM, lambda: tokens(MINILM, sentences()[:32]), (1.15, 2, 2.5)),
    Work(
        "MiniLM, 32 sentences of like length",
        MINILM,
        lambda: tokens(MINILM, _middle_of_the_sorted()),
        (1.15, 1.6, 2.5),
    ),
    Work("MiniLM, 16 sentences padded to 256", MINILM, lambda: tokens(MINILM, sentences()[:16], 256), (1.3, 10, 2.5)),
    Work("MiniLM, 16 articles", MINILM, lambda: tokens(MINILM, articles()[:16]), (3, 4, 5)),
    Work("MiniLM, one query", MINILM, lambda: tokens(MINILM, [_QUERY]), (1.3, 2, 2)),
    Work(
        "MiniLM reranker, a query with 16 articles",
        CROSS_ENCODER,
        lambda: tokens(CROSS_ENCODER, [(_QUERY, article) for article in articles()[:16]]),
        (3, 4, 5),
    ),
    Work("DINOv2 small, one picture", DINOV2, lambda: {"pixel_values": pictures(1)[0]}, (1.2, 1.4, 1.6)),
    Work(
        "SmolLM2 135M, a prompt of 512 tokens",
        SMOLLM2,
        lambda: prompt(512),
        (1.5, 1.4, 2),
    ),
)
