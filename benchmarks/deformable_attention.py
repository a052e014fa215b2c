"""Deformable attention beside the `grid_sample` form that models ship with. Locations are uniformly random."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import ortops.torch
from benchmarks import engines
from benchmarks.contest import PYTORCH, Case, Contest, counted, feeds_of, stock_peers, training
from ortops._operators import DEFORMABLE_ATTENTION

ENCODER = ((100, 134), (50, 67), (25, 34), (13, 17))


@dataclass(frozen=True)
class Job:
    levels: tuple[tuple[int, int], ...]
    batch: int
    queries: int
    channels: int
    heads: int
    points: int
    trains: bool = False

    def case(self, target: float | None = None) -> Case:
        kind = "Deformable attention training" if self.trains else "Deformable attention"
        details = [
            f"batch {self.batch}",
            f"{self.queries} queries",
            f"{self.heads} heads of {self.channels}",
            f"{counted(self.points, 'point')} on {counted(len(self.levels), 'level')}"
            f" of up to {self.levels[0][0]} x {self.levels[0][1]}",
        ]
        return Case(f"{kind}: {', '.join(details)}", self.contest, target)

    @property
    def areas(self) -> list[int]:
        return [height * width for height, width in self.levels]

    def stock(self, value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        grids = 2 * locations - 1
        samples = []
        for level, (pixels, sides) in enumerate(zip(value.split(self.areas, 1), self.levels, strict=True)):  # type: ignore[no-untyped-call]
            image = pixels.permute(0, 2, 3, 1).reshape(-1, self.channels, *sides)
            samples.append(
                functional.grid_sample(image, grids[:, :, :, level].transpose(1, 2).flatten(0, 1), align_corners=False)
            )
        weights = weights.transpose(1, 2).reshape(self.batch * self.heads, 1, self.queries, -1)
        return (torch.cat(samples, 3) * weights).sum(3).view(self.batch, -1, self.queries).transpose(1, 2).contiguous()

    def contest(self) -> Contest:
        points = (self.batch, self.queries, self.heads, len(self.levels), self.points)
        inputs = {
            "value": torch.randn(self.batch, sum(self.areas), self.heads, self.channels),
            "sampling_locations": torch.rand(*points, 2),
            "attention_weights": torch.rand(points),
        }
        flops = 8.0 * inputs["attention_weights"].numel() * self.channels
        if self.trains:

            def ours(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
                return ortops.torch.deformable_attention(value, self.levels, None, locations, weights)

            peer = {PYTORCH: lambda: training(self.stock, inputs, list(inputs))}
            return Contest(lambda threads: training(ours, inputs, list(inputs), threads), peer, flops=3 * flops)

        def build(g: Any, values: dict[str, Any]) -> Any:
            levels = {
                "spatial_shapes": np.array(self.levels),
                "level_start_index": np.cumsum([0, *self.areas[:-1]]),
                "level_of_point": np.repeat(np.arange(len(self.levels)), self.points),
            }
            return DEFORMABLE_ATTENTION.emit(g, {**values, **levels})

        feeds = feeds_of({name: tensor if name == "value" else tensor.flatten(3, 4) for name, tensor in inputs.items()})
        model = engines.small_model(feeds, build)
        return Contest(
            lambda threads: engines.onnx_runtime(model, feeds, threads), stock_peers(self.stock, inputs), flops=flops
        )


_TARGETS = [
    ((ENCODER, 1, 17821, 32, 8, 4), 12, 15),
    ((ENCODER, 1, 300, 32, 8, 4), 5, 5),
    ((((60, 40),) * 4, 6, 9680, 32, 8, 4), 12, 15),
    ((((60, 40),) * 3, 1, 1450, 147, 7, 21), 8, 10),
]
CASES = [
    *(Job(*sizes).case(forward) for sizes, forward, _ in _TARGETS),
    *(Job(*sizes, trains=True).case(backward) for sizes, _, backward in _TARGETS),
]
SWEEP = [
    Job(((20, 20),), 1, 10, 32, 8, 4).case(),
    Job(((80, 80), (40, 40), (20, 20)), 4, 300, 16, 8, 3).case(),
    *(Job(ENCODER, 1, 17821, channels, 8, 4).case(10) for channels in (16, 24, 56)),
    Job(((60, 40),), 1, 5000, 5, 3, 1).case(),
    Job(((50, 50), (25, 25)), 2, 900, 256, 2, 8).case(),
]
