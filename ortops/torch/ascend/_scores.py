"""What Ascend's `atten_mask`, `sparse_mode` and `pse` do to the scores, in the attention operator's terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortops._operators.attention import OPEN
from ortops.torch import _arguments
from ortops.torch.ascend._packing import Lengths, is_given, known_integers

# The default of `pre_tokens` and `next_tokens`.
UNLIMITED = 2147483647

_MODES_THAT_READ_THE_MASK = (0, 1, 5)
_PREFIX_MODES = (5, 6)
_SLOPE_TYPES = (2, 3)


class Visibility:
    """Which keys each query sees: those within the band, in the `mask` and, if there is one, under the prefix rule."""

    def __init__(
        self, operator: str, atten_mask: Tensor | None, sparse_mode: int, tokens: tuple[int, int], prefix: Lengths
    ) -> None:
        _arguments.expect_dense_or_none(operator, atten_mask=atten_mask)
        mode = _arguments.int64(operator, "sparse_mode", sparse_mode)
        if mode not in range(9 if atten_mask is None else 7):
            raise ValueError(
                f"{operator}: sparse_mode: expected 0 to 6, got {mode}; "
                "7 and 8, for sequences that are split across devices, are not supported"
            )
        if atten_mask is not None and (atten_mask.is_floating_point() or atten_mask.is_complex()):
            raise TypeError(f"{operator}: atten_mask: expected bool or uint8, got {atten_mask.dtype}; use pse to add")
        if is_given(prefix) != (mode in _PREFIX_MODES) and (atten_mask is not None or mode not in _PREFIX_MODES):
            raise ValueError(
                f"{operator}: prefix: expected lengths with sparse_mode 5 and 6 and None otherwise, "
                f"got {prefix} with sparse_mode {mode}"
            )
        if atten_mask is None:
            mode = 1
        self.hidden = atten_mask if mode in _MODES_THAT_READ_THE_MASK else None
        self.bottom_right = mode in (3, 4)
        self.band = (OPEN, 0 if mode in (2, 3) else OPEN)
        if mode in (0, 4):
            left, right = (_arguments.int64(operator, "pre_tokens and next_tokens", side) for side in tokens)
            self.band = (_side(left), _side(right))
        self.prefix = _read_prefix(operator, prefix) if mode in _PREFIX_MODES else None

    def fold_mask_into_band(self, queries: int, keys: int) -> None:
        """Drop a mask whose top left corner is a plain band, as a causal one is. This reads its values."""
        if self.hidden is None or queries == 0 or keys == 0:
            return
        visible = self.hidden[:queries, :keys] == 0
        band = (int(visible[:, 0].sum()) - 1, int(visible[0].sum()) - 1)
        if torch.equal(visible, torch.ones_like(visible).triu(-band[0]).tril(band[1])):
            self.hidden, self.band = None, (min(self.band[0], band[0]), min(self.band[1], band[1]))


class Encoding:
    """The positional encoding `pse`: a `bias` to add, times `factor`, or `slopes` for one that grows with distance."""

    def __init__(
        self, operator: str, pse: Tensor | None, pse_type: int, scale: float, starts: tuple[Lengths, Lengths]
    ) -> None:
        _arguments.expect_dense_or_none(operator, pse=pse)
        kind = _arguments.int64(operator, "pse_type", pse_type)
        if kind not in range(4):
            raise ValueError(f"{operator}: pse_type: expected 0 to 3, got {kind}")
        if pse is None and kind in _SLOPE_TYPES:
            raise ValueError(f"{operator}: pse: expected slopes with pse_type {kind}, got None")
        if pse is not None and not pse.is_floating_point():
            raise TypeError(f"{operator}: pse: expected a floating type, got {pse.dtype}")
        self.bias = None if kind in _SLOPE_TYPES else pse
        self.factor = scale if kind == 1 else 1.0
        self.slopes = pse.detach() if pse is not None and kind in _SLOPE_TYPES else None
        self.takes_root = kind == 3
        self.shift = _read_start(operator, "q_start_idx", starts[0]) - _read_start(operator, "kv_start_idx", starts[1])
        if self.shift != 0 and self.slopes is None:
            raise ValueError(
                f"{operator}: q_start_idx and kv_start_idx: expected None with pse_type {kind}; they are for 2 and 3"
            )

    @property
    def is_alibi(self) -> bool:
        """Whether the kernel's own `alibi_slopes` say the same, for queries aligned at the top left."""
        return self.slopes is not None and not self.takes_root and self.shift == 0


