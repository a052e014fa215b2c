"""Attention around every edge: tiles of 64, vectors of 4, 8 and 16, and each path that a shape or mask selects."""

import itertools
import math

import torch

from tests.operators.case import cases


def heads(draw, b=2, h=2, kv=None, q=70, k=None, d=16, dv=None, gain=1, **options):
    """Query, key and value in `options["layout"]`. For "THD", `q` and `k` list each sequence's length."""
    kv, k, dv = (given if given is not None else default for given, default in ((kv, h), (k, q), (dv, d)))
    layout = options.get("layout", "BHSD")
    if layout == "THD":
        options = {
            "cu_seqlens_q": torch.tensor([0, *itertools.accumulate(q)], dtype=torch.int32),
            "cu_seqlens_k": None if k is q else [0, *itertools.accumulate(k)],
            **options,
        }
        q, k = sum(q), sum(k)

    def one(count, length, width, factor=1):
        sizes = {"B": b, "H": count, "S": length, "T": length, "D": width}
        return draw.leaf(factor * draw.noise(*(sizes[axis] for axis in layout)))

    return {"query": one(h, q, d, gain), "key": one(kv, k, d), "value": one(kv, k, dv), **options}


def exact_in_any_precision(draw):
    """Feeds and attributes of a node. The factors are small integers, and the weights powers of two."""
    sizes = {"query": (2, 4, 19, 6), "key": (2, 2, 23, 6), "value": (2, 2, 23, 5)}
    feeds = {name: draw.normal(*shape).detach().round() for name, shape in sizes.items()}
    return feeds, {"default_scale": 0, "scale": math.log(2), "causal": 1, "precision": 16}


def shaped(query, key, value):
    return {
        name: lambda draw, shape=shape: draw.normal(*shape)
        for name, shape in (("query", query), ("key", key), ("value", value))
    }


def slopes(count):
    return 2.0 ** (-8 * torch.arange(1, count + 1) / count)


def padding(keys, *lengths):
    return (torch.arange(keys) < torch.tensor(lengths)[:, None])[:, None, None]


def band(length, width):
    return (torch.arange(length) - torch.arange(length)[:, None]).abs() <= width


def ramp(keys, step):
    """Scores that keep rising, or falling, so that the running maximum moves in every tile, or never."""
    return lambda draw: draw.leaf(step * (torch.arange(keys) - (keys - 1) * (step > 0)), torch.float32)


def lowest(visible):
    """The mask that `transformers` builds."""
    return lambda draw: torch.where(visible, 0, torch.finfo(draw.dtype).min).to(draw.dtype)


def sinks(count, dtype=None):
    return lambda draw: draw.normal(count, dtype=dtype)


DROP = {"dropout_p": 0.25, "seed": 2**40 + 7, "offset": 2**33 + 5}
CACHE = {"is_causal": True, "align": "bottom_right"}
PACKED = {"layout": "THD", "q": [5, 0, 64, 1, 70, 3], "k": [9, 4, 65, 130, 33, 0]}
LENGTHS = [(1, 1), (2, 3), (3, 4), (4, 5), (5, 7), (7, 8), (8, 9), (9, 15), (15, 16), (16, 17), (17, 31), (31, 33)]
LENGTHS += [(32, 48), (33, 63), (63, 64), (64, 65), (65, 127), (127, 128), (128, 129), (129, 1), (193, 192)]
WIDTHS = [(1, 1), (3, 5), (4, 7), (8, 9), (15, 17), (24, 48), (33, 31), (64, 64), (80, 65), (128, 96), (257, 272)]
WINDOWS = [(0, 0), (1, 0), (63, 0), (64, 64), (None, 5), (17, None), (-3, 70), (70, -3), (-5, 2), (10**12, 10**12)]
MASK_SHAPES = [(), (90,), (70, 1), (70, 90), (3, 1, 90), (2, 1, 1, 90), (2, 1, 70, 90), (1, 3, 70, 1), (2, 3, 70, 90)]
MASKED = {"h": 3, "k": 90}
BANDED = {"b": 1, "q": 257, "k": 321}

