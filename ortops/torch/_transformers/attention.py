"""Our entry in transformers' attention registry."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ortops._operators.attention import BHSD, BSHD, OPEN
from ortops.torch import _arguments
from ortops.torch._attention import FORWARD, broadcast_heads, is_transposed, wanted_outputs
from ortops.torch._transformers.deferred import DeferredMask, Rules

_NAME = 'attn_implementation="ortops"'
# Keywords that change the result and that the kernel has no counterpart for. Models also pass on many that do not.
_UNSUPPORTED = {
    "output_attentions": "the probabilities are never stored",
    "head_mask": "the probabilities are never stored",
    "sinks": "a sink for each token is not supported",
    "block_indices": "block-sparse attention is not supported",
    "read_index": "paged caches are not supported",
    "block_table": "paged caches are not supported",
}


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From [B, H, S, D] to [B, S, H, D]. A mask, if there is one, holds the causal rule and the window too."""
    for name, reason in _UNSUPPORTED.items():
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(f'{_NAME}: {name}: {reason}; use attn_implementation="eager"')
    bias = position_bias
    if isinstance(attention_mask, DeferredMask) and not _follows_rules(attention_mask, query, key, bias):
        attention_mask = attention_mask.dense()
    if isinstance(attention_mask, DeferredMask):
        rules = attention_mask.rules
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        rules = _without_mask(query, bool(is_causal), sliding_window, kwargs)
    elif attention_mask.is_floating_point():
        rules, bias = Rules(), attention_mask if bias is None else bias + attention_mask
    else:
        rules = Rules(attention_mask)
    rules = _with_lengths(rules, bias, kwargs)

    heads = broadcast_heads((query, key, value), -3)
    if (dtype := _arguments.autocast_dtype(query)) is not None:
        heads = [_arguments.autocast(tensor, dtype) for tensor in heads]
    if bias is not None and bias.dtype != heads[0].dtype:
        bias = bias.float()
    output = FORWARD(
        **_head_arguments(heads, rules),
        output_perm=BSHD,
        mask=rules.mask,
        bias=bias,
        sinks=s_aux,
        scale=1.0 if scaling is None else _arguments.real(_NAME, "scaling", scaling),
        default_scale=int(scaling is None),
        softcap=0.0 if softcap is None else _arguments.real(_NAME, "softcap", softcap),
        window_left=rules.left,
        window_right=rules.right,
        bottom_right=int(rules.bottom_right),
        **_arguments.randomness(_NAME, _arguments.probability(_NAME, "dropout", dropout), None, 0),
        wanted=wanted_outputs(*heads, bias, s_aux),
    )[0]
    return output if rules.edges is None else output.view(heads[0].shape[0], -1, *output.shape[2:]), None


def _follows_rules(mask: DeferredMask, query: Tensor, key: Tensor, bias: Tensor | None) -> bool:
    """Rules do not broadcast, and the kernel takes no bias with packed sequences."""
    if mask.built is not None or (mask.rules.edges is not None and bias is not None):
        return False
    return _arguments.is_tracing() or mask.shape == (query.shape[0], 1, query.shape[2], key.shape[2])


def _without_mask(query: Tensor, is_causal: bool, window: int | None, kwargs: Mapping[str, Any]) -> Rules:
    """As for "sdpa", queries count from the first key, except that a lone one is the newest token."""
    side = OPEN if window is None else window - 1
    is_last = _arguments.sizes_of(query)[2] == 1 or kwargs.get("cu_seq_lens_q") is not None
    return Rules(None, side, 0 if is_causal else side, bottom_right=bool(is_last))


def _with_lengths(rules: Rules, bias: Tensor | None, kwargs: Mapping[str, Any]) -> Rules:
    """Add the packing that a padding-free collator states."""
    queries, keys = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if queries is None:
        return rules
    if rules.mask is not None or bias is not None:
        raise ValueError(
            f"{_NAME}: cu_seq_lens_q: expected None beside a dense mask or a position bias; "
            "position_ids that restart, with use_cache=False, pack sequences there too"
        )
    edges = tuple(
        _arguments.integer_tensor(_NAME, "cu_seq_lens", ends) for ends in (queries, queries if keys is None else keys)
    )
    return dataclasses.replace(rules, edges=(edges[0], edges[1]))


def _head_arguments(heads: Sequence[Tensor], rules: Rules) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, tensor in zip(("query", "key", "value"), heads, strict=True):
        if rules.edges is not None:
            tensor, perm = tensor.transpose(1, 2).flatten(0, 1).unsqueeze(0), BSHD
        elif not _arguments.is_tracing() and is_transposed(tensor):
            # Its gradient then arrives in the order that the projection wrote, and needs no copy.
            tensor, perm = tensor.transpose(1, 2), BSHD
        else:
            perm = BHSD
        arguments.update({name: tensor, f"{name}_perm": perm})
    if rules.edges is not None:
        arguments.update(cu_seqlens_q=rules.edges[0], cu_seqlens_k=rules.edges[1])
    return arguments
