"""Deformable attention as detectors write it in PyTorch, with switches for each spelling and each near miss."""

import io
import warnings
from dataclasses import dataclass

import onnx
import torch
from torch import nn
from torch.nn import functional

HEADS, CHANNELS = 3, 4
WIDTH = HEADS * CHANNELS


@dataclass(frozen=True)
class Spelling:
    # Points of each level. `flat` keeps them on one axis, as RT-DETRv2 does; otherwise there is an axis of levels.
    points: tuple[int, ...] = (2, 2, 2)
    flat: bool = False
    split: bool = True
    boxes: bool = False
    discrete: bool = False
    constant_locations: bool = False
    # Each level is weighted and summed on its own, and the sums are added.
    accumulate: bool = False
    # The grid is computed in [-1, 1] and never exists in [0, 1].
    direct_grid: bool = False
    # Which intermediate is also an output.
    leak: str = ""
    softmax_axis: int = -1
    sampling: tuple[tuple[str, object], ...] = ()
    # Mistakes that keep every shape, so that only their meaning tells them from the real thing.
    twist: str = ""


class Layer(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling, total = spelling, sum(spelling.points)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.offsets = nn.Linear(WIDTH, HEADS * total * 2)
        self.weights = nn.Linear(WIDTH, HEADS * total)
        self.register_buffer("share", torch.tensor([[1 / n] for n in spelling.points for _ in range(n)]))
        self.register_buffer("fixed", torch.rand(2, 5, HEADS, total, 2))

    def locate(self, query, reference, sizes):
        spelling, (batch, queries, _) = self.spelling, query.shape
        axes = (sum(spelling.points),) if spelling.flat else (len(spelling.points), spelling.points[0])
        if spelling.constant_locations:
            return None, self.fixed.view(2, 5, HEADS, *axes, 2)
        offsets = self.offsets(query).view(batch, queries, HEADS, *axes, 2)
        if spelling.flat:
            boxes = reference[:, :, None, :1]
            return offsets, boxes[..., :2] + offsets * self.share * boxes[..., 2:] * 0.5
        boxes = reference[:, :, None, :, None]
        if spelling.boxes:
            return offsets, boxes[..., :2] + offsets / spelling.points[0] * boxes[..., 2:] * 0.5
        return offsets, boxes[..., :2] + offsets / sizes.flip(-1)[None, None, None, :, None, :]

    def sample(self, image, grid):
        if not self.spelling.discrete:
            return functional.grid_sample(image, grid, **{"align_corners": False, **dict(self.spelling.sampling)})
        images, channels, height, width = image.shape
        half = 0.0 if self.spelling.twist == "floor" else 0.5
        pixel = (grid * torch.tensor([[int(width), int(height)]]) + half).to(torch.int64)
        x = pixel[..., 0].clamp(0, int(height if self.spelling.twist == "clamp" else width) - 1)
        pixel = torch.stack([x, pixel[..., 1].clamp(0, int(height) - 1)], -1).reshape(images, -1, 2)
        rows = torch.arange(images).unsqueeze(-1).repeat(1, pixel.shape[1])
        if self.spelling.twist == "rows":
            rows = images - 1 - rows
        picked = image[rows, :, pixel[..., 1], pixel[..., 0]]
        return picked.transpose(1, 2).reshape(images, channels, grid.shape[1], grid.shape[2])

    def forward(self, query, memory, reference, shapes, sizes):
        spelling, (batch, queries, _) = self.spelling, query.shape
        twist, total, images = spelling.twist, sum(spelling.points), batch * HEADS
        value = self.value(memory).view(batch, -1, HEADS, CHANNELS)
        weights = self.weights(query).view(batch, queries, HEADS, total).softmax(spelling.softmax_axis)
        offsets, locations = self.locate(query, reference, sizes)
        grids = locations if spelling.discrete or spelling.direct_grid else 2 * locations - 1

        areas = [height * width for height, width in shapes]
        axis, source = (2, value.permute(0, 2, 3, 1).flatten(0, 1)) if spelling.flat else (1, value)
        if spelling.split:
            pieces = source.split(areas, axis)
        else:
            pieces = [
                source[(slice(None),) * axis + (slice(sum(areas[:i]), sum(areas[: i + 1])),)] for i in range(len(areas))
            ]
        if spelling.flat:
            grids = grids.transpose(1, 2).flatten(0, 1).split(list(spelling.points), -2)
        else:
            pieces = [piece.flatten(2) if twist == "value" else piece.flatten(2).transpose(1, 2) for piece in pieces]
            order = range(len(areas))[:: -1 if twist == "levels" else 1]
            grids = [grids[:, :, :, i].permute(*((2, 0) if twist == "heads" else (0, 2)), 1, 3, 4) for i in order]
            grids = [grid.flatten(0, 1) for grid in grids]
        samples = [
            self.sample(piece.reshape(images, CHANNELS, height, width), grid)
            for piece, grid, (height, width) in zip(pieces, grids, shapes, strict=True)
        ]

        shares = (weights if twist == "weights" else weights.transpose(1, 2)).reshape(images, 1, queries, total)
        if spelling.accumulate:
            parts = zip(samples, shares.split(list(spelling.points), -1), strict=True)
            first, *others = ((sample * share).sum(-1) for sample, share in parts)
            summed = sum(others, first)
        elif spelling.flat:
            summed = (torch.cat(samples, -1) * shares).sum(-1)
        else:
            product = torch.stack(samples, -1 if twist == "stack" else -2).flatten(-2) * shares
            summed = product.amax(-1) if twist == "max" else product.sum(-1)
        output = summed.view(batch, WIDTH, queries)
        output = output.reshape(batch, queries, WIDTH) if twist == "output" else output.transpose(1, 2)
        leaks = {"samples": samples[0], "weights": weights, "locations": locations, "offsets": offsets}
        return output, *([leaks[spelling.leak] + 1] if spelling.leak else [])


class Decoder(nn.Module):
    """Layers that sample one pyramid of feature maps around the same reference boxes."""

    def __init__(self, spelling, layers):
        super().__init__()
        self.levels = len(spelling.points)
        self.layers = nn.ModuleList(Layer(spelling) for _ in range(layers))

    def forward(self, query, image, reference):
        maps = [image]
        while len(maps) < self.levels:
            maps.append(functional.max_pool2d(maps[-1], 3, 2, 1))
        shapes = [level.shape[2:] for level in maps]
        sizes = torch.stack([torch.stack([torch.scalar_tensor(n) for n in shape]) for shape in shapes]).to(query.dtype)
        memory = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)
        leaks = []
        for layer in self.layers:
            update, *leaks = layer(query, memory, reference, shapes, sizes)
            query = query + update
        return query, *leaks