SIZES = {
    **{f"{q}x{k}": {"q": q, "k": k} for q, k in LENGTHS},
    **{f"width-{d}-{dv}": {"b": 1, "q": 37, "k": 67, "d": d, "dv": dv} for d, dv in WIDTHS},
    **{
        f"group-{h}-{kv}-of-{q}": {"h": h, "kv": kv, "q": q, "k": 70} for h, kv in ((6, 2), (5, 1)) for q in (1, 13, 65)
    },
    "group-wider-than-a-tile": {"b": 1, "h": 71, "kv": 1, "q": 1, "k": 70},
    "group-of-32-queries": {"h": 6, "kv": 2, "q": 32, "k": 70, **CACHE, **DROP},
    **{f"decode-{k}": {"b": 1, "h": 4, "kv": 2, "q": 1, "k": k, "d": 32} for k in (960, 1023, 1024, 1025, 2100)},
    "decode-wide": {"b": 1, "q": 1, "k": 300, "d": 128, "layout": "BSHD"},
    **{f"decode-width-{d}": {"q": 1, "k": 150, "d": d, "dv": d + 1} for d in (5, 20, 63, 129)},
    "decode-prefetched": {"b": 3, "h": 4, "q": 1, "k": 500, "d": 24},
    **{f"few-keys-{k}": {"h": 4, "kv": 2, "q": 75, "k": k, "d": 33, "scale": 0.3} for k in (2, 4, 5)},
    **{f"one-tile-BSHD-{d}": {"h": 3, "q": 13, "k": 12, "d": d, "layout": "BSHD"} for d in (3, 13, 32, 39)},
    "many-short-heads": {"b": 9, "h": 8, "q": 49, "d": 24, "attn_mask": padding(49, *range(0, 49, 6))},
    "decode-causal": {"b": 1, "h": 4, "kv": 1, "q": 3, "k": 1600, **CACHE, "sinks": sinks(4), **DROP},
    "decode-window": {"b": 1, "q": 2, "k": 2100, **CACHE, "window": (100, 0), "alibi_slopes": slopes(2)},
    "decode-padded": {"q": 1, "k": 1600, "attn_mask": padding(1600, 0, 700)},
    "decode-lowest": {"q": 1, "k": 1600, "attn_mask": lowest(~padding(1600, 1100, 3))},
    **{f"blocks-{h}": {"b": 1, "h": h, "q": 2, "k": 1030, "d": 4} for h in (63, 64)},
    "strips": {"b": 1, "kv": 1, "q": 390, "k": 450, "d": 24, "dv": 40, **CACHE, "sinks": sinks(2)},
    "strips-sharp": {"b": 1, "h": 1, "q": 433, "d": 72, "gain": 30},
    "strips-capped": {"b": 1, "h": 1, "q": 384, "d": 8, "softcap": 3.0, "alibi_slopes": slopes(1)},
    "many-blocks": {"b": 3, "h": 4, "q": 400, "k": 70, "d": 8},
    "bands": BANDED,
    "bands-just": {"b": 1, "h": 7, "q": 256, "d": 8},
    "bands-not-for-8-heads": {"b": 1, "h": 8, "q": 256, "d": 8},
    "bands-not-for-255": {"b": 1, "h": 1, "q": 255, "k": 256},
    "bands-causal-grouped": {**BANDED, "h": 3, "kv": 1, **CACHE, **DROP, "sinks": sinks(3)},
    "bands-window": {"b": 1, "h": 1, "q": 600, "window": (70, 10)},
    "bands-bias": {**BANDED, "attn_mask": lambda draw: draw.normal(257, 321)},
    "bands-key-bias": {**BANDED, "attn_mask": lambda draw: draw.normal(321)},
    "bands-query-bias": {**BANDED, "attn_mask": lambda draw: draw.normal(257, 1), "sinks": sinks(2)},
}

