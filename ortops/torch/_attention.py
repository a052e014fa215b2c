"""`attention`, a drop-in for `F.scaled_dot_product_attention`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ortops._operators import ATTENTION, ATTENTION_GRAD, output_shapes
from ortops._operators.attention import BHSD, BSHD, FAINT_ATTENTION, OPEN
from ortops.torch import _arguments, _eager, _plain, _private
from ortops.torch._operator import Arguments, Gradient, Operator

_NAME = ATTENTION.name
_HEADS = ("query", "key", "value")
_BFLOAT16 = 16  # ONNX's number for the type
_SMALLEST_FLOAT32 = torch.finfo(torch.float32).tiny  # a smaller soft cap would reach the kernel as 0, which means none


def outputs_for_backward(dtype: torch.dtype) -> int:
    """The `wanted` that saves the backward pass a second forward: the statistics, and a half output before rounding.

    The backward subtracts two nearly equal numbers, one of them from the output, so the rounding would show.
    """
    return 0b0111 if dtype == torch.float32 else 0b1111


def wanted_outputs(query: Tensor, *others: Tensor | None) -> int:
    """The output alone, unless a backward pass to one of these tensors may follow."""
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (query, *others))
    return outputs_for_backward(query.dtype) if trains and not _arguments.is_exporting() else 0b1


def gradients(grad: Tensor, a: Arguments, outputs: Sequence[Tensor], needed: Sequence[str]) -> Mapping[str, Tensor]:
    wanted = outputs_for_backward(grad.dtype)
    if a["wanted"] & wanted != wanted:
        with torch.no_grad():
            outputs = FORWARD(**{**a, "wanted": wanted})
    saved = {"output": outputs[3 if wanted & 0b1000 else 0], "row_max": outputs[1], "row_sum": outputs[2]}
    return BACKWARD.rule(grad, {**a, **saved}, (), needed)


FORWARD = Operator(ATTENTION, output_shapes.attention, _plain.attention)
BACKWARD = Gradient(ATTENTION_GRAD, float32=("bias", "sinks"))
_FROM_OUTPUT = BACKWARD.shortcut(FORWARD, ("output", "row_max", "row_sum"))
_FROM_UNROUNDED = BACKWARD.shortcut(FORWARD, ("", "row_max", "row_sum", "output"))
_INPUTS, _ATTRIBUTES = FORWARD.signature.inputs, FORWARD.signature.attributes
_WANTED = [*_ATTRIBUTES].index("wanted")


def _shortcut(grad: Tensor, saved: Sequence[Any], attributes: tuple[Any, ...], needs: tuple[bool, ...]) -> Any:
    wanted = outputs_for_backward(grad.dtype)
    if attributes[_WANTED] & wanted != wanted:
        inputs = saved[: len(_INPUTS)]
        saved = (*inputs, *FORWARD.call({**FORWARD.named((*inputs, *attributes)), "wanted": wanted}))
    return (_FROM_UNROUNDED if wanted & 0b1000 else _FROM_OUTPUT)(grad, saved, attributes, needs)


FORWARD.differentiate(gradients, saves_outputs=True, shortcut=_shortcut)


def _float32_gradients(
    grad: Tensor, a: Arguments, outputs: Sequence[Tensor], needed: Sequence[str]
) -> Mapping[str, Tensor]:
    """The statistics of rounded products do not fit the backward pass's scores, so it runs a forward of its own."""
    return gradients(grad, {**{name: a[name] for name in (*_INPUTS, *_ATTRIBUTES)}, "wanted": 0b1}, outputs, needed)


