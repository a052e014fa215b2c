"""Each operator as a slow, obvious formula, with the arguments of its `ortops.torch` function.

They work in the type of their inputs, and share nothing with the package. With `terms=True` a formula drops every sign,
so that it and its autograd gradients give the sums of absolute terms that the accuracy rule speaks of.
`first` is the dropout index of the first element, for a part of a larger tensor.
"""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional

from tests.support.philox import kept


class _Graft(torch.autograd.Function):
    """The value of the first tensor with the gradient of the second."""

    @staticmethod
    def forward(ctx, value, carrier):
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, grad


def _unsigned(x):
    return _Graft.apply(x.detach().abs(), x)


def _change(x):
    """Zero, with the gradient of `x`."""
    return _Graft.apply(torch.zeros_like(x), x)


def _float32(number):
    return float(np.float32(number))


def _softmax(logits, dim, terms):
    hidden = logits.isneginf().all(dim, keepdim=True)
    weights = logits.masked_fill(hidden, 0).softmax(dim).masked_fill(hidden, 0)
    if not terms:
        return weights
    weights, change = weights.detach(), _change(logits)
    return weights * (1 + change + (weights * change).sum(dim, keepdim=True))


def _masked(logits, mask):
    if mask is None:
        return logits
    return logits + mask if mask.is_floating_point() else torch.where(mask, logits, -math.inf)


def dropout(input, p=0.5, training=True, *, seed=None, offset=0, mask=None, first=0, terms=False):
    input = _unsigned(input) if terms else input
    if not training or (p == 0 and mask is None):
        return input
    if mask is None:
        keep = kept(input.shape, p, seed, offset, first)
    else:
        keep = torch.from_numpy(np.unpackbits(mask.numpy(), bitorder="little"))[: input.numel()].view(input.shape) == 1
    return torch.where(keep & (p < 1), input * (1 / (1 - _float32(p)) if p < 1 else 0), 0)


def softmax_dropout(scores, mask=None, *, scale=1.0, p=0.0, training=True, dim=-1, terms=False, **randomness):
    weights = _softmax(_masked(scores * _float32(scale), mask), dim, terms)
    return dropout(weights, p, training, **randomness).to(scores.dtype)


def attention(query, key, value, *, layout="BHSD", cu_seqlens_q=None, cu_seqlens_k=None, **options):
    if layout == "BHSD":
        return _attend(query, key, value, **options)
    heads = [tensor.transpose(-3, -2) for tensor in (query, key, value)]
    if layout == "BSHD":
        return _attend(*heads, **options).transpose(-3, -2)
    edges = (itertools.pairwise(e) for e in (cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k))
    outputs, first = [], 0
    for rows, columns in zip(*edges, strict=True):
        q, k, v = heads[0][:, slice(*rows)], heads[1][:, slice(*columns)], heads[2][:, slice(*columns)]
        outputs.append(_attend(q, k, v, first=first, **options))
        first += q.shape[0] * q.shape[1] * k.shape[1]
    return torch.cat(outputs, 1).transpose(0, 1)


