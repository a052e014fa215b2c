"""Padded batches and their packed forms, for the nodes of an unpadded model."""

import torch

from ortops._operators.attention import BSHD

LAYOUTS = {f"{name}_perm": BSHD for name in ("query", "key", "value", "output")}


def tokens_of(*rows):
    """From rows such as "11010"."""
    return torch.tensor([[flag == "1" for flag in row] for row in rows])


def packed(padded, tokens):
    return padded.detach()[tokens][None]


def packed_feeds(padded, query_tokens, key_tokens):
    """For `UnpaddedAttention` with `LAYOUTS`, from a query, key and value that are [B, S, H, D]."""
    tokens = {"query": query_tokens, "key": key_tokens, "value": key_tokens}
    feeds = {name: packed(padded[name], marked) for name, marked in tokens.items()}
    return {**feeds, "query_tokens": query_tokens, "key_tokens": key_tokens}


def unpadded_examples(draw):
    """(operator, feeds, attributes) by label."""
    keys, queries = tokens_of("1101100", "0000000", "0111110"), tokens_of("10110", "01000", "00111")
    rows = draw.normal(3, 7, 2, 5).detach()
    heads = {"query": draw.normal(3, 5, 4, 10), "key": draw.normal(3, 7, 2, 10), "value": draw.normal(3, 7, 2, 6)}
    rules = {"mask": draw.visible(3, 1, 1, 7), "bias": draw.normal(4, 5, 7).detach()}
    return {
        "TokenMask-first": ("TokenMask", {"mask": keys.to(draw.dtype)}, {"keep_first": 1}),
        "Unpad-holes": ("Unpad", {"input": rows, "tokens": keys}, {}),
        "Repad-holes": ("Repad", {"input": packed(rows, keys), "tokens": keys, "mask": draw.visible(3, 7)}, {}),
        "TokenSum-holes": ("TokenSum", {"input": packed(rows, keys), "tokens": keys}, {}),
        "UnpaddedAttention-holes": (
            "UnpaddedAttention",
            {**packed_feeds(heads, queries, keys), **rules},
            {**LAYOUTS, "window_left": 3, "bottom_right": 1},
        ),
    }