_ROUNDING = Operator(FAINT_ATTENTION, output_shapes.attention, _plain.attention)
_ROUNDING.differentiate(_float32_gradients)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    layout: str = "BHSD",
    window: tuple[int | None, int | None] | None = None,
    align: str = "top_left",
    cu_seqlens_q: Tensor | Sequence[int] | None = None,
    cu_seqlens_k: Tensor | Sequence[int] | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    seed: int | Tensor | None = None,
    offset: int = 0,
    precision: str = "float32",
) -> Tensor:
    """`dropout(softmax(scale * query @ key.T + attn_mask)) @ value`, with no buffer of Sq x Skv in either pass.

    True in a bool mask means visible, and a row with nothing visible gives zeros. Key and value may have fewer heads
    than the query, whatever `enable_gqa` says. docs/attention.md describes the other arguments.
    """
    is_drop_in = window is cu_seqlens_q is cu_seqlens_k is alibi_slopes is sinks is None and softcap is seed is None
    if precision not in ("float32", "bfloat16"):
        raise ValueError(f"{_NAME}: precision: expected 'float32' or 'bfloat16', got {precision!r}")
    is_exact = precision == "float32"
    if is_drop_in and is_exact and _is_simple(query, key, value, attn_mask, dropout_p, scale, layout, align, offset):
        return _simply(query, key, value, attn_mask, dropout_p, bool(is_causal), scale)
    _arguments.expect_dense(_NAME, query=query, key=key, value=value)
    _arguments.expect_dense_or_none(_NAME, attn_mask=attn_mask, alibi_slopes=alibi_slopes, sinks=sinks)
    if (dtype := _arguments.autocast_dtype(query)) is not None:
        query, key, value = (_arguments.autocast(tensor, dtype) for tensor in (query, key, value))
        attn_mask = None if attn_mask is None else _arguments.autocast_mask(attn_mask, dtype)
    options = {
        **_score_rules(scale, softcap, is_causal, window, align),
        **_arguments.randomness(_NAME, _arguments.probability(_NAME, "dropout_p", dropout_p), seed, offset),
        "alibi_slopes": alibi_slopes
        if alibi_slopes is None or not alibi_slopes.requires_grad
        else alibi_slopes.detach(),
        "sinks": sinks,
        "wanted": wanted_outputs(query, key, value, attn_mask, sinks),
    }
    if not is_exact and not options["dropout_p"]:
        options.update(precision=_BFLOAT16, wanted=0b1)
    if layout == "THD":
        return _packed((query, key, value), attn_mask, cu_seqlens_q, cu_seqlens_k, options)
    if layout not in ("BHSD", "BSHD"):
        raise ValueError(f"{_NAME}: layout: expected 'BHSD', 'BSHD' or 'THD', got {layout!r}")
    for name, lengths in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if lengths is not None:
            raise ValueError(f"{_NAME}: {name}: expected None unless the layout is 'THD', got {lengths!r:.80}")
    return _dense((query, key, value), attn_mask, layout, options)


def _is_simple(query: Any, key: Any, value: Any, mask: Any, p: Any, scale: Any, *options: Any) -> bool:
    """Whether the kernel takes these as they are. The general way's Python costs more than a small kernel."""
    if not _eager.is_ordinary((query, key, value) if mask is None else (query, key, value, mask)):
        return False
    queries, keys, values = query.shape, key.shape, value.shape
    return (
        len(queries) == len(keys) == len(values) == 4
        and (queries[0], keys[0], keys[1]) == (keys[0], values[0], values[1])
        and (queries[1] != 1 or keys[1] == 1)  # a lone query head has to be stretched
        and (mask is None or mask.dim() <= 4)
        and query.dtype != torch.float64
        and type(p) in (float, int)
        and 0 <= p <= 1
        and (scale is None or type(scale) is float)
        and (*map(type, options), *options) == (str, str, int, "BHSD", "top_left", 0)
        and not torch.is_autocast_enabled("cpu")
        and not _private.may_have_tangents()
    )


def _simply(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, causal: bool, scale: float | None
) -> Tensor:
    trains = _eager.records_gradients((query, key, value) if mask is None else (query, key, value, mask))
    swapped = is_transposed(query), is_transposed(key), is_transposed(value)
    if swapped[0]:
        query = query.transpose(1, 2)
    if swapped[1]:
        key = key.transpose(1, 2)
    if swapped[2]:
        value = value.transpose(1, 2)
    masks = (None, mask) if mask is not None and mask.is_floating_point() else (mask, None)
    inputs = (query, key, value, *masks, None, None, None, None, _arguments.draw_seed() if p else None)
    attributes = _attributes(swapped, p, causal, scale, outputs_for_backward(query.dtype) if trains else 0b1)
    output = FORWARD.first_output(inputs, attributes, trains)
    return output.transpose(1, 2) if swapped[0] else output


