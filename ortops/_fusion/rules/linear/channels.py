"""Follows each channel of a token through the nodes that only move elements, by moving an array the same way."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.graph.dims import Shape, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import RESHAPES, attribute, op_of, operand, optional_input
from ortops._fusion.graph.shape_rules import permutation

CUTS = frozenset({"Slice", "Split", "Gather", "SequenceAt"})


@dataclass(frozen=True, eq=False)
class Channels:
    """What a tensor holds for every token."""

    # Of the tensor's rank, with length 1 along the axes of the tokens.
    array: NDArray[Any]
    # Where each of the token axes is now.
    tokens: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.array.ndim) if axis not in self.tokens)

    @property
    def has_tokens_first(self) -> bool:
        return self.tokens == tuple(range(len(self.tokens)))


def after_tokens(rank: int, array: NDArray[Any]) -> Channels:
    return Channels(array.reshape((1,) * rank + array.shape), tuple(range(rank)))


def source_of(value: ir.Value) -> ir.Value:
    """The tensor that a node which moves elements takes `value` from."""
    node = value.producer()
    assert node is not None
    split = operand(node).producer()
    return operand(split if split is not None and op_of(split) == "SplitToSequence" else node)


def results_of(node: ir.Node) -> list[ir.Value]:
    """The outputs of a node, or the pieces that are taken from them if they are a sequence."""
    if op_of(node) != "SplitToSequence":
        return list(node.outputs)
    return [reader.outputs[0] for reader in node.outputs[0].consumers()]


def moved(facts: Facts, result: ir.Value, channels: Channels) -> Channels | None:
    """The channels of `result`, given those of `source_of(result)`."""
    node = result.producer()
    op, before, after = op_of(node), facts.shape(source_of(result)), facts.shape(result)
    if node is None or before is None or after is None:
        return None
    if op == "Transpose":
        perm = permutation(node, len(before))
        return Channels(channels.array.transpose(perm), tuple(map(perm.index, channels.tokens)))
    if op in RESHAPES:
        found = regrouped(channels, after, [before[: len(channels.tokens)]])
        is_settled = channels.has_tokens_first and op not in ("Squeeze", "Unsqueeze")
        return found or (None if is_settled else _reshaped(channels, before, after))
    picks = cuts_of(facts, result) if op in CUTS else None
    if picks is None or any(axis in channels.tokens for axis in picks):
        return None
    array, tokens = channels.array, channels.tokens
    for axis, indices in picks.items():
        array = array.take(indices, axis)
        tokens = tuple(token + (indices.ndim - 1) * (token > axis) for token in tokens)
    return Channels(array, tokens)


def regrouped(channels: Channels, shape: Shape, choices: Iterable[Shape]) -> Channels | None:
    """The channels after a reshape to `shape`, if the tokens are in front and get one of these shapes."""
    for tokens in choices if channels.has_tokens_first else ():
        rest = static(shape[len(tokens) :])
        if shape[: len(tokens)] == tokens and rest and math.prod(rest) == channels.array.size:
            return after_tokens(len(tokens), channels.array.reshape(rest))
    return None


def _reshaped(channels: Channels, before: Shape, after: Shape) -> Channels | None:
    """A reshape that keeps each token axis, wherever it is, and regroups only the channels between two of them."""
    sizes: list[int] = []
    places: dict[int, int] = {}
    for token in sorted(channels.tokens):
        in_front = math.prod(channels.array.shape[:token])
        for size in after[len(sizes) :]:
            if not isinstance(size, int) or (math.prod(sizes) == in_front and size == before[token]):
                break
            sizes.append(size)
        if math.prod(sizes) != in_front or after[len(sizes) : len(sizes) + 1] != (before[token],):
            return None
        places[token] = len(sizes)
        sizes.append(1)
    rest = static(after[len(sizes) :])
    if rest is None or math.prod((*sizes, *rest)) != channels.array.size:
        return None
    return Channels(channels.array.reshape((*sizes, *rest)), tuple(places[token] for token in channels.tokens))


def cuts_of(facts: Facts, result: ir.Value) -> dict[int, NDArray[np.int64]] | None:
    """For the result of one of `CUTS`, the indices that it takes along each axis, as `numpy.take` reads them."""
    node, shape = result.producer(), facts.shape(source_of(result))
    if node is None or shape is None:
        return None
    if op_of(node) == "Slice":
        return _slices(facts, node, shape)
    splitter = operand(node).producer() if op_of(node) == "SequenceAt" else node
    if splitter is None or op_of(splitter) not in ("Gather", "Split", "SplitToSequence"):
        return None
    axis = range(len(shape))[attribute(splitter, "axis", 0)]
    if not isinstance(length := shape[axis], int):
        return None
    if op_of(node) == "Gather":
        indices = facts.constant(operand(node, 1))
        return None if indices is None or np.any((indices < -length) | (indices >= length)) else {axis: indices}
    if op_of(node) == "Split":
        lengths = static((facts.shape(piece) or [None] * len(shape))[axis] for piece in node.outputs)
        pieces = None if lengths is None else np.split(np.arange(length), np.cumsum(lengths[:-1], dtype=int))
        return None if pieces is None else {axis: pieces[node.outputs.index(result)]}
    pieces, position = _sequence(facts, splitter, length), facts.scalar(operand(node, 1))
    return (
        {axis: pieces[int(position)]} if pieces and position is not None and abs(position + 0.5) < len(pieces) else None
    )


def _slices(facts: Facts, node: ir.Node, shape: Shape) -> dict[int, NDArray[np.int64]] | None:
    starts, ends, axes, steps = (facts.integers(node, index) for index in range(1, 5))
    if not starts or not ends or axes is None or steps is None or any(step < 1 for step in steps):
        return None
    picks = {}
    for index, axis in enumerate(axes or range(len(starts))):
        if not isinstance(length := shape[axis], int):
            return None
        picks[axis % len(shape)] = np.arange(length)[starts[index] : ends[index] : steps[index] if steps else 1]
    return picks


def _sequence(facts: Facts, node: ir.Node, length: int) -> list[NDArray[np.int64]] | None:
    indices, given = np.arange(length), optional_input(node, 1)
    if given is None:
        return list(indices[:, None] if attribute(node, "keepdims", 1) else indices)
    sizes = facts.constant(given)
    if sizes is None or np.any(sizes < 1):
        return None
    return np.split(indices, np.cumsum(sizes[:-1]) if sizes.ndim else indices[sizes.item() :: sizes.item()])
