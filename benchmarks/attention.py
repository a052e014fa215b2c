"""Attention beside PyTorch, OpenVINO, and each attention kernel that ONNX Runtime has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import ortops.torch
from benchmarks import engines, machine
from benchmarks.contest import PYTORCH, Case, Contest, counted, feeds_of, inference, stock_peers, training
from benchmarks.engines import Feeds, Runner
from benchmarks.timing import THREADS
from ortops._operators import ATTENTION


@dataclass(frozen=True)
class Job:
    batch: int
    heads: int
    length: int
    width: int
    key_heads: int | None = None
    queries: int | None = None
    causal: bool = False
    mask: str | None = None  # "padding" or "window", as a dense bool tensor
    dtype: torch.dtype = torch.float32
    trains: bool = False
    dropout: float = 0.0
    bfloat16_products: bool = False  # of float32 tensors. PyTorch gets its tensors already rounded
    bound: bool = False  # every ONNX Runtime session, ours too, has I/O binding

    def case(self, target: float | None = None, note: str = "") -> Case:
        details = [
            f"batch {self.batch}",
            f"{counted(self.heads, 'head')} of {self.width}",
            self.key_heads and counted(self.key_heads, "key head"),
            self.queries and counted(self.queries, "query", "queries"),
            counted(self.length, "key" if self.queries else "token"),
            self.causal and "causal",
            self.mask and f"{self.mask} mask",
            self.dropout and f"dropout {self.dropout}",
            self.dtype != torch.float32 and str(self.dtype).removeprefix("torch."),
            self.bfloat16_products and "bfloat16 products",
            self.bound and "I/O binding",
        ]
        kind = "Attention training" if self.trains else "Attention"
        return Case(f"{kind}: {', '.join(str(detail) for detail in details if detail)}", self.contest, target, note)

    def inputs(self) -> dict[str, Tensor]:
        keys = (self.batch, self.key_heads or self.heads, self.length, self.width)
        shapes = {
            "query": (self.batch, self.heads, self.queries or self.length, self.width),
            "key": keys,
            "value": keys,
        }
        inputs = {name: torch.randn(shape).to(self.dtype) for name, shape in shapes.items()}
        position = torch.arange(self.length)
        if self.mask == "padding":
            lengths = torch.arange(1, self.batch + 1) * self.length // self.batch
            inputs["mask"] = (position < lengths[:, None, None, None]).repeat(1, 1, self.length, 1)
        if self.mask == "window":
            inputs["mask"] = ((position[:, None] - position).abs() <= 64)[None, None]
        return inputs

    def contest(self) -> Contest:
        inputs = self.inputs()
        options: dict[str, Any] = {
            "is_causal": self.causal,
            "dropout_p": self.dropout,
            "enable_gqa": bool(self.key_heads),
        }
        stock = functools.partial(functional.scaled_dot_product_attention, **options)
        ours = functools.partial(ortops.torch.attention, **options)
        share = inputs["mask"].float().mean().item() if self.mask else 0.5 if self.causal else 1
        flops = 4 * inputs["query"].numel() * self.length * share
        if self.trains:
            learned = ("query", "key", "value")
            return Contest(
                lambda threads: training(ours, inputs, learned, threads),
                {PYTORCH: lambda: training(stock, inputs, learned)},
                flops=3.5 * flops,
                without_dropout=dataclasses.replace(self, dropout=0.0).contest if self.dropout else None,
            )
        traffic = 2 * (inputs["query"].nbytes + inputs["key"].nbytes)
        work = {"bytes": traffic} if flops < 8 * traffic else {"flops": flops}
        if self.bfloat16_products:
            rounded = {name: tensor.bfloat16() for name, tensor in inputs.items()}
            exports = stock_peers(stock, inputs, opset_23=True, openvino_precision="bf16")
            peers = {name: make for name, make in exports.items() if name.startswith("OpenVINO")}
            peers[PYTORCH] = lambda: inference(stock, rounded)
            return Contest(
                lambda threads: inference(functools.partial(ours, precision="bfloat16"), inputs, threads), peers, **work
            )
        if self.dtype == torch.bfloat16:  # which NumPy cannot feed to a session
            ours = functools.partial(ours, precision="bfloat16")
            return Contest(
                lambda threads: inference(ours, inputs, threads), {PYTORCH: lambda: inference(stock, inputs)}, **work
            )
        model = engines.small_model(feeds_of(inputs), lambda g, values: ATTENTION.emit(g, values, causal=self.causal))
        peers = stock_peers(stock, inputs, opset_23=True, onnx_runtime=self._onnx_runtime)
        if not self.key_heads:
            peers["MultiHeadAttention"] = lambda: self._multi_head_attention(inputs)
        if self.causal or self.queries == 1:
            peers["GroupQueryAttention"] = lambda: self._group_query_attention(inputs)
        return Contest(lambda threads: self._onnx_runtime(model, feeds_of(inputs), threads), peers, **work)

    def _onnx_runtime(self, model: bytes, feeds: Feeds, threads: int = THREADS) -> Runner:
        return (engines.bound_onnx_runtime if self.bound else engines.onnx_runtime)(model, feeds, threads)

    def _multi_head_attention(self, inputs: dict[str, Tensor]) -> Runner:
        given = {**inputs, "query": _merge_heads(inputs["query"])}
        if self.mask:
            given["mask"] = torch.where(inputs["mask"], 0, -torch.inf).to(self.dtype)
        if self.causal:
            given.update(key=_merge_heads(inputs["key"]), value=_merge_heads(inputs["value"]))

        def build(g: Any, values: dict[str, Any]) -> Sequence[Any]:
            names = ("query", "key", "value", "", "", "mask")
            attributes = {"num_heads": self.heads, "unidirectional": int(self.causal)}
            return list(
                g.node("MultiHeadAttention", [values.get(name) for name in names], attributes, 1, "com.microsoft")
            )

        return _MergedHeads(
            self._onnx_runtime(engines.small_model(feeds_of(given), build), feeds_of(given)), self.heads
        )

    def _group_query_attention(self, inputs: dict[str, Tensor]) -> Runner:
        """With its cache updated in place, as generation loops bind it."""
        new = self.queries or self.length
        feeds = {
            **feeds_of({name: _merge_heads(inputs[name][:, :, -new:]) for name in ("query", "key", "value")}),
            **feeds_of({"past_key": inputs["key"].clone(), "past_value": inputs["value"].clone()}),
            "last": np.full(self.batch, self.length - 1, np.int32),
            "total": np.array([self.length], np.int32),
        }
        attributes = {"num_heads": self.heads, "kv_num_heads": self.key_heads or self.heads}
        model = engines.small_model(
            feeds,
            lambda g, values: g.node("GroupQueryAttention", list(values.values()), attributes, 3, "com.microsoft"),
        )
        return _MergedHeads(engines.bound_onnx_runtime(model, feeds, caches=("past_key", "past_value")), self.heads)


def _merge_heads(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(2).contiguous()


@dataclass(frozen=True)
class _MergedHeads:
    """A runner that gives [B, S, H * D]. Each peer is timed in its own layout."""

    run: Callable[[], Sequence[Any]]
    heads: int

    def __call__(self) -> Sequence[Any]:
        return self.run()

    def as_pytorch(self, outputs: Sequence[Any]) -> list[Any]:
        return [outputs[0].reshape(*outputs[0].shape[:2], self.heads, -1).transpose(0, 2, 1, 3)]


CASES = [
    Job(1, 32, 256, 128).case(1.0),
    Job(8, 12, 384, 64).case(1.0),
    Job(1, 12, 2048, 64).case(1.0),
    Job(1, 9, 2048, 64, key_heads=3, causal=True).case(1.4),
    Job(16, 12, 512, 32, mask="padding").case(2),
    Job(1, 12, 4096, 64, mask="window").case(15),
    Job(1, 32, 4096, 128, key_heads=8, queries=1).case(2),
    Job(8, 12, 384, 64, trains=True).case(1.3),
    Job(1, 12, 2048, 64, causal=True, trains=True).case(1.3),
    Job(8, 12, 384, 64, trains=True, dropout=0.1).case(3),
    Job(1, 32, 256, 128, trains=True, dropout=0.1, dtype=torch.float16).case(1.7),
    *(
        Job(*shape, bfloat16_products=True).case(1.3)
        for shape in ((8, 12, 384, 64), (1, 12, 2048, 64))
        if "bfloat16" in machine.features()
    ),
]

SWEEP = [
    *(Job(1, 12, length, 64).case() for length in (1, 4, 16, 50, 128, 197, 577, 1000)),
    Job(1, 12, 1, 64, bound=True).case(),
    Job(1, 2, 6, 48).case(),
    Job(1, 2, 8192, 64).case(),
    *(Job(2, 8, 300, width).case() for width in (16, 24, 33, 40, 72, 80, 96, 127, 160, 256)),
    *(Job(batch, 8, length, 32).case() for batch, length in ((4, 100), (16, 7), (64, 16), (64, 49))),
    *(Job(1, 16, length, 64, key_heads=4, causal=True).case() for length in (16, 128, 700)),
    *(Job(1, 12, length, 64, queries=1).case() for length in (32, 512, 8192)),
    Job(1, 12, 32, 64, queries=1, bound=True).case(),
    Job(16, 16, 1000, 80, key_heads=2, queries=1).case(),
    *(Job(1, 12, 1151, width, queries=1).case() for width in (20, 63)),
    Job(1, 16, 2000, 128, queries=5).case(),
    *(Job(1, 4, length, 129, queries=325).case() for length in (2, 12)),
    *(Job(2, 12, length, 64, dtype=torch.float16).case() for length in (64, 512)),
    Job(1, 32, 2048, 128, key_heads=8, queries=1, dtype=torch.float16).case(),
    *(Job(2, 12, length, 64, dtype=torch.bfloat16).case() for length in (64, 512)),
    *(
        Job(*shape, trains=True).case()
        for shape in ((1, 1, 4096, 64), (1, 12, 16, 64), (32, 4, 32, 32), (2, 8, 300, 80), (1, 8, 512, 256))
    ),
]
