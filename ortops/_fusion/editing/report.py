"""What `fuse` did to a model, for people and for programs."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from ortops._text import printable


@dataclass(frozen=True)
class Fused:
    """One node of ours that was written or improved."""

    operator: str
    # The name of a node of the original graph: for attention, its softmax.
    at: str
    # What the node took over beyond its core, such as "causal" or "repeated heads".
    absorbed: tuple[str, ...] = ()


@dataclass(frozen=True)
class NearMiss:
    """Something that resembles one of our operators and was left alone."""

    operator: str
    at: str
    reason: str


@dataclass(frozen=True)
class Suggestion:
    """An option of `fuse` that would gain more on the model."""

    option: str
    effect: str


@dataclass(frozen=True)
class Report:
    """What was fused, what nearly was, and what else happened to the model."""

    fused: tuple[Fused, ...] = ()
    near_misses: tuple[NearMiss, ...] = ()
    notes: tuple[str, ...] = ()
    suggestions: tuple[Suggestion, ...] = ()

    def __add__(self, later: Report) -> Report:
        return Report(
            self.fused + later.fused,
            self.near_misses + later.near_misses,
            self.notes + later.notes,
            self.suggestions + later.suggestions,
        )

    @property
    def counts(self) -> dict[str, int]:
        """How many nodes of each operator were written."""
        return dict(Counter(item.operator for item in self.fused))

    def to_dict(self) -> dict[str, Any]:
        """The same facts as plain lists and dicts, ready for `json.dumps`."""
        return {
            "counts": self.counts,
            "fused": [{**asdict(item), "absorbed": list(item.absorbed)} for item in self.fused],
            "near_misses": [asdict(miss) for miss in self.near_misses],
            "notes": list(self.notes),
            "suggestions": [asdict(suggestion) for suggestion in self.suggestions],
        }

    def __str__(self) -> str:
        lines = [
            f"Fused {count} x {operator}" + (f" ({', '.join(absorbed)})" if absorbed else "")
            for (operator, absorbed), count in Counter((item.operator, item.absorbed) for item in self.fused).items()
        ] or ["Nothing to fuse."]
        places: dict[tuple[str, str], list[str]] = defaultdict(list)
        for miss in self.near_misses:
            places[miss.operator, miss.reason].append(miss.at)
        for (operator, reason), names in places.items():
            lines.append(f"Not fused as {operator}, because {reason}:")
            lines.extend(f"  at {name}" for name in names)
        lines += self.notes
        if self.suggestions:
            lines.append("Options that would gain more on this model:")
            lines.extend(f"  {suggestion.option}: {suggestion.effect}" for suggestion in self.suggestions)
        return "\n".join(map(printable, lines))
