"""Our entry in transformers' mask registry: a row of padding and rules, wherever those say the same as its mask."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import masking_utils

from ortops._operators.attention import OPEN
from ortops.torch import _arguments
from ortops.torch._transformers.deferred import DeferredMask, Rules
from ortops.torch._transformers.patterns import Pattern, recognise

# A missing mask would leave it to each attention module's `is_causal` to say what was meant.
_NEVER_NONE = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def make_mask(
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    dtype: torch.dtype = torch.float32,
    **request: Any,
) -> Tensor:
    """Takes the keywords of `masking_utils.sdpa_mask`."""
    request = {**request, **_NEVER_NONE, "mask_function": mask_function}
    if "q_length" not in request:  # transformers 4.57 and early releases of 5 give the queries' positions instead
        return _additive(masking_utils.sdpa_mask(**request), dtype)
    queries = request["q_length"]
    if torch.compiler.is_dynamo_compiling():  # which follows neither closures nor the deferred mask
        if mask_function is masking_utils.bidirectional_mask_function:
            return _additive(masking_utils.sdpa_mask(**{**request, "q_length": 1}), dtype).expand(-1, -1, queries, -1)
        return _additive(masking_utils.sdpa_mask(**request), dtype)

    # A static cache counts on in place, and the mask may be built after it has.
    if isinstance(request.get("q_offset"), Tensor):
        request["q_offset"] = request["q_offset"].clone()
    pattern = recognise(mask_function)
    rules = None if pattern is None else _rules(pattern, request)
    visible = masking_utils.sdpa_mask(**request) if rules is None else None
    return DeferredMask.make(
        rules or Rules(visible),
        lambda: _additive(masking_utils.sdpa_mask(**request) if visible is None else visible, dtype),
        (request["batch_size"], 1, queries, request["kv_length"]),
        dtype,
        torch.device(request.get("device", "cpu")),
    )


def _additive(visible: Any, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, torch.zeros((), dtype=dtype, device=visible.device), torch.finfo(dtype).min)


def _rules(pattern: Pattern, request: Mapping[str, Any]) -> Rules | None:
    padding: Tensor | None = request.get("attention_mask")
    first_key, keys = request.get("kv_offset", 0), request["kv_length"]
    if padding is not None:
        if padding.dim() != 2:
            return None
        padded: Any = masking_utils.prepare_padding_mask(padding, keys, first_key)
        padding = padded[:, None, None, first_key : first_key + keys].bool()
    if pattern.left == pattern.right == OPEN and pattern.sequences is None:
        return Rules(padding)

    # How many keys precede the first query. In a trace, only what holds for every input may become an attribute.
    shift = request.get("q_offset", 0) - first_key
    if not _arguments.is_tracing():
        shift = int(shift)
    if pattern.sequences is not None:
        is_plain = padding is None and not _arguments.is_tracing() and shift == 0 == first_key
        if not is_plain or pattern.sequences.shape != (request["batch_size"], keys) or request["q_length"] != keys:
            return None
        edges = _edges(pattern.sequences)
        return None if edges is None else Rules(None, pattern.left, pattern.right, edges=(edges, edges))
    if isinstance(shift, int):
        return Rules(padding, _moved(pattern.left, -shift), _moved(pattern.right, shift))
    if isinstance(shift, torch.SymInt) and statically_known_true(shift == keys - request["q_length"]):
        return Rules(padding, pattern.left, pattern.right, bottom_right=True)
    return None


def _moved(side: int, by: int) -> int:
    return side if side == OPEN else side + by


def _edges(sequences: Tensor) -> Tensor | None:
    """Cumulative lengths from each token's sequence number, or None unless every sequence is in one piece."""
    steps = sequences.diff(dim=1)
    if bool((steps < 0).any()):
        return None
    ends = torch.cat([steps != 0, steps.new_ones(len(steps), 1, dtype=torch.bool)], 1).flatten().nonzero()[:, 0] + 1
    return torch.cat([ends.new_zeros(1), ends])
