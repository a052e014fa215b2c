"""The operators that memory bounds: softmax, dropout and KL divergence."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import ortops.torch
from benchmarks import engines
from benchmarks.contest import PYTORCH, Case, Contest, feeds_of, inference, stock_peers, training
from ortops._operators import DROPOUT, KL_DIV, SOFTMAX_DROPOUT

_SCALE = 0.125


def softmax(shape: tuple[int, ...], axis: int = -1) -> Contest:
    inputs = {"scores": torch.randn(shape), "bias": torch.randn(shape)}
    model = engines.small_model(
        feeds_of(inputs), lambda g, values: SOFTMAX_DROPOUT.emit(g, values, scale=_SCALE, axis=axis)
    )
    peers = stock_peers(lambda scores, bias: (scores * _SCALE + bias).softmax(axis), inputs)
    return Contest(
        lambda threads: engines.onnx_runtime(model, feeds_of(inputs), threads), peers, bytes=12 * math.prod(shape)
    )


def softmax_training(shape: tuple[int, ...], p: float) -> Contest:
    def stock(scores: Tensor, bias: Tensor) -> Tensor:
        return functional.dropout((scores * _SCALE + bias).softmax(-1), p)

    inputs = {"scores": torch.randn(shape), "bias": torch.randn(shape)}
    ours = functools.partial(ortops.torch.softmax_dropout, scale=_SCALE, p=p)
    return Contest(
        lambda threads: training(ours, inputs, ["scores"], threads),
        {PYTORCH: lambda: training(stock, inputs, ["scores"])},
        bytes=28 * math.prod(shape),
        without_dropout=functools.partial(softmax_training, shape, 0.0) if p else None,
    )


def dropout(size: int, p: float) -> Contest:
    def stock(g: Any, values: dict[str, Any]) -> list[Any]:
        return [g.Dropout(values["input"], p, True)]

    inputs = {"input": torch.randn(size)}
    model = engines.small_model(feeds_of(inputs), lambda g, values: DROPOUT.emit(g, values, dropout_p=p))
    peers = {
        PYTORCH: lambda: inference(functools.partial(functional.dropout, p=p), inputs),
        "ONNX Runtime": lambda: engines.onnx_runtime(engines.small_model(feeds_of(inputs), stock), feeds_of(inputs)),
    }
    return Contest(
        lambda threads: engines.onnx_runtime(model, feeds_of(inputs), threads),
        peers,
        bytes=8 * size,
        without_dropout=functools.partial(dropout, size, 0.0) if p else None,
    )


def kl_div(shape: tuple[int, ...]) -> Contest:
    inputs = {"input": torch.randn(shape).log_softmax(-1), "target": torch.randn(shape).softmax(-1)}
    model = engines.small_model(feeds_of(inputs), lambda g, values: KL_DIV.emit(g, values, reduction=3))
    peers = stock_peers(functools.partial(functional.kl_div, reduction="batchmean"), inputs)
    return Contest(
        lambda threads: engines.onnx_runtime(model, feeds_of(inputs), threads), peers, bytes=8 * math.prod(shape)
    )


def kl_div_logits_training(shape: tuple[int, ...]) -> Contest:
    def stock(student: Tensor, teacher: Tensor) -> Tensor:
        return functional.kl_div(
            (student / 2).log_softmax(-1), (teacher / 2).log_softmax(-1), reduction="batchmean", log_target=True
        )

    inputs = {"student": torch.randn(shape), "teacher": torch.randn(shape)}
    ours = functools.partial(ortops.torch.kl_div_logits, temperature=2.0)
    peer = {PYTORCH: lambda: training(stock, inputs, ["student"])}
    return Contest(lambda threads: training(ours, inputs, ["student"], threads), peer, bytes=20 * math.prod(shape))


_SCORES = (24, 12, 384, 384)
_VOCABULARY = (192, 50000)
CASES = [
    Case(f"Scale, add, softmax: {list(_SCORES)}", lambda: softmax(_SCORES), 1.5),
    Case(f"Softmax training: {list(_SCORES)}, dropout 0.1", lambda: softmax_training(_SCORES, 0.1), 4),
    Case("Dropout: 17 million elements", lambda: dropout(2**24, 0.1), 8),
    Case(f"KL divergence: {list(_VOCABULARY)}", lambda: kl_div(_VOCABULARY), 6),
    Case(f"KL divergence from logits, training: {list(_VOCABULARY)}", lambda: kl_div_logits_training(_VOCABULARY), 4),
]
SWEEP = [
    *(
        Case(f"Scale, add, softmax: {list(shape)}, along axis {axis}", functools.partial(softmax, shape, axis))
        for shape, axis in (
            ((50000, 7), -1),
            ((1000, 49), -1),
            ((4, 100000), -1),
            ((8, 21, 4096), 1),
            ((2000, 100, 2), 1),
        )
    ),
    Case("Dropout: 1000 elements", lambda: dropout(1000, 0.1)),
    *(Case(f"KL divergence: {list(shape)}", functools.partial(kl_div, shape)) for shape in ((192, 8), (64, 1000))),
    *(
        Case(f"KL divergence from logits, training: {list(shape)}", functools.partial(kl_div_logits_training, shape))
        for shape in ((10000, 10), (256, 1000))
    ),
]