@functools.lru_cache(64)
def _attributes(swapped: tuple[bool, ...], p: float, causal: bool, scale: float | None, wanted: int) -> tuple[Any, ...]:
    layouts = _layouts([BSHD if swap else BHSD for swap in swapped])
    rules = _score_rules(scale, None, causal, None, "top_left")
    return tuple({**_ATTRIBUTES, **layouts, **rules, "dropout_p": float(p), "wanted": wanted}.values())


def _score_rules(scale: Any, softcap: Any, is_causal: bool, window: Any, align: str) -> dict[str, Any]:
    if align not in ("top_left", "bottom_right"):
        raise ValueError(f"{_NAME}: align: expected 'top_left' or 'bottom_right', got {align!r}")
    if softcap is not None and not _SMALLEST_FLOAT32 <= _arguments.real(_NAME, "softcap", softcap) < math.inf:
        raise ValueError(f"{_NAME}: softcap: expected a positive finite number or None, got {softcap}")
    if window is not None and not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise ValueError(f"{_NAME}: window: expected (left, right), got {window!r}")
    left, right = (OPEN if side is None else _window_side(side) for side in window or (None, None))
    return {
        "scale": 1.0 if scale is None else _arguments.real(_NAME, "scale", scale),
        "default_scale": int(scale is None),
        "softcap": 0.0 if softcap is None else float(softcap),
        "causal": 1 if is_causal else 0,
        "window_left": left,
        "window_right": right,
        "bottom_right": int(align == "bottom_right"),
    }


def _window_side(side: Any) -> int:
    return _arguments.int64(_NAME, "window", max(-OPEN, min(side, OPEN)) if isinstance(side, int) else side)