RULES = {
    **{
        f"causal-{align}-{q}x{k}": {"q": q, "k": k, "is_causal": True, "align": align}
        for align in ("top_left", "bottom_right")
        for q, k in ((64, 64), (65, 130), (150, 17))
    },
    **{f"window-{left}-{right}": {"b": 1, "q": 140, "k": 200, "window": (left, right)} for left, right in WINDOWS},
    "window-causal-cache": {"q": 67, "k": 200, "window": (40, 9), **CACHE},
    **{f"scale-{scale}": {"scale": scale} for scale in (0.0, -0.3, 1.0)},
    "sharp": {"k": 200, "gain": 12},
    **{f"sharp-width-{d}-of-{q}": {"b": 1, "q": q, "k": 200, "d": d, "gain": 30} for q, d in ((70, 256), (5, 512))},
    "rising": {"k": 300, "attn_mask": ramp(300, 0.25)},
    "rising-slowly": {"k": 300, "attn_mask": ramp(300, 0.05)},
    "falling": {"k": 300, "attn_mask": ramp(300, -0.5)},
    **{f"softcap-{cap}": {"softcap": cap, "gain": 3} for cap in (0.5, 5.0, 50.0, 1e4)},
    "softcap-masked": {"softcap": 2.0, "is_causal": True, "attn_mask": lambda d: d.bias(d.visible(70, 70))},
    "alibi": {"h": 4, "kv": 2, "k": 150, "alibi_slopes": slopes(4)},
    "alibi-cache": {"h": 4, "kv": 1, "q": 5, "k": 150, "alibi_slopes": lambda d: slopes(4).to(d.dtype), **CACHE},
    "alibi-by-batch": {"alibi_slopes": slopes(4).view(2, 2)},
    "sinks": {"h": 4, "kv": 2, "sinks": sinks(4)},
    "sinks-float32": {"q": 80, "k": 9, "sinks": sinks(2, torch.float32), **CACHE},
    "sinks-extreme": {"h": 4, "sinks": lambda draw: draw.leaf(torch.tensor([200, -200, 6, -math.inf]))},
    **{f"dropout-{q}x{k}": {"q": q, "k": k, **DROP} for q, k in ((3, 5), (64, 64), (65, 131), (70, 136))},
    **{f"dropout-{p}": {"dropout_p": p, "seed": -3} for p in (1e-6, 0.5, 0.95, 1.0)},
    "dropout-BSHD": {"layout": "BSHD", "h": 4, "kv": 2, "is_causal": True, **DROP},
    "BSHD": {"layout": "BSHD", "h": 3, "k": 130, "d": 64, "dv": 32},
    "BSHD-bias": {"layout": "BSHD", **MASKED, "attn_mask": lambda draw: draw.normal(3, 70, 90)},
    "everything": {
        **{"h": 4, "kv": 2, "k": 90, "dv": 9, "window": (50, None), "softcap": 3.0, "scale": 0.3, **CACHE, **DROP},
        **{"attn_mask": lambda draw: draw.normal(4, 1, 90), "sinks": sinks(4), "alibi_slopes": slopes(4)},
    },
    "packed": PACKED,
    "packed-self": {"layout": "THD", "q": [0, 65, 1, 128, 0], "is_causal": True},
    "packed-one": {"layout": "THD", "q": [70]},
    "packed-long": {"layout": "THD", "h": 1, "q": [300, 2, 260], "k": [280, 1100, 5], **DROP},
    "packed-prefetched": {**PACKED, "h": 8, "d": 48},
    "packed-window": {**PACKED, "window": (9, 3), "alibi_slopes": slopes(2), "align": "bottom_right"},
    "packed-everything": {**PACKED, "h": 4, "kv": 2, "dv": 9, **CACHE, **DROP, "sinks": sinks(4), "softcap": 3.0},
}

