"""Output shapes from input shapes, for PyTorch's tracers, the exporters and `fuse` alike.

Each of those has its own kind of size, and so passes its own `broadcast`. Shapes come by input name; absent inputs are
left out. Nothing is checked here: that is the job of each operator's `check.cc`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortops._operators.kl_div import REDUCTIONS

Shape = tuple[Any, ...]
Shapes = Mapping[str, Sequence[Any]]
Attributes = Mapping[str, Any]
Broadcast = Callable[[list[Shape]], Shape]
Rule = Callable[[Shapes, Attributes, Broadcast], list[Shape]]

# The inputs of attention that broadcast with its scores.
OVERLAYS = ("mask", "bias", "faint_bias")


def attention(shapes: Shapes, attributes: Attributes, broadcast: Broadcast) -> list[Shape]:
    query, key, value = (
        [shapes[name][axis] for axis in attributes[f"{name}_perm"]] for name in ("query", "key", "value")
    )
    overlays = [tuple(shapes[name][:-1]) for name in OVERLAYS if name in shapes]
    rows = tuple(broadcast([tuple(query[:3]), (key[0], 1, 1), (value[0], 1, 1), *overlays])[-3:])
    output = tuple((*rows, value[3])[axis] for axis in attributes["output_perm"])
    return [output, rows, rows, output]


def deformable_attention(shapes: Shapes, attributes: Attributes, broadcast: Broadcast) -> list[Shape]:
    batch, _, heads, channels = shapes["value"]
    return [(batch, shapes["sampling_locations"][1], heads * channels)]


def softmax_dropout(shapes: Shapes, attributes: Attributes, broadcast: Broadcast) -> list[Shape]:
    return [broadcast([tuple(shapes[name]) for name in ("scores", "mask", "bias") if name in shapes])]


def dropout(shapes: Shapes, attributes: Attributes, broadcast: Broadcast) -> list[Shape]:
    return [tuple(shapes["input"])]


def kl_div(shapes: Shapes, attributes: Attributes, broadcast: Broadcast) -> list[Shape]:
    """From log-probabilities or from logits."""
    is_reduced = REDUCTIONS[attributes["reduction"]] != "none"
    return [() if is_reduced else broadcast([tuple(shape) for shape in shapes.values()])]
