"""The options of `fuse`, and the record of them that a file keeps in its `metadata_props`."""

from __future__ import annotations

import json
from collections.abc import Mapping, MutableMapping
from dataclasses import asdict, dataclass
from typing import Literal, get_args

Precision = Literal["float32", "bfloat16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # from the finest to the coarsest

_UNPAD, _PRECISION, _PADDING = "ortops.unpad", "ortops.precision", "ortops.padding"


@dataclass(frozen=True)
class Options:
    """What `fuse` may do beyond keeping every output as it is."""

    unpad: bool = False
    precision: Precision | None = None

    def __post_init__(self) -> None:
        if self.unpad not in (False, True):
            raise TypeError(f"unpad must be True or False, got {self.unpad!r}")
        if self.precision is not None and self.precision not in PRECISIONS:
            raise ValueError(f"precision must be None or one of {', '.join(PRECISIONS)}, got {self.precision!r}")

    def after(self, earlier: Options) -> Options:
        """What holds for a file that had both: digits that were rounded away do not come back."""
        precisions = filter(None, (earlier.precision, self.precision))
        return Options(earlier.unpad or self.unpad, max(precisions, key=PRECISIONS.index, default=None))


PLAIN = Options()


@dataclass(frozen=True)
class Padding:
    """An input that tells real tokens from padding, and the outputs that hold zeros for the padding."""

    # If no one input is the mask, as with lengths, this is the name of the tensor that the graph makes of them.
    mask: str
    # For each such output, which of its axes each axis of the mask is.
    outputs: Mapping[str, tuple[int, ...]]
    # What the input holds at a padded position: 0 in a mask, or the padding token among ids.
    value: float = 0


def recorded_options(metadata: Mapping[str, str]) -> Options:
    unpad, precision = metadata.get(_UNPAD), metadata.get(_PRECISION)
    for key, text, known in ((_UNPAD, unpad, ("true",)), (_PRECISION, precision, PRECISIONS)):
        if text is not None and text not in known:
            raise ValueError(f"the model's metadata has {key} = {text!r}, which this version of ortops does not know")
    return Options(unpad is not None, next((known for known in PRECISIONS if known == precision), None))


def record_options(metadata: MutableMapping[str, str], options: Options) -> None:
    """Add `options` to those on record. A plain `fuse` leaves no trace."""
    combined = options.after(recorded_options(metadata))
    if combined.unpad:
        metadata[_UNPAD] = "true"
    if combined.precision:
        metadata[_PRECISION] = combined.precision


def recorded_padding(metadata: Mapping[str, str]) -> tuple[Padding, ...]:
    try:
        return tuple(
            Padding(
                str(item["mask"]),
                {name: tuple(map(int, axes)) for name, axes in item["outputs"].items()},
                float(item["value"]),
            )
            for item in json.loads(metadata.get(_PADDING, "[]"))
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"the model's metadata has an {_PADDING} that this version of ortops cannot read") from error


def record_padding(metadata: MutableMapping[str, str], padding: Padding) -> None:
    """Add `padding` to the record."""
    metadata[_PADDING] = json.dumps([asdict(item) for item in (*recorded_padding(metadata), padding)])
