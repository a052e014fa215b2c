"""Reads the mask functions that transformers composes, to learn what they say without evaluating them.

A function is recognised by its code object, so any other, a model's own included, is simply unknown.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import masking_utils

from ortops._operators.attention import OPEN


@dataclass(frozen=True)
class Pattern:
    """The query at `pos` sees the keys from `pos - left` to `pos + right` that have its own number in `sequences`."""

    left: int = OPEN
    right: int = OPEN
    sequences: Tensor | None = None


def _code_made_by(factory: str, *arguments: Any) -> Any:
    """None if this version of transformers has no such function."""
    return getattr(masking_utils, factory)(*arguments).__code__ if hasattr(masking_utils, factory) else None


_ALL_OF = _code_made_by("and_masks")
_WINDOW_BEHIND = _code_made_by("sliding_window_overlay", 1)
_WINDOW_AROUND = _code_made_by("sliding_window_bidirectional_overlay", 1)
_SAME_SEQUENCE = _code_made_by("packed_sequence_mask_function", None)
_BY_POSITION_IDS = _code_made_by("remap_positions_for_packed_sequence", None, None)


def recognise(function: Callable[..., Any]) -> Pattern | None:
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if function is masking_utils.causal_mask_function:
        return Pattern(right=0)
    code, captured = _parts(function)
    window = captured.get("sliding_window")
    if code is _WINDOW_BEHIND and isinstance(window, int):
        return Pattern(left=window - 1)
    if code is _WINDOW_AROUND and isinstance(window, int):
        return Pattern(left=window, right=window)
    if code is _SAME_SEQUENCE and "packed_sequence_mask" in captured:
        return Pattern(sequences=captured["packed_sequence_mask"])
    if code is _ALL_OF:
        return _intersection(captured["mask_functions"])
    return None


def _intersection(functions: tuple[Callable[..., Any], ...]) -> Pattern | None:
    is_packed = any(_parts(function)[0] is _SAME_SEQUENCE for function in functions)
    patterns = []
    for function in functions:
        code, captured = _parts(function)
        # Within a packed sequence the position ids count up by one, so they differ as the indices do.
        pattern = recognise(captured["mask_function"] if is_packed and code is _BY_POSITION_IDS else function)
        if pattern is None:
            return None
        patterns.append(pattern)
    sequences = [pattern.sequences for pattern in patterns if pattern.sequences is not None]
    if len(sequences) > 1:
        return None
    return Pattern(
        min((pattern.left for pattern in patterns), default=OPEN),
        min((pattern.right for pattern in patterns), default=OPEN),
        sequences[0] if sequences else None,
    )


def _parts(function: Any) -> tuple[Any, dict[str, Any]]:
    """A closure's code and the variables that it captured. Any other callable has a code that matches nothing."""
    if getattr(function, "__closure__", None) is None:
        return function, {}
    values = (cell.cell_contents for cell in function.__closure__)
    return function.__code__, dict(zip(function.__code__.co_freevars, values, strict=True))