def band_arguments(band: Sequence[int], *, bottom_right: bool = False) -> dict[str, int]:
    return {"window_left": band[0], "window_right": band[1], "bottom_right": int(bottom_right)}


def dense_arguments(
    visibility: Visibility, encoding: Encoding, query: Tensor, queries: Any, keys: Any, sequence: int | None = None
) -> dict[str, Any]:
    """The operator's mask, bias, slopes and band for a dense batch, or for one `sequence` of a packed one."""
    hidden, prefix, slopes = visibility.hidden, visibility.prefix, encoding.slopes
    if sequence is not None:
        hidden = None if hidden is None else hidden[:queries, :keys]
        prefix = None if prefix is None else prefix[sequence : sequence + 1]
        slopes = slopes[sequence] if slopes is not None and slopes.dim() == 2 else slopes

    def column() -> Tensor:
        return torch.arange(keys, device=query.device)

    def row(shift: Any) -> Tensor:
        positions: Tensor = torch.arange(queries, device=query.device)[:, None] + shift
        return positions

    gap, (left, right) = keys - queries, visibility.band
    arguments: dict[str, Any] = band_arguments(visibility.band, bottom_right=visibility.bottom_right)
    masks = [] if hidden is None else [_arguments.without_repeats(hidden) == 0]
    if prefix is not None:
        masks.append((column() <= row(gap)) | (column() < prefix.to(query.device)[:, None, None, None]))
    if encoding.is_alibi:
        arguments["alibi_slopes"] = slopes
        # The kernel aligns its band and its slopes alike, so the band has to be stated from the top left.
        if visibility.bottom_right and isinstance(gap, int):
            arguments.update(band_arguments((_side(left - gap), _side(right + gap))))
        elif visibility.bottom_right:
            arguments.update(band_arguments((OPEN, OPEN)))
            masks.append((column() >= row(gap - left)) & (column() <= row(gap + right)))
    elif slopes is not None:
        distance = _widened((column() - row(encoding.shift)).abs(), query)
        arguments["bias"] = -_widened(slopes, query)[..., None, None] * (
            distance.sqrt() if encoding.takes_root else distance
        )
    elif encoding.bias is not None:
        bias = encoding.bias
        if encoding.factor != 1:
            bias = _widened(bias, query) * torch.full((), encoding.factor, dtype=torch.float32)  # rounded as `scale` is
        arguments["bias"] = bias if bias.dtype == query.dtype else _widened(bias, query)
    if masks:
        arguments["mask"] = masks[0] if len(masks) == 1 else masks[0] & masks[1]
    return arguments


def _side(tokens: int) -> int:
    return OPEN if tokens >= UNLIMITED else max(tokens, -UNLIMITED)


def _widened(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(query.dtype, torch.float32))


def _read_prefix(operator: str, prefix: Lengths) -> Tensor:
    known = known_integers(operator, "prefix", prefix)
    if known is not None and any(length < 0 for length in known):
        raise ValueError(f"{operator}: prefix: expected no negative length, got {known}")
    return _arguments.integer_tensor(operator, "prefix", prefix)


def _read_start(operator: str, name: str, start: Lengths) -> int:
    known = known_integers(operator, name, start) if is_given(start) else [0]
    if known is None or len(known) != 1:
        raise ValueError(f"{operator}: {name}: expected a list of one integer, got {start}")
    return known[0]
