"""`npu_fusion_attention_grad` in both spellings. docs/ascend.md describes the arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ortops.torch import _arguments
from ortops.torch._attention import BACKWARD, gradients
from ortops.torch.ascend import _calls
from ortops.torch.ascend._layouts import Layout
from ortops.torch.ascend._packing import Lengths
from ortops.torch.ascend._scores import UNLIMITED, Encoding, Visibility

_NAME = "npu_fusion_attention_grad"


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    seed: int | Tensor = 0,
    offset: int = 0,
    numels: int | Tensor = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """The gradients `(dq, dk, dv, dpse, dsink)` of `npu_fusion_attention`, from the results that it returned."""
    dq, dk, dv, dpse, _, _, dsink = npu_fusion_attention_grad_v2(
        query,
        key,
        value,
        dy,
        head_num,
        input_layout,
        pse=pse,
        padding_mask=padding_mask,
        atten_mask=atten_mask,
        softmax_max=softmax_max,
        softmax_sum=softmax_sum,
        softmax_in=softmax_in,
        attention_in=attention_in,
        scale_value=scale_value,
        keep_prob=keep_prob,
        pre_tokens=pre_tockens,
        next_tokens=next_tockens,
        inner_precise=inner_precise,
        seed=seed,
        offset=offset,
        numels=numels,
        prefix=prefix,
        actual_seq_qlen=actual_seq_qlen,
        actual_seq_kvlen=actual_seq_kvlen,
        sparse_mode=sparse_mode,
        gen_mask_parallel=gen_mask_parallel,
        sync=sync,
        softmax_layout=softmax_layout,
        sink=sink,
    )
    return dq, dk, dv, dpse, dsink


def npu_fusion_attention_grad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    inner_precise: int = 0,
    seed: int | Tensor = 0,
    offset: int = 0,
    numels: int | Tensor = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_type: int = 1,
    q_start_idx: Lengths = None,
    kv_start_idx: Lengths = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor]:
    """The gradients `(dq, dk, dv, dpse, dq_rope, dk_rope, dsink)` of `npu_fusion_attention_v2`."""
    lengths = (actual_seq_qlen, actual_seq_kvlen)
    layout = Layout(_NAME, (query, key, value), (query_rope, key_rope), head_num, input_layout, lengths, softmax_layout)
    if not (query.is_cpu or query.is_meta) or query.dtype == torch.float64:
        raise TypeError(
            f"{_NAME}: query: expected float32, float16 or bfloat16 on the CPU, got {query.dtype} on {query.device}; "
            "autograd differentiates npu_fusion_attention there"
        )
    visibility = Visibility(_NAME, atten_mask, sparse_mode, (pre_tokens, next_tokens), prefix)
    scale = _arguments.real(_NAME, "scale_value", scale_value)
    encoding = Encoding(_NAME, pse, pse_type, scale, (q_start_idx, kv_start_idx))
    # The forward's empty `softmax_out` comes back as `softmax_in`.
    if isinstance(softmax_in, Tensor) and 0 in _arguments.sizes_of(softmax_in):
        softmax_in = None
    if seed is None and keep_prob != 1:  # a fresh seed would drop other probabilities than the forward did
        raise TypeError(f"{_NAME}: seed: expected the seed that the forward pass returned, got None")
    shared = _calls.shared_arguments(
        _NAME, scale, keep_prob, seed, offset, padding_mask=padding_mask, softmax_in=softmax_in
    )
    if shared["dropout_p"] > 0 and not _arguments.is_tracing() and numels not in (0, layout.count_scores()):
        raise ValueError(
            f"{_NAME}: numels: expected 0 or the number of probabilities, {layout.count_scores()}, got {numels}"
        )
    saved = _read_saved(layout, dy, attention_in, softmax_max, softmax_sum)
    optional = (("bias", encoding.bias), ("sinks", sink))
    needed = [*layout.heads, *(name for name, tensor in optional if tensor is not None)]
    results = [_backward(call, needed) for call in _calls.plan(layout, visibility, encoding, sink, shared, saved)]

    dq, dk, dv = (_calls.join([result[name] for result in results], name) for name in layout.heads)
    dpse = dq_rope = dk_rope = None
    if query_rope is not None:
        dq_rope, dk_rope = (layout.merge(joined[..., layout.width :].contiguous()) for joined in (dq, dk))
        dq, dk = (joined[..., : layout.width].contiguous() for joined in (dq, dk))
    if encoding.bias is not None:
        dpse = results[0]["bias"] if encoding.factor == 1 else results[0]["bias"] * encoding.factor
        dpse = dpse.to(encoding.bias.dtype)
    dsink = dq.new_empty(0) if sink is None else torch.stack([result["sinks"] for result in results]).sum(0)
    return layout.merge(dq), layout.merge(dk), layout.merge(dv), dpse, dq_rope, dk_rope, dsink


def _read_saved(
    layout: Layout, dy: Tensor, output: Tensor | None, row_max: Tensor | None, row_sum: Tensor | None
) -> dict[str, Tensor]:
    dtype = layout.heads["query"].dtype
    saved = {"grad": layout.read_output("dy", dy)}
    if _arguments.autocast_dtype(dy) is not None:
        saved["grad"] = _arguments.autocast(saved["grad"], dtype)
    if saved["grad"].dtype != dtype:
        raise TypeError(f"{_NAME}: dy: expected {dtype}, the type of query, got {dy.dtype}")
    given = {"attention_in": output, "softmax_max": row_max, "softmax_sum": row_sum}
    missing = [name for name, tensor in given.items() if tensor is None]
    if len(missing) == len(given):
        return saved
    if output is None or row_max is None or row_sum is None:
        raise ValueError(
            f"{_NAME}: {' and '.join(missing)}: expected all of attention_in, softmax_max and softmax_sum, or none "
            "to compute them again, got None"
        )
    saved["output"] = layout.read_output("attention_in", output)
    if output.dtype not in (dtype, torch.float32):
        raise TypeError(f"{_NAME}: attention_in: expected {dtype} or float32, got {output.dtype}")
    saved["row_max"] = layout.read_statistic("softmax_max", row_max)
    saved["row_sum"] = layout.read_statistic("softmax_sum", row_sum)
    return saved


def _backward(call: Mapping[str, Any], needed: list[str]) -> Mapping[str, Tensor]:
    if "output" in call:
        return BACKWARD.rule(call["grad"], call, (), needed)
    forward = {name: argument for name, argument in call.items() if name != "grad"}
    return gradients(call["grad"], {**forward, "wanted": 0}, (), needed)