def example(spelling, batch=2, queries=5, height=7, width=10):
    generator = torch.Generator().manual_seed(0)
    return {
        "query": torch.randn(batch, queries, WIDTH, generator=generator).numpy(),
        "image": torch.randn(batch, WIDTH, height, width, generator=generator).numpy(),
        "reference": torch.rand(batch, queries, len(spelling.points), 4, generator=generator).numpy(),
    }


def export(spelling, dynamo=False, dynamic=(), layers=1, opset=18):
    """`dynamic` names the axes to leave open: batch, queries, height, width."""
    torch.manual_seed(0)
    module, feeds = Decoder(spelling, layers).eval(), example(spelling)
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    per_query = {0: "batch", 1: "queries"}
    axes = {"query": per_query, "image": {0: "batch", 2: "height", 3: "width"}, "reference": per_query}
    axes = {name: {axis: dim for axis, dim in dims.items() if dim in dynamic} for name, dims in axes.items()}
    options = {"input_names": list(feeds), "opset_version": opset, "dynamo": dynamo, "verbose": False}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if dynamo:
            return torch.onnx.export(module, inputs, dynamic_shapes=axes if dynamic else None, **options).model_proto
        torch.onnx.export(module, inputs, file := io.BytesIO(), dynamic_axes=axes, **options)
    return onnx.load_from_string(file.getvalue())