def _attend(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    window=(None, None),
    align="top_left",
    alibi_slopes=None,
    sinks=None,
    softcap=None,
    terms=False,
    **randomness,
):
    def per_query_head(tensor):
        heads, own = (t.shape[-3] if t.dim() > 2 else 1 for t in (query, tensor))
        return tensor[..., torch.arange(heads) // (heads // own), :, :] if 1 < own < heads else tensor

    key, value = per_query_head(key), per_query_head(value)
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else _float32(scale)
    scores = query @ key.mT * scale
    if terms:
        scores = _Graft.apply(scores.detach(), _unsigned(query) @ _unsigned(key).mT * abs(scale))
        value = _unsigned(value)
    scores = scores.expand(*torch.broadcast_shapes(scores.shape[:-2], value.shape[:-2]), -1, -1)
    if softcap is not None:
        scores = _float32(softcap) * torch.tanh(scores / _float32(softcap))
    scores = _masked(scores, attn_mask)

    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries if align == "bottom_right" else 0)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs()
    left, right = (math.inf if side is None else side for side in window)
    scores = scores.masked_fill((ahead < -left) | (ahead > right) | ((ahead > 0) & is_causal), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights = _softmax(scores, -1, terms)[..., :keys]
    return dropout(weights, dropout_p, **randomness).to(value.dtype) @ value


def _points(sampling_locations, spatial_shapes, points_per_level):
    """Locations as [B, Q, H, N, 2], the number of points in each level, and each point's (width, height)."""
    shapes = torch.as_tensor(spatial_shapes).long()
    counts = points_per_level or [sampling_locations.shape[4]] * len(shapes)
    sides = shapes.flip(1).repeat_interleave(torch.tensor(counts), 0)
    return sampling_locations.flatten(3, -2), counts, sides


def near_a_cell_edge(sampling_locations, spatial_shapes, points_per_level=None, **_):
    """Where the location gradient jumps, so that either side's is right."""
    locations, _, sides = _points(sampling_locations.detach().double(), spatial_shapes, points_per_level)
    pixels = locations * sides - 0.5
    near = ((pixels - pixels.round()).abs() < 1e-4).any(-1, keepdim=True)
    return near.expand_as(pixels).reshape(sampling_locations.shape)


def deformable_attention(
    value,
    spatial_shapes,
    level_start_index,
    sampling_locations,
    attention_weights,
    *,
    points_per_level=None,
    mode="bilinear",
    terms=False,
):
    # A half grid would lose whole pixels, and leave the rule no teeth.
    wide = torch.promote_types(value.dtype, torch.float32)
    locations, counts, sides = _points(sampling_locations.to(wide), spatial_shapes, points_per_level)
    values, weights = value.to(wide), attention_weights.to(wide).flatten(3)
    if terms:
        # A location's gradient is the difference of two neighbours, times the level's side.
        values, weights = _unsigned(values), _unsigned(weights) * (1 + 2 * (_change(locations) * sides).sum(-1))
        locations = locations.detach()
    batch, _, heads, channels = value.shape
    output, start = 0, 0
    for level, (points, shares) in enumerate(zip(locations.split(counts, 3), weights.split(counts, 3), strict=True)):
        height, width = (int(side) for side in spatial_shapes[level])
        start = start if level_start_index is None else int(level_start_index[level])
        image = values[:, start : start + height * width].permute(0, 2, 3, 1)
        start += height * width
        if height * width:
            sample = _bilinear if mode == "bilinear" else _discrete
            samples, counted = sample(
                image.reshape(batch * heads, channels, height, width), points.transpose(1, 2).flatten(0, 1)
            )
            shares = torch.where(counted, shares.transpose(1, 2).flatten(0, 1), 0)
            output = output + (samples * shares[:, None]).sum(-1)
    return output.reshape(batch, heads * channels, locations.shape[1]).mT.to(value.dtype)


def _bilinear(image, points):
    sides = torch.tensor([image.shape[3], image.shape[2]])
    pixels = points * sides - 0.5
    counted = ((pixels > -1) & (pixels < sides)).all(-1)
    grid = 2 * torch.where(counted[..., None], points, -3) - 1
    return functional.grid_sample(image, grid, padding_mode="zeros", align_corners=False), counted


def _discrete(image, points):
    images, _, height, width = image.shape
    counted = points.isfinite().all(-1)
    x, y = ((points[..., i].nan_to_num() * n + 0.5).clamp(0, n - 1).long() for i, n in enumerate((width, height)))
    samples = image[torch.arange(images)[:, None, None], :, y, x].permute(0, 3, 1, 2)
    return samples + 0 * _change(points).sum(-1)[:, None], counted


def _reduced(losses, reduction, batch):
    if reduction in ("none", 0):
        return losses
    return losses.mean() if reduction in ("mean", 1) else losses.sum() / (batch if reduction == "batchmean" else 1)


def kl_div(input, target, *, reduction="mean", log_target=False, terms=False):
    impossible = target.isneginf() if log_target else target == 0
    safe = target.masked_fill(impossible, 1)
    probability, log = (safe.exp(), safe) if log_target else (safe, safe.log())
    own = torch.where(impossible, 0, input)
    losses = probability * (_unsigned(log) + _unsigned(own) if terms else log - own)
    return _reduced(torch.where(impossible, 0, losses), reduction, len(input) if input.dim() else 1)


def kl_div_logits(student, teacher, *, temperature=1.0, reduction="batchmean", terms=False):
    logits = [tensor / _float32(temperature) for tensor in (student, teacher)]
    logs = [tensor.log_softmax(-1) for tensor in logits]
    if not terms:
        return kl_div(*logs, reduction=reduction, log_target=True)

    def unsigned_log(logit, log):
        change = _change(logit)
        # The logarithm of a sum near 1 carries the sum's rounding, however small the logarithm is.
        return 1 + log.detach().nan_to_num(neginf=0).abs() + change + (log.detach().exp() * change).sum(-1, True)

    losses = _softmax(logits[1], -1, terms) * sum(map(unsigned_log, logits, logs))
    return _reduced(losses, reduction, len(student) if student.dim() else 1)
