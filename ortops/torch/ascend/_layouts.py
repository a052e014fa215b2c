"""Ascend's five tensor layouts and its row statistics, as views that the attention operator takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ortops._operators.attention import BHSD, BSHD
from ortops.torch import _arguments
from ortops.torch.ascend._packing import Lengths, Packing, is_given

# With the heads split off and a batch axis for TND: the way to [B, N, S, D], and the way back.
_PERMS = {
    "BNSD": (BHSD, BHSD),
    "BSND": (BSHD, BSHD),
    "BSH": (BSHD, BSHD),
    "SBH": ((1, 2, 0, 3), (2, 0, 1, 3)),
    "TND": (BSHD, BSHD),
}
# An NPU repeats each row statistic to fill 32 bytes.
_COPIES = 8


class Layout:
    """The query, key and value of one call in `heads`, rope parts included, and the ways to and from them."""

    def __init__(
        self,
        operator: str,
        tensors: tuple[Tensor, Tensor, Tensor],
        ropes: tuple[Tensor | None, Tensor | None],
        head_num: int,
        input_layout: str,
        lengths: tuple[Lengths, Lengths],
        softmax_layout: str,
    ) -> None:
        if not isinstance(input_layout, str) or input_layout.upper() not in _PERMS:
            raise ValueError(f"{operator}: input_layout: expected one of {', '.join(_PERMS)}, got {input_layout!r}")
        self.operator, self._name = operator, input_layout.upper()
        self._perm, back = _PERMS[self._name]
        self.perms = {"query_perm": self._perm, "key_perm": self._perm, "value_perm": self._perm, "output_perm": back}
        self.head_num = _arguments.int64(operator, "head_num", _python_size(head_num))
        if self.head_num < 1:
            raise ValueError(f"{operator}: head_num: expected a positive number, got {head_num}")
        self.heads = self._read_heads(*tensors)
        # Where the rope parts begin.
        self.width = self.heads["query"].shape[3]
        self._append_ropes(*ropes)
        if (dtype := _arguments.autocast_dtype(tensors[0])) is not None:
            self.heads = {name: _arguments.autocast(tensor, dtype) for name, tensor in self.heads.items()}

        is_packed = self._name == "TND"
        if softmax_layout != "" and not (is_packed and softmax_layout == "TND"):
            raise ValueError(
                f"{operator}: softmax_layout: expected '', or 'TND' with input_layout 'TND', got {softmax_layout!r} "
                f"with input_layout {input_layout!r}"
            )
        if not is_packed and any(is_given(ends) for ends in lengths):
            raise ValueError(
                f"{operator}: actual_seq_qlen and actual_seq_kvlen: expected None with input_layout {input_layout!r}; "
                "they are for 'TND'"
            )
        self.packing = Packing(operator, *lengths, *tensors[:2]) if is_packed else None
        self._rows_by_token = softmax_layout == "TND"

    def shape(self, name: str) -> list[Any]:
        """The [B, N, S, D] of the query, key or value. A trace follows these."""
        return [self.heads[name].shape[axis] for axis in self._perm]

    def sizes(self, name: str) -> list[int]:
        """The same, for decisions."""
        return [_arguments.sizes_of(self.heads[name])[axis] for axis in self._perm]

    def count_scores(self) -> Any:
        if self.packing is not None:
            return self.head_num * self.packing.scores_per_head()
        batch, _, queries, _ = self.shape("query")
        return batch * self.head_num * queries * self.shape("key")[2]

    def merge(self, tensor: Tensor) -> Tensor:
        """From the operator's rank 4 to the caller's layout."""
        if self._name == "TND":
            return tensor.squeeze(0)
        if not self._name.endswith("H"):
            return tensor
        # Not `flatten`, which is exported with a -1 that an empty tensor does not determine.
        heads, width = _arguments.sizes_of(tensor)[2:]
        return tensor.reshape(tensor.shape[0], tensor.shape[1], heads * width)

    def read_output(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor that must be shaped like the result, in rank 4."""
        split = self._split(name, tensor, self.head_num)
        expected = [*_arguments.sizes_of(self.heads["query"])[:3], self.sizes("value")[3]]
        if list(_arguments.sizes_of(split)) != expected:
            shape = list(self.merge(torch.empty(expected, device="meta")).shape)
            raise ValueError(f"{self.operator}: {name}: expected the result's shape, {shape}, got {list(tensor.shape)}")
        return split

    def write_statistics(self, *statistics: Tensor) -> list[Tensor]:
        """From [B, N, Sq] to what an NPU returns."""
        if self.packing is None:
            rows = list(statistics)
        elif self._rows_by_token:
            rows = [statistic[0].transpose(0, 1) for statistic in statistics]
        else:
            places = self.packing.places_of_rows(self.head_num).flatten().to(statistics[0].device)
            flat = [statistic.flatten() for statistic in statistics]
            rows = [torch.zeros_like(row).scatter(0, places, row).view(-1, self.head_num) for row in flat]
        return [row.unsqueeze(-1).expand(*row.shape, _COPIES).contiguous() for row in rows]

    def read_statistic(self, name: str, statistic: Tensor) -> Tensor:
        """From what an NPU returns to [B, N, Sq]."""
        _arguments.expect_dense(self.operator, **{name: statistic})
        batch, heads, queries, _ = self.sizes("query")
        axes, expected = (
            ("[B, N, Sq, 8]", [batch, heads, queries, _COPIES])
            if self.packing is None
            else ("[T, N, 8]", [queries, heads, _COPIES])
        )
        if list(_arguments.sizes_of(statistic)) != expected:
            raise ValueError(
                f"{self.operator}: {name}: expected shape {axes} = {expected}, got {list(statistic.shape)}"
            )
        if statistic.dtype != torch.float32:
            raise TypeError(f"{self.operator}: {name}: expected float32, got {statistic.dtype}")
        rows = statistic[..., 0]
        if self.packing is None:
            return rows
        if self._rows_by_token:
            return rows.transpose(0, 1).unsqueeze(0)
        return rows.flatten()[self.packing.places_of_rows(self.head_num)].unsqueeze(0)

    def _read_heads(self, query: Tensor, key: Tensor, value: Tensor) -> dict[str, Tensor]:
        query = self._split("query", query, self.head_num)
        key_heads = None
        if self._name.endswith("H"):
            self._expect_rank("key", key)
            width, hidden = _arguments.sizes_of(query)[3], _arguments.sizes_of(key)[2]
            if width == 0 or hidden == 0 or hidden % width:
                raise ValueError(
                    f"{self.operator}: key: expected a last axis that holds whole heads of the query's width, {width}, "
                    f"got shape {list(key.shape)}"
                )
            key_heads = hidden // width
        heads = {
            "query": query,
            "key": self._split("key", key, key_heads),
            "value": self._split("value", value, key_heads),
        }
        batches = [_arguments.sizes_of(tensor)[self._perm[0]] for tensor in heads.values()]
        for name, batch in zip(heads, batches, strict=True):
            if batch != batches[0]:
                raise ValueError(f"{self.operator}: {name}: expected the query's batch size, {batches[0]}, got {batch}")
        return heads

    def _append_ropes(self, query_rope: Tensor | None, key_rope: Tensor | None) -> None:
        """`q . k + q_rope . k_rope` is the product of the joined vectors."""
        if query_rope is None and key_rope is None:
            return
        if query_rope is None or key_rope is None:
            raise ValueError(f"{self.operator}: query_rope and key_rope: expected both or neither, got one")
        widths = []
        for name, given in (("query", query_rope), ("key", key_rope)):
            own = self.heads[name]
            rope = self._split(f"{name}_rope", given, self.sizes(name)[1])
            if rope.dtype != own.dtype and _arguments.autocast_dtype(own) is None:
                raise TypeError(f"{self.operator}: {name}_rope: expected {own.dtype}, as {name}, got {rope.dtype}")
            widths.append(_arguments.sizes_of(rope)[3])
            if _arguments.sizes_of(rope)[:3] != _arguments.sizes_of(own)[:3] or widths[-1] != widths[0]:
                raise ValueError(
                    f"{self.operator}: {name}_rope: expected the shape of {name} with heads {widths[0]} wide, "
                    f"got {list(given.shape)}"
                )
            self.heads[name] = torch.cat([own, rope.to(own.dtype)], 3)

    def _expect_rank(self, name: str, tensor: Tensor) -> None:
        _arguments.expect_dense(self.operator, **{name: tensor})
        if tensor.dim() != len(self._name):
            raise ValueError(
                f"{self.operator}: {name}: expected rank {len(self._name)} with input_layout {self._name!r}, "
                f"got shape {list(tensor.shape)}"
            )

    def _split(self, name: str, tensor: Tensor, heads: int | None) -> Tensor:
        self._expect_rank(name, tensor)
        sizes = _arguments.sizes_of(tensor)
        is_merged = self._name.endswith("H")
        if heads is not None and (sizes[2] % heads if is_merged else sizes[self._name.index("N")] != heads):
            raise ValueError(
                f"{self.operator}: {name}: expected {heads} heads, for head_num {self.head_num} and input_layout "
                f"{self._name!r}, got shape {list(tensor.shape)}"
            )
        if heads is not None and is_merged:
            return tensor.reshape(tensor.shape[0], tensor.shape[1], heads, sizes[2] // heads)
        return tensor.unsqueeze(0) if self._name == "TND" else tensor


def _python_size(size: Any) -> Any:
    """`head_num` is often read from a shape, which the TorchScript tracer makes a tensor."""
    return size.item() if isinstance(size, Tensor) else size
