"""`npu_fusion_attention_v2` as a slow formula that writes every mask out, and seeded arguments for it."""

import functools
import itertools
import math

import torch

from tests.operators import formulas
from tests.operators.case import Draw, evaluate, in_float64
from tests.support.accuracy import Expected

# The pattern that an NPU wants beside the compressed modes.
PATTERN = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def in_layout(tensor, layout):
    """From [B, N, S, D]."""
    by_token = tensor.transpose(1, 2)
    merged = by_token.flatten(2)
    return {
        "BNSD": tensor,
        "BSND": by_token,
        "TND": by_token.flatten(0, 1),
        "BSH": merged,
        "SBH": merged.transpose(0, 1),
    }[layout]


def from_layout(tensor, layout, heads):
    if layout in ("BSH", "SBH"):
        tensor = (tensor if layout == "BSH" else tensor.transpose(0, 1)).unflatten(2, (heads, -1))
    return tensor if layout == "BNSD" else (tensor[None] if layout == "TND" else tensor).transpose(1, 2)


def arguments(draw, layout="BNSD", b=2, n=4, kv=2, q=19, k=70, d=16, dv=8, rope=0, **options):
    """For "TND", `q` and `k` list each sequence's length. An option may be a function of the `Draw`."""
    options = {name: value(draw) if callable(value) else value for name, value in options.items()}
    if layout == "TND":
        ends = {"actual_seq_qlen": list(itertools.accumulate(q)), "actual_seq_kvlen": list(itertools.accumulate(k))}
        b, q, k, options = 1, sum(q), sum(k), ends | options
    shapes = {"query": (n, q, d), "key": (kv, k, d), "value": (kv, k, dv)}
    if rope:
        shapes |= {"query_rope": (n, q, rope), "key_rope": (kv, k, rope)}
    tensors = {name: draw.leaf(in_layout(draw.noise(b, *shape), layout).contiguous()) for name, shape in shapes.items()}
    return {**tensors, "head_num": n, "input_layout": layout, "scale": 0.3, **options}


def _hidden(a, index, queries, keys):
    i, j, d = torch.arange(queries)[:, None], torch.arange(keys), keys - queries
    mask, mode = a.get("atten_mask"), a.get("sparse_mode", 0)
    if mask is None:
        return torch.tensor(False)
    before, after = a.get("pre_tokens", math.inf), a.get("next_tokens", math.inf)
    if mode in (5, 6):
        visible = (j <= i + d) | (j < a["prefix"][index])
    else:
        bands = [(j >= i + shift - before) & (j <= i + shift + after) for shift in (0, d)]
        visible = [bands[0], j >= 0, j <= i, j <= i + d, bands[1]][mode]
    if mode not in (0, 1, 5):
        return ~visible
    return ~visible | (_of_sequence(mask, index, 4)[..., :queries, :keys] != 0)


def _of_sequence(tensor, index, rank):
    return tensor[index if len(tensor) > 1 else 0] if tensor.dim() == rank else tensor


def _bias(a, index, queries, keys):
    pse, kind = a.get("pse"), a.get("pse_type", 1)
    if pse is None:
        return a["query"].new_zeros(())
    if kind < 2:
        return _of_sequence(pse, index, 4) * (float(torch.tensor(a["scale"])) if kind == 1 else 1)
    starts = [a.get(name, [0])[0] for name in ("kv_start_idx", "q_start_idx")]
    t = (torch.arange(keys) + starts[0] - torch.arange(queries)[:, None] - starts[1]).abs().to(pse.dtype)
    return -_of_sequence(pse, index, 2)[:, None, None] * (t if kind == 2 else t.sqrt())


def _sequences(a):
    """Each sequence's query, key and value as [N, S, D], and what is added to its scores."""
    layout, heads = a["input_layout"], a["head_num"]
    query = from_layout(a["query"], layout, heads)
    key_heads = a["key"].shape[-1] // query.shape[-1]
    key, value = (from_layout(a[name], layout, key_heads) for name in ("key", "value"))
    if "query_rope" in a:
        query = torch.cat([query, from_layout(a["query_rope"], layout, heads)], -1)
        key = torch.cat([key, from_layout(a["key_rope"], layout, key_heads)], -1)
    parts = zip(query, key, value, strict=True)
    if layout == "TND":
        edges = (itertools.pairwise([0, *a[name]]) for name in ("actual_seq_qlen", "actual_seq_kvlen"))
        spans = [(slice(*rows), slice(*columns)) for rows, columns in zip(*edges, strict=True)]
        parts = [(query[0, :, rows], key[0, :, columns], value[0, :, columns]) for rows, columns in spans]
    for index, (q, k, v) in enumerate(parts):
        sizes = (index, q.shape[1], k.shape[1])
        yield q, k, v, torch.where(_hidden(a, *sizes), -math.inf, _bias(a, *sizes))


def attention(terms=False, **a):
    outputs, first = [], 0
    for q, k, v, bias in _sequences(a):
        dropout = {"dropout_p": 1 - a.get("keep_prob", 1), "seed": a.get("seed"), "offset": a.get("offset", 0)}
        options = {"attn_mask": bias, "scale": a["scale"], "sinks": a.get("sink"), "first": first, "terms": terms}
        outputs.append(formulas.attention(q, k, v, **options, **dropout))
        first += q.shape[0] * q.shape[1] * k.shape[1]
    joined = torch.cat(outputs, 1)[None] if a["input_layout"] == "TND" else torch.stack(outputs)
    return in_layout(joined, a["input_layout"])


@torch.no_grad()
def statistics(**a):
    """`softmax_max` and `softmax_sum` in float32, as expanded views."""
    a, maxima, sums = in_float64(a), [], []
    for q, k, _, bias in _sequences(a):
        scores = q @ k.repeat_interleave(len(q) // len(k), 0).mT * a["scale"] + bias
        sink = a.get("sink", scores.new_full((len(q),), -math.inf))
        scores = torch.cat([scores, sink[:, None, None].expand(-1, q.shape[1], 1)], -1)
        maxima.append(scores.amax(-1))
        sums.append((scores - maxima[-1].nan_to_num(neginf=0)[..., None]).exp().sum(-1))

    def joined(rows):
        if a["input_layout"] != "TND":
            return torch.stack(rows)
        if a.get("softmax_layout") == "TND":
            return torch.cat(rows, 1).T
        return torch.cat([row.flatten() for row in rows]).view(-1, a["head_num"])

    return [rows.float()[..., None].expand(*rows.shape, 8) for rows in map(joined, (maxima, sums))]


def expectations(a):
    """An incoming gradient, and the output and gradients that the accuracy rule allows."""
    doubles = in_float64(a)
    with torch.no_grad():
        dy = Draw(seed=1).noise(*attention(**doubles).shape).to(a["query"].dtype)
    exact, plain = evaluate(attention, doubles, dy), evaluate(attention, a, dy)
    terms = evaluate(functools.partial(attention, terms=True), doubles, dy.abs())
    return dy, {name: Expected.by_rule(exact[name], plain[name], terms[name]) for name in exact}