def _layouts(perms: Sequence[tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The output takes the query's order of axes."""
    return {"query_perm": perms[0], "key_perm": perms[1], "value_perm": perms[2], "output_perm": perms[0]}


def _run(heads: Sequence[Tensor], perms: Sequence[tuple[int, ...]], options: Arguments) -> Tensor:
    operator = _ROUNDING if "precision" in options else FORWARD
    output: Tensor = operator(query=heads[0], key=heads[1], value=heads[2], **_layouts(perms), **options)[0]
    return output


def _packed(heads: Sequence[Tensor], mask: Tensor | None, queries: Any, keys: Any, options: Arguments) -> Tensor:
    for name, tensor in zip(_HEADS, heads, strict=True):
        if tensor.dim() != 3:
            raise ValueError(
                f"{_NAME}: {name}: expected rank 3, [T, H, D], with layout 'THD', got shape {list(tensor.shape)}"
            )
    if mask is not None:
        raise ValueError(f"{_NAME}: attn_mask: expected None with layout 'THD', got shape {list(mask.shape)}")
    if queries is None:
        raise ValueError(f"{_NAME}: cu_seqlens_q: expected cumulative lengths with layout 'THD', got None")
    queries = _arguments.integer_tensor(_NAME, "cu_seqlens_q", queries)
    edges = {
        "cu_seqlens_q": queries,
        "cu_seqlens_k": queries if keys is None else _arguments.integer_tensor(_NAME, "cu_seqlens_k", keys),
    }
    # To the operator, a lone 0 means a dense batch.
    for (name, lengths), tensor in zip(edges.items(), heads, strict=False):
        if list(_arguments.sizes_of(lengths)) == [1] and _arguments.sizes_of(tensor)[0] != 0:
            raise ValueError(
                f"{_NAME}: {name}: expected lengths that end at the {tensor.shape[0]} tokens, got one entry"
            )
    return _run([tensor.unsqueeze(0) for tensor in heads], [BSHD] * 3, {**options, **edges}).squeeze(0)


def _dense(heads: Sequence[Tensor], mask: Tensor | None, layout: str, options: Arguments) -> Tensor:
    fewest, head_axis = (2, -3) if layout == "BHSD" else (3, -2)
    for name, tensor in zip(_HEADS, heads, strict=True):
        if tensor.dim() < fewest:
            raise ValueError(
                f"{_NAME}: {name}: expected rank {fewest} or more with layout {layout!r}, "
                f"got shape {list(tensor.shape)}"
            )
    rank = max(tensor.dim() for tensor in heads)
    heads = broadcast_heads([_with_rank(tensor, max(rank, 4)) for tensor in heads], head_axis)
    batch = heads[0].shape[:-3]
    if rank > 4:
        mask = None if mask is None else _with_batch(mask, heads[0])
        heads = [tensor.flatten(0, -4) for tensor in heads]
    elif mask is not None and mask.dim() > 4:
        raise ValueError(
            f"{_NAME}: attn_mask: expected a shape that broadcasts to [B, H, Sq, Skv], got {list(mask.shape)}"
        )
    options = {**options, **_arguments.mask_or_bias(mask)}

    if layout == "BSHD":
        output = _run(heads, [BSHD] * 3, options)
    else:
        # As in PyTorch, results are laid out like their sources, so merging the heads afterwards copies nothing.
        swapped = [False] * 3 if _arguments.is_exporting() else [is_transposed(tensor) for tensor in heads]
        heads = [tensor.transpose(1, 2) if swap else tensor for tensor, swap in zip(heads, swapped, strict=True)]
        output = _run(heads, [BSHD if swap else BHSD for swap in swapped], options)
        output = output.transpose(1, 2) if swapped[0] else output
    for _ in range(rank, 4):
        output = output.squeeze(0)
    return output.reshape(*batch, *output.shape[1:]) if rank > 4 else output


def is_transposed(heads: Tensor) -> bool:
    """Whether this [B, H, S, D] tensor lies in memory as [B, S, H, D], the order that a projection writes."""
    strides = heads.stride()
    return len(strides) == 4 and bool(0 < strides[1] < strides[2])


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    for _ in range(tensor.dim(), rank):
        tensor = tensor.unsqueeze(0)
    return tensor


def broadcast_heads(heads: Sequence[Tensor], head_axis: int) -> list[Tensor]:
    """Stretch axes of one element, as views. A single key head for many query heads needs no stretching."""
    heads = list(heads)
    rank = heads[0].dim()
    shapes = [_arguments.sizes_of(tensor) for tensor in heads]
    for axis in (*range(rank - 3), rank + head_axis):
        sizes = [shape[axis] for shape in shapes]
        is_batch = axis < rank - 3
        source = next((index for index in ((0, 1, 2) if is_batch else (1, 2)) if sizes[index] != 1), None)
        if source is None:
            continue
        for index, name in enumerate(_HEADS):
            if sizes[index] == 1:
                heads[index] = heads[index].expand(
                    [heads[source].shape[axis] if i == axis else -1 for i in range(rank)]
                )
            elif is_batch and sizes[index] != sizes[source]:
                raise ValueError(
                    f"{_NAME}: {name}: expected batch axes that broadcast with {_HEADS[source]}'s "
                    f"{list(heads[source].shape[:-3])}, got {list(heads[index].shape[:-3])}"
                )
    return heads


def _with_batch(mask: Tensor, query: Tensor) -> Tensor:
    """A mask for a batch of several axes. The kernel takes those as a view; an ONNX node has only one."""
    batch, own = _arguments.sizes_of(query)[:-3], _arguments.sizes_of(_with_rank(mask, query.dim()))[:-3]
    if len(own) != len(batch) or any(size != 1 and size != full for size, full in zip(own, batch, strict=True)):
        raise ValueError(
            f"{_NAME}: attn_mask: expected batch axes that broadcast to {list(batch)}, got shape {list(mask.shape)}"
        )
    mask = _with_rank(mask, query.dim())
    if all(size == 1 for size in own):
        return mask.flatten(0, -4)
    mask = mask.expand(*query.shape[:-3], -1, -1, -1)
    return mask.flatten(0, -4) if _arguments.is_exporting() else mask
