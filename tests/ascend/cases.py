"""Calls of `npu_fusion_attention_v2`, and its explicit backward pass as a function of the same arguments."""

import torch

from ortops.torch import ascend
from tests.ascend.reference import PATTERN

LAYOUTS = ("BNSD", "BSND", "BSH", "SBH")
PACKED = {"layout": "TND", "q": [5, 0, 66, 1, 9], "k": [9, 4, 70, 30, 3]}
SQUARE = {"layout": "TND", "q": [5, 0, 66], "k": [5, 0, 66]}
DROP = {"keep_prob": 0.75, "seed": 2**40 + 7, "offset": 12}
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.01])
ALIBI = {"pse": SLOPES, "pse_type": 2}


def hidden(*shape, dtype=torch.bool):
    return lambda draw: (~draw.visible(*shape)).to(dtype)


def normal(*shape, dtype=None):
    return lambda draw: draw.normal(*shape, dtype=dtype)


def mode(number, **options):
    return {"atten_mask": PATTERN, "sparse_mode": number, **options}


BAND = {"pre_tokens": 11, "next_tokens": 3}
CASES = {
    **{layout: {"layout": layout} for layout in LAYOUTS},
    **{
        f"{layout}-everything": {"layout": layout, "rope": 4, "sink": normal(4), "pse": normal(2, 4, 19, 70)}
        | mode(3, **DROP)
        for layout in LAYOUTS
    },
    "one-key-head": {"layout": "BSH", "kv": 1, "dv": 16},
    "no-mask-no-mode": {"sparse_mode": 3, **BAND},
    "mode-0": {"atten_mask": hidden(19, 70)},
    "mode-0-band": {"atten_mask": hidden(2, 1, 19, 70, dtype=torch.uint8), **BAND},
    "mode-0-negative-pre": {"atten_mask": hidden(19, 70), "pre_tokens": -3, "next_tokens": 9},
    "mode-0-negative-next": {"atten_mask": hidden(19, 70), "pre_tokens": 9, "next_tokens": -3},
    "mode-0-expanded": {"atten_mask": lambda draw: hidden(2, 1, 1, 70)(draw).expand(2, 4, 19, 70)},
    "mode-1": {"atten_mask": hidden(2, 4, 19, 70), "sparse_mode": 1, **BAND},
    **{f"mode-{n}-{q}x{k}": mode(n, q=q, k=k, **BAND) for n in (2, 3, 4) for q, k in ((19, 70), (70, 19))},
    "mode-4-negative": mode(4, pre_tokens=20, next_tokens=-4),
    "mode-5": {"q": 40, "k": 50, "atten_mask": hidden(2, 1, 40, 50), "sparse_mode": 5, "prefix": [30, 0]},
    "mode-6": mode(6, q=40, k=50, prefix=[12, 45], **DROP),
    **{f"pse-{kind}": {"pse": normal(1, 4, 19, 70), "pse_type": kind} for kind in (0, 1)},
    "pse-row": {"pse": normal(2, 4, 1, 70), "atten_mask": hidden(19, 70)},
    "pse-float32": {"pse": normal(1, 4, 19, 70, dtype=torch.float32), "scale": 1.0, "d": 4},
    **{f"pse-{kind}": {"pse": SLOPES, "pse_type": kind} for kind in (2, 3)},
    **{f"pse-{kind}-by-batch": {"pse": torch.stack([SLOPES, SLOPES.flip(0)]), "pse_type": kind} for kind in (2, 3)},
    **{f"pse-{n}-starts": {"pse": SLOPES, "pse_type": n, "q_start_idx": [9], "kv_start_idx": [2]} for n in (2, 3)},
    **{f"pse-2-mode-{n}": mode(n, **ALIBI, **BAND) for n in (2, 3, 4)},
    "pse-2-mode-6": mode(6, prefix=[60, 0], **ALIBI),
    "sink-float32": {"sink": normal(4, dtype=torch.float32), **mode(3, q=30, k=9)},
    "offset-alone": {"keep_prob": 0.5, "seed": 0, "offset": 4},
    "TND": PACKED,
    "TND-rows-by-token": {**PACKED, "softmax_layout": "TND"},
    "TND-everything": {**PACKED, "rope": 4, "sink": normal(4), **mode(3), **DROP},
    **{f"TND-mode-{n}": {**PACKED, **mode(n), **BAND} for n in (2, 4)},
    "TND-mode-0": {**PACKED, "atten_mask": hidden(66, 70), "sink": normal(4), **BAND},
    "TND-mode-0-causal": {**SQUARE, **mode(0), "pre_tokens": 7, **DROP},
    "TND-mode-1-band": {**PACKED, "atten_mask": PATTERN[:70, :70] | PATTERN[:70, :70].triu(9).T, "sparse_mode": 1},
    "TND-mode-6": {**PACKED, **mode(6), "prefix": [7, 0, 30, 2, 1], "rope": 4},
    "TND-alibi": {**SQUARE, **mode(3), **ALIBI, **DROP},
    "TND-alibi-cache": {**PACKED, **mode(3), **ALIBI},
    "TND-root-by-sequence": {**SQUARE, "pse": torch.stack([SLOPES, SLOPES, 2 * SLOPES]), "pse_type": 3},
}

_GRADIENTS = ("query", "key", "value", "pse", "query_rope", "key_rope", "sink")


def output(**arguments):
    return ascend.npu_fusion_attention_v2(**arguments)[0]


@torch.no_grad()
def explicit_gradients(dy, scale, **arguments):
    """By the name of their argument, leaving out those of absent ones."""
    gradients = ascend.npu_fusion_attention_grad_v2(dy=dy, scale_value=scale, **arguments)
    return {name: g for name, g in zip(_GRADIENTS, gradients, strict=True) if g is not None and g.shape != (0,)}
