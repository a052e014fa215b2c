"""Each forward operator in plain PyTorch, for float64 and for devices without a kernel.

They take an operator's checked arguments by name. Autograd differentiates them, to any order. A `torch.where` before
a formula, besides the one after it, keeps NaN out of the gradient of an entry that must be exactly zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortops._operators.kl_div import REDUCTIONS
from ortops.torch._arguments import integer_tensor
from ortops.torch._operator import Arguments


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _scalar(number: float, like: Tensor) -> Tensor:
    """Rounded to float32, as the kernels get it."""
    return torch.full((), number, dtype=torch.float32, device=like.device).to(like.dtype)


def _mask_bytes(a: Arguments, shape: Sequence[Any]) -> Tensor:
    sizes = integer_tensor("DropoutMask", "shape", list(shape))
    packed: Tensor = torch.ops.ortops.dropout_mask(sizes, a["seed"], a["dropout_p"], a["offset"])
    return packed


def _drop(values: Tensor, p: float, packed: Tensor, index: Tensor | None = None) -> Tensor:
    if index is None:
        index = torch.arange(values.numel(), device=values.device).reshape(values.shape)
    if p >= 1 - 2**-25:  # 1 in float32
        return torch.where(index < 0, values, 0)
    byte = packed.to(values.device)[index // 8].long()
    return torch.where(byte // 2 ** (index % 8) % 2 == 1, values / (1 - _scalar(p, values)), 0)


def _softmax(logits: Tensor, dim: int) -> Tensor:
    hidden = (logits == -math.inf).all(dim, keepdim=True)
    return torch.where(hidden, 0, torch.where(hidden, 0, logits).softmax(dim))


def dropout(a: Arguments) -> Tensor:
    values: Tensor = a["input"]
    packed = a["mask"] if a["use_mask"] else _mask_bytes(a, values.shape)
    return _drop(_wide(values), a["dropout_p"], packed).to(values.dtype)


def softmax_dropout(a: Arguments) -> Tensor:
    logits = _wide(a["scores"])
    logits = logits * _scalar(a["scale"], logits)
    if a["bias"] is not None:
        logits = logits + a["bias"]
    if a["mask"] is not None:
        logits = torch.where(a["mask"], logits, -math.inf)
    output = _softmax(logits, a["axis"])
    if a["dropout_p"] > 0:
        output = _drop(output, a["dropout_p"], _mask_bytes(a, output.shape))
    return output.to(a["scores"].dtype)


def attention(a: Arguments) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    for name in ("key", "value"):
        if a[name].dtype != a["query"].dtype:
            raise TypeError(f"Attention: {name}: expected {a['query'].dtype}, the type of query, got {a[name].dtype}")
    query, key, value = (_wide(a[name]).permute(a[f"{name}_perm"]) for name in ("query", "key", "value"))
    heads = query.shape[1]
    key, value = (tensor.repeat_interleave(heads // max(tensor.shape[1], 1), 1) for tensor in (key, value))
    width = query.new_zeros(1) + query.shape[3]  # with an axis, as the exporters would round a scalar to float32
    scale = width.clamp(min=1).rsqrt() if a["default_scale"] else _scalar(a["scale"], query)
    scores = query * scale @ key.transpose(2, 3)
    if a["softcap"]:
        scores = (scores / _scalar(a["softcap"], scores)).tanh() * _scalar(a["softcap"], scores)
    distance, visible, bit_index = _attention_geometry(a, scores)
    if a["bias"] is not None:
        scores = scores + _merge_batch(a["bias"])
    if a["alibi_slopes"] is not None:
        scores = scores - a["alibi_slopes"].detach()[..., None, None].to(scores.dtype) * distance.abs()
    if a["mask"] is not None:
        visible = visible & _merge_batch(a["mask"])
    sinks = scores.new_full((), -math.inf) if a["sinks"] is None else a["sinks"][..., None, None].to(scores.dtype)
    logits = torch.cat([torch.where(visible, scores, -math.inf), sinks.expand(*scores.shape[:3], 1)], 3)
    weights = _softmax(logits, 3)[..., :-1]
    if a["dropout_p"] > 0:
        weights = _drop(weights, a["dropout_p"], _mask_bytes(a, weights.shape), bit_index)
    output = (weights @ value).permute(a["output_perm"]).contiguous()
    row_max = logits.detach().amax(3, keepdim=True)
    row_sum = (logits.detach() - torch.where(row_max == -math.inf, 0, row_max)).exp().sum(3)
    return output.to(a["query"].dtype), row_max.squeeze(3).float(), row_sum.float(), output.detach()


def _merge_batch(overlay: Tensor) -> Tensor:
    return overlay.flatten(0, -4) if overlay.dim() > 4 else overlay


def _attention_geometry(a: Arguments, scores: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each key's distance from each query, which keys the rules show, and for packed sequences each dropout bit."""
    _, heads, queries, keys = scores.shape
    row = torch.arange(queries, device=scores.device)[:, None]
    column = torch.arange(keys, device=scores.device)
    own_queries: Any = queries
    own_keys: Any = keys
    bit_index = None
    if a["cu_seqlens_q"] is not None:
        query_edges, key_edges = (a[name].to(scores.device).long() for name in ("cu_seqlens_q", "cu_seqlens_k"))
        sequence = (row >= query_edges[1:]).sum(1, keepdim=True)
        query_counts, key_counts = query_edges[1:] - query_edges[:-1], key_edges[1:] - key_edges[:-1]
        row, column = row - query_edges[sequence], column - key_edges[sequence]
        own_queries, own_keys = query_counts[sequence], key_counts[sequence]
        sizes = heads * query_counts * key_counts
        head = torch.arange(heads, device=scores.device)[:, None, None]
        bit_index = (sizes.cumsum(0) - sizes)[sequence] + (head * own_queries + row) * own_keys + column
    distance = column - row - (own_keys - own_queries if a["bottom_right"] else 0)
    right = min(a["window_right"], 0) if a["causal"] else a["window_right"]
    visible = (column >= 0) & (column < own_keys) & (distance >= -a["window_left"]) & (distance <= right)
    return distance, visible, None if bit_index is None else torch.where(visible, bit_index, 0)