MASKS = {
    **{f"bool-{list(s)}": {**MASKED, "attn_mask": lambda draw, s=s: draw.visible(*s)} for s in MASK_SHAPES},
    **{f"float-{list(s)}": {**MASKED, "attn_mask": lambda draw, s=s: draw.bias(draw.visible(*s))} for s in MASK_SHAPES},
    "float-zero": {"attn_mask": lambda draw: draw.leaf(torch.zeros(1))},
    "float32": {"attn_mask": lambda draw: draw.normal(2, 70, 70, dtype=torch.float32)},
    "float-zeros": {"q": 130, "attn_mask": lambda draw: draw.leaf(torch.zeros(130, 130))},
    "float-grouped-queries": {"h": 6, "kv": 2, "q": 3, "k": 90, "attn_mask": lambda d: d.bias(d.visible(6, 3, 90))},
    "bool-grouped-queries": {"h": 6, "kv": 2, "q": 3, "k": 90, "attn_mask": lambda d: d.visible(2, 6, 1, 90)},
    "bool-tiles-by-head": {"h": 4, "kv": 2, "q": 3, "k": 330, "attn_mask": band(330, 9)[[70, 200, 329, 0], None]},
    "bool-sparse": {"k": 200, "attn_mask": lambda draw: draw.visible(70, 200, share=0.004)},
    "bool-padding": {"b": 5, "k": 200, "attn_mask": padding(200, 0, 1, 64, 65, 200)},
    "bool-left-padding": {"b": 3, "q": 140, "attn_mask": ~padding(140, 0, 64, 77), "is_causal": True},
    "bool-band": {"b": 1, "q": 260, "attn_mask": band(260, 20)},
    "float-band": {"b": 1, "q": 260, "attn_mask": lambda draw: draw.bias(band(260, 20))},
    **{
        f"faint-{hidden}": {"k": 260, "attn_mask": lambda d, x=hidden: d.bias(~padding(260, 130, 64), x)}
        for hidden in (-999.0, -1008.0, -1e4)
    },
    "faint-lowest": {"q": 200, "attn_mask": lowest(band(200, 30) & padding(200, 200, 180))},
    "faint-but-outweighed": {
        "b": 1,
        "k": 200,
        "key": lambda draw: draw.leaf(draw.noise(1, 2, 200, 16) + 80 * (torch.arange(200) == 150)[:, None]),
        "query": lambda draw: draw.leaf(1 + draw.uniform(1, 2, 70, 16)),
        "scale": 1.0,
        "attn_mask": lambda draw: draw.bias(padding(200, 64), -1100.0),
    },
    "faint-only": {"k": 200, "attn_mask": lambda draw: draw.leaf(draw.noise(70, 200) - 1024, torch.float32)},
    "faint-with-sinks": {"k": 200, "attn_mask": lowest(padding(200, 0, 70)), "sinks": sinks(2)},
}

BROADCASTS = {
    "rank-2": shaped((9, 8), (11, 8), (11, 5)),
    "rank-3": {**shaped((3, 9, 8), (3, 11, 8), (3, 11, 5)), **DROP, "attn_mask": lambda d: d.normal(3, 1, 11)},
    "rank-3-BSHD": {**shaped((9, 4, 8), (11, 2, 8), (11, 2, 5)), "layout": "BSHD"},
    "rank-5": {**shaped(*[(2, 3, 2, 9, 8)] * 3), **DROP, "attn_mask": lambda draw: draw.normal(3, 1, 9, 9)},
    "rank-5-BSHD": {**shaped(*[(2, 3, 9, 2, 8)] * 3), "layout": "BSHD", "attn_mask": lambda d: d.normal(2, 9, 9)},
    "rank-6": {**shaped(*[(2, 3, 2, 2, 9, 8)] * 3), "attn_mask": lambda draw: draw.visible(2, 1, 2, 1, 1, 9)},
    "mixed-ranks": shaped((2, 3, 9, 8), (11, 8), (3, 11, 5)),
    "one-query-batch": {**shaped((1, 2, 9, 8), (3, 2, 11, 8), (3, 2, 11, 8)), **DROP},
    "one-key-batch": shaped((3, 4, 9, 8), (1, 2, 11, 8), (1, 2, 11, 8)),
    "one-query-head": shaped((2, 1, 9, 8), (2, 3, 11, 8), (2, 3, 11, 8)),
    "batch-from-value": shaped((1, 2, 9, 8), (1, 2, 11, 8), (3, 2, 11, 8)),
    "crossed-batches": shaped((2, 1, 2, 9, 8), (1, 3, 2, 11, 8), (3, 1, 11, 8)),
}

ATTENTION = cases("attention", heads, {**SIZES, **RULES, **MASKS, **BROADCASTS})
