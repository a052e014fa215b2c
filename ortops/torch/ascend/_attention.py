"""`npu_fusion_attention` in both spellings. docs/ascend.md describes the arguments."""

from __future__ import annotations

from torch import Tensor

from ortops.torch import _arguments
from ortops.torch._attention import FORWARD, wanted_outputs
from ortops.torch.ascend import _calls
from ortops.torch.ascend._layouts import Layout
from ortops.torch.ascend._packing import Lengths
from ortops.torch.ascend._scores import UNLIMITED, Encoding, Visibility

_NAME = "npu_fusion_attention"
_WITH_STATISTICS = 0b111

Results = tuple[Tensor, Tensor, Tensor, Tensor, int | Tensor, int, int | Tensor]


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int | Tensor = 0,
    offset: int = 0,
) -> Results:
    """Attention, as `(out, softmax_max, softmax_sum, softmax_out, seed, offset, numels)`. True in a mask hides."""
    return npu_fusion_attention_v2(
        query,
        key,
        value,
        head_num,
        input_layout,
        pse=pse,
        padding_mask=padding_mask,
        atten_mask=atten_mask,
        scale=scale,
        keep_prob=keep_prob,
        pre_tokens=pre_tockens,
        next_tokens=next_tockens,
        inner_precise=inner_precise,
        prefix=prefix,
        actual_seq_qlen=actual_seq_qlen,
        actual_seq_kvlen=actual_seq_kvlen,
        sparse_mode=sparse_mode,
        gen_mask_parallel=gen_mask_parallel,
        sync=sync,
        softmax_layout=softmax_layout,
        sink=sink,
        dropout_mask=dropout_mask,
        seed=seed,
        offset=offset,
    )


def npu_fusion_attention_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    inner_precise: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int | Tensor = 0,
    offset: int = 0,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_type: int = 1,
    q_start_idx: Lengths = None,
    kv_start_idx: Lengths = None,
) -> Results:
    """`npu_fusion_attention` with rope parts and every `pse_type`."""
    lengths = (actual_seq_qlen, actual_seq_kvlen)
    layout = Layout(_NAME, (query, key, value), (query_rope, key_rope), head_num, input_layout, lengths, softmax_layout)
    visibility = Visibility(_NAME, atten_mask, sparse_mode, (pre_tokens, next_tokens), prefix)
    scale = _arguments.real(_NAME, "scale", scale)
    encoding = Encoding(_NAME, pse, pse_type, scale, (q_start_idx, kv_start_idx))
    draws = seed is None or (not isinstance(seed, Tensor) and seed == 0 and offset == 0)
    shared = _calls.shared_arguments(
        _NAME, scale, keep_prob, None if draws else seed, offset, padding_mask=padding_mask, dropout_mask=dropout_mask
    )
    calls = _calls.plan(layout, visibility, encoding, sink, shared, {})

    query, key, value = layout.heads.values()
    wanted = wanted_outputs(query, key, value, encoding.bias, sink) | _WITH_STATISTICS
    results = [FORWARD(**call, wanted=wanted) for call in calls]
    output, row_max, row_sum = (
        _calls.join([result[index] for result in results], name)
        for index, name in enumerate(("output", "row_max", "row_sum"))
    )
    softmax_max, softmax_sum = layout.write_statistics(row_max, row_sum)
    if draws and shared["seed"] is not None:
        # A number would be a constant of the trace, and every run would drop the same probabilities.
        seed = shared["seed"] if _arguments.is_tracing() else int(shared["seed"])
    return layout.merge(output), softmax_max, softmax_sum, output.new_empty(0), seed, offset, layout.count_scores()