def deformable_attention(a: Arguments) -> Tensor:
    value = _wide(a["value"]).transpose(1, 2)
    locations, weights = (
        a[name].to(value.dtype).transpose(1, 2) for name in ("sampling_locations", "attention_weights")
    )
    shapes, levels = (a[name].to(value.device).long() for name in ("spatial_shapes", "level_of_point"))
    areas = shapes[:, 0] * shapes[:, 1]
    starts = areas.cumsum(0) - areas if a["level_start_index"] is None else a["level_start_index"].to(value.device)
    sides = shapes[levels].flip(1)
    batch, heads, pixels, channels = value.shape
    padded = torch.cat([value, value.new_zeros(batch, heads, 1, channels)], 2)

    def inside(position: Tensor) -> Tensor:
        return torch.all((position > -1) & (position < sides), -1)

    def read(pixel: Tensor, counts: Tensor, share: Tensor) -> Tensor:
        index = torch.where(counts, starts[levels] + pixel[..., 1].long() * sides[:, 0] + pixel[..., 0].long(), pixels)
        samples = padded.gather(2, index.flatten(2)[..., None].expand(-1, -1, -1, channels)).reshape(
            *index.shape, channels
        )
        return torch.where(counts[..., None], samples * share[..., None], 0).sum(3)

    counts = locations.isfinite().all(-1) & (sides > 0).all(-1) if a["discrete"] else inside(locations * sides - 0.5)
    scaled, weights = torch.where(counts[..., None], locations, 0) * sides, torch.where(counts, weights, 0)
    if a["discrete"]:
        pixel = torch.minimum(scaled + 0.5, sides - 1).clamp(min=0).floor()
        output = read(pixel, counts, weights + 0 * pixel.sum(-1))  # the locations get a gradient, of zero
    else:
        low = (scaled - 0.5).floor().detach()
        fraction = scaled - 0.5 - low
        output = value.new_zeros(())
        for x, y in itertools.product((0, 1), repeat=2):
            corner = torch.stack([low[..., 0] + x, low[..., 1] + y], -1)
            share = (fraction[..., 0] if x else 1 - fraction[..., 0]) * (
                fraction[..., 1] if y else 1 - fraction[..., 1]
            )
            output = output + read(corner, counts & inside(corner), share * weights)
    return output.transpose(1, 2).flatten(2).to(a["value"].dtype)


def _loss(log_input: Tensor, target: Tensor, *, is_log: bool, like: Tensor, reduction: int) -> Tensor:
    impossible = (target.exp() if is_log else target) == 0
    safe = torch.where(impossible, 1, target)
    terms = (
        safe.exp() * (safe - torch.where(impossible, 0, log_input))
        if is_log
        else safe * (safe.log() - torch.where(impossible, 0, log_input))
    )
    terms = torch.where(impossible, 0, terms)
    if REDUCTIONS[reduction] == "mean":
        terms = terms.mean()
    elif REDUCTIONS[reduction] != "none":
        count = like.shape[0] if REDUCTIONS[reduction] == "batchmean" and like.dim() > 0 else 1
        terms = (terms.sum()[None] / count)[0]  # the TorchScript exporter divides two scalars in float32
    return terms.to(like.dtype)


def kl_div(a: Arguments) -> Tensor:
    return _loss(
        _wide(a["input"]), _wide(a["target"]), is_log=bool(a["log_target"]), like=a["input"], reduction=a["reduction"]
    )


def kl_div_logits(a: Arguments) -> Tensor:
    student, teacher = _wide(a["student"]), _wide(a["teacher"])
    student, teacher = ((logits / _scalar(a["temperature"], logits)).log_softmax(-1) for logits in (student, teacher))
    return _loss(student, teacher, is_log=True, like=a["student"], reduction=a["reduction"])
