"""The `TND` layout: sequences packed end to end, and the order of their row statistics."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortops.torch import _arguments

Lengths = Sequence[int] | Tensor | None


def is_given(integers: Any) -> bool:
    """`torch_npu` takes an empty list for None."""
    return integers is not None and not (isinstance(integers, (list, tuple)) and len(integers) == 0)


def known_integers(operator: str, name: str, given: Any) -> list[int] | None:
    """A list of integers from any sequence of them. None if they are tensors whose values a trace must not fix."""
    if not isinstance(given, (list, tuple)) or any(isinstance(item, Tensor) for item in given):
        tensor = _arguments.integer_tensor(operator, name, given)
        if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"{operator}: {name}: expected a list of integers, got {tensor.dtype} of shape {list(tensor.shape)}"
            )
        if _arguments.is_tracing() and isinstance(given, (Tensor, list, tuple)):
            return None
        given = tensor.tolist()
    return [_arguments.int64(operator, name, item) for item in given]


class Packing:
    """Where each sequence's queries and keys lie.

    Trailing zeros in the lengths leave tokens out. Those become two more sequences, one without keys and one without
    queries, so that their results are zeros.
    """

    def __init__(self, operator: str, query_ends: Lengths, key_ends: Lengths, query: Tensor, key: Tensor) -> None:
        self._queries = query.shape[0]
        query_edges, query_sizes = _read_ends(operator, "actual_seq_qlen", query_ends, query)
        key_edges, key_sizes = _read_ends(operator, "actual_seq_kvlen", key_ends, key)
        self.count, key_count = (_arguments.sizes_of(edges)[0] - 2 for edges in (query_edges, key_edges))
        if key_count != self.count:
            raise ValueError(
                f"{operator}: actual_seq_kvlen: expected as many entries as actual_seq_qlen, {self.count}, "
                f"got {key_count}"
            )
        self.edges = {
            "cu_seqlens_q": torch.cat([query_edges, query_edges[-1:]]),
            "cu_seqlens_k": torch.cat([key_edges[:-1], key_edges[-2:]]),
        }
        # The (queries, keys) of each sequence, unless they are inputs of a trace.
        self.sizes: list[tuple[int, int]] | None = None
        if query_sizes is not None and key_sizes is not None:
            self.sizes = list(zip([*query_sizes, 0], [*key_sizes[:-1], 0, key_sizes[-1]], strict=True))

    def longest(self) -> list[int]:
        """The most queries, and the most keys, of any sequence that takes part."""
        assert self.sizes is not None
        return [max(pair[side] for pair in self.sizes[: self.count]) for side in (0, 1)]

    def scores_per_head(self) -> Any:
        if self.sizes is not None:
            return sum(queries * keys for queries, keys in self.sizes)
        queries, keys = (edges[1:] - edges[:-1] for edges in self.edges.values())
        return (queries * keys).sum()

    def places_of_rows(self, heads: int) -> Tensor:
        """For each [N, T] row, its index in memory that holds each sequence's [N, Sq] in turn."""
        edges = self.edges["cu_seqlens_q"]
        endings = edges.new_zeros(self._queries + 1).scatter_add(0, edges[1:], torch.ones_like(edges[1:]))
        sequence = endings.cumsum(0)[:-1]
        first, length = edges[sequence], edges[sequence + 1] - edges[sequence]
        token, head = (torch.arange(size, device=edges.device) for size in (self._queries, heads))
        return first * (heads - 1) + head[:, None] * length + token


def _read_ends(operator: str, name: str, given: Lengths, tokens: Tensor) -> tuple[Tensor, list[int] | None]:
    """The edges from 0 on, and the sizes between them. The last sequence is the tokens that are left out."""
    if not is_given(given):
        raise ValueError(f"{operator}: {name}: expected cumulative lengths with input_layout 'TND', got {given}")
    known = known_integers(operator, name, given)
    if known is None:
        ends = _arguments.integer_tensor(operator, name, given).long().cpu()
        is_left_out = (ends == 0) & (ends.cumsum(0) == ends.sum())
        last = torch.where(ends[-1:] == 0, ends.new_zeros(1) + tokens.shape[0], ends[-1:])
        return torch.cat([ends.new_zeros(1), torch.where(is_left_out, ends.max(), ends), last]), None
    used = len(known)
    while used and known[used - 1] == 0:
        used -= 1
    edges = [0, *known[:used]]
    edges += edges[-1:] * (len(known) - used)
    for before, after in itertools.pairwise(edges):
        if after < before:
            raise ValueError(
                f"{operator}: {name}: expected cumulative lengths that never decrease, got {after} after {before}"
            )
    total = _arguments.sizes_of(tokens)[0]
    if edges[-1] > total or (edges[-1] < total and used == len(known)):
        raise ValueError(
            f"{operator}: {name}: expected lengths that end at the number of tokens, {total}, got {edges[-1]}"
        )
    edges.append(total)
    sizes = [after - before for before, after in itertools.pairwise(edges)]
    return _arguments.integer_tensor(operator, name, edges), sizes
