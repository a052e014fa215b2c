"""One Ascend attention call as calls of our operator: one, or one for each packed sequence if those need a mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ortops.torch import _arguments
from ortops.torch.ascend._layouts import Layout
from ortops.torch.ascend._packing import Packing
from ortops.torch.ascend._scores import Encoding, Visibility, band_arguments, dense_arguments

# In a packed call, each tensor's axis of tokens, and whether those are the queries (0) or the keys (1).
_TOKENS = {
    "query": (1, 0),
    "key": (1, 1),
    "value": (1, 1),
    "grad": (1, 0),
    "output": (1, 0),
    "row_max": (2, 0),
    "row_sum": (2, 0),
}


def shared_arguments(
    operator: str, scale: float, keep_prob: float, seed: int | Tensor | None, offset: int, **unsupported: Any
) -> dict[str, Any]:
    """What every call of the operator gets. Each `unsupported` argument must be None."""
    for name, given in unsupported.items():
        if given is not None:
            raise ValueError(f"{operator}: {name}: expected None, as it is not supported, got {type(given).__name__}")
    p = 1 - _arguments.probability(operator, "keep_prob", keep_prob)
    return {"scale": scale, "default_scale": 0, **_arguments.randomness(operator, p, seed, offset)}


def plan(
    layout: Layout,
    visibility: Visibility,
    encoding: Encoding,
    sink: Tensor | None,
    shared: Mapping[str, Any],
    saved: Mapping[str, Tensor],
) -> list[dict[str, Any]]:
    """The arguments of each call. `saved` holds the further tensors of a backward pass."""
    _check_shapes(layout, visibility, encoding, sink)
    tensors = {**layout.heads, **saved}
    shared = {**shared, **layout.perms, "sinks": sink}
    query, packing = tensors["query"], layout.packing
    if packing is None:
        scores = dense_arguments(visibility, encoding, query, layout.shape("query")[2], layout.shape("key")[2])
        return [{**tensors, **shared, **scores}]

    if not _arguments.is_tracing() and visibility.prefix is None and not query.is_meta:
        visibility.fold_mask_into_band(*packing.longest())
    is_square = packing.sizes is not None and all(queries == keys for queries, keys in packing.sizes)
    bottom_right = visibility.bottom_right and not is_square
    obstacle = _why_not_packed(visibility, encoding, bottom_right)
    if obstacle is None:
        band = band_arguments(visibility.band, bottom_right=bottom_right)
        return [{**tensors, **shared, **packing.edges, **band, "alibi_slopes": encoding.slopes}]
    if shared["dropout_p"] > 0:
        raise ValueError(
            f"{layout.operator}: keep_prob: expected 1 with input_layout 'TND' and {obstacle}, "
            f"got {1 - shared['dropout_p']:g}"
        )
    if packing.sizes is None:
        raise ValueError(
            f"{layout.operator}: actual_seq_qlen and actual_seq_kvlen: expected lists when compiling or exporting "
            f"{obstacle}, got tensors"
        )
    calls = []
    for index, (part, (queries, keys)) in enumerate(zip(_split(tensors, packing.sizes), packing.sizes, strict=True)):
        is_scored = index < packing.count and queries > 0 and keys > 0
        scores = dense_arguments(visibility, encoding, query, queries, keys, index) if is_scored else {}
        if index == 0 or queries > 0 or keys > 0:
            calls.append({**part, **shared, **scores})
    return calls


def join(parts: Sequence[Tensor], like: str) -> Tensor:
    """One result from those of each call, which hold their tokens as the operator's tensor named `like` does."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), _TOKENS[like][0])


def _split(tensors: Mapping[str, Tensor], sizes: Sequence[tuple[int, int]]) -> list[dict[str, Tensor]]:
    parts = {
        name: torch.split(tensor, [pair[_TOKENS[name][1]] for pair in sizes], _TOKENS[name][0])
        for name, tensor in tensors.items()
    }
    return [{name: pieces[index] for name, pieces in parts.items()} for index in range(len(sizes))]


def _why_not_packed(visibility: Visibility, encoding: Encoding, bottom_right: bool) -> str | None:
    """The kernel takes no mask or bias, and one set of slopes, for packed sequences."""
    if visibility.prefix is not None:
        return "a prefix"
    if visibility.hidden is not None:
        return "an atten_mask that is read (sparse_mode 2, 3 and 4 do not read it)"
    if encoding.slopes is not None and (not encoding.is_alibi or encoding.slopes.dim() == 2 or bottom_right):
        return "slopes in pse that are not plain ALiBi"
    return None


def _check_shapes(layout: Layout, visibility: Visibility, encoding: Encoding, sink: Tensor | None) -> None:
    """The operator would refuse most of these too, but not by the caller's names."""
    operator, packing = layout.operator, layout.packing
    batch, heads, queries, _ = layout.sizes("query")
    batch = batch if packing is None else packing.count
    _arguments.expect_dense_or_none(operator, sink=sink)
    for name, tensor, axes, shapes in (
        ("sink", sink, "[N]", [[heads]]),
        ("prefix", visibility.prefix, "[B]", [[batch]]),
        ("pse", encoding.slopes, "[N] or [B, N]", [[heads], [batch, heads]]),
    ):
        if tensor is not None and not any(list(_arguments.sizes_of(tensor)) == shape for shape in shapes):
            expected = " or ".join(map(str, shapes))
            raise ValueError(f"{operator}: {name}: expected shape {axes} = {expected}, got {list(tensor.shape)}")
    if packing is not None:
        _check_packed(operator, packing, visibility.hidden, encoding.bias)
        return
    full = [batch, heads, queries, layout.sizes("key")[2]]
    for name, tensor in (("atten_mask", visibility.hidden), ("pse", encoding.bias)):
        sizes = [] if tensor is None else list(_arguments.sizes_of(tensor))
        if len(sizes) > 4 or any(own != 1 and own != size for own, size in zip(sizes[::-1], full[::-1], strict=False)):
            raise ValueError(
                f"{operator}: {name}: expected a shape that broadcasts to [B, N, Sq, Skv] = {full}, got {sizes}"
                + ("; a compressed pse is not supported" if name == "pse" else "")
            )


def _check_packed(operator: str, packing: Packing, hidden: Tensor | None, bias: Tensor | None) -> None:
    if bias is not None:
        raise ValueError(
            f"{operator}: pse: expected slopes (pse_type 2 or 3) with input_layout 'TND', got a packed bias of shape "
            f"{list(bias.shape)}"
        )
    if hidden is None or packing.sizes is None:
        return
    sizes, longest = _arguments.sizes_of(hidden), packing.longest()
    if len(sizes) != 2 or sizes[0] < longest[0] or sizes[1] < longest[1]:
        raise ValueError(
            f"{operator}: atten_mask: expected the shape of the longest sequences, {longest}, or larger with "
            f"input_layout 'TND', got {list(sizes)}"
        )
