"""What an operator's ONNX node looks like, and how to write one for any graph builder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

DOMAIN = "ortops"
DOMAIN_VERSION = 1
# The standard forms pass reduction axes as inputs.
MIN_OPSET = 18

Attribute = int | float | str | tuple[int, ...]

SEED_PLACEHOLDER = np.array(0, np.int64)
ALL_VISIBLE = np.array(True)
NO_BIAS = np.array(0, np.float32)


class Emitter(Protocol):
    """The two things that `Signature.emit` needs from an exporter or a rewriter."""

    def constant(self, array: NDArray[Any]) -> Any:
        """Add a constant and return its value."""

    def fused(
        self, name: str, inputs: Sequence[Any], attributes: Mapping[str, Attribute], outputs: int
    ) -> Sequence[Any]:
        """Add a node of our domain and return its outputs."""


def _never(_: Mapping[str, Any]) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class Signature:
    """One operator. The PyTorch operator of the same name takes the same inputs and attributes, in order.

    One function body serves all nodes of a name only if their arity is fixed. So a node lists every input,
    and `neutral` holds the constant that stands in for an absent one.

    An operator with optional outputs has the attribute `wanted`, one bit per output. An unwanted output is
    empty, and is left off the end of the node.

    A kernel cannot see attributes that it does not ask for, so each node states the lowest revision that expresses
    it, and a kernel refuses one that it does not know. A node lists no field of a revision later than its own.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]
    neutral: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    # Takes (Builder, inputs by name, attributes by name) and returns the outputs in standard ONNX.
    standard: Callable[..., Sequence[Any]] | None = None
    # Whether a node with these attributes draws random bits, which no standard form reproduces.
    is_random: Callable[[Mapping[str, Any]], bool] = _never
    # The revision that introduced each input or attribute, if later than 1. Such inputs come last.
    since: Mapping[str, int] = field(default_factory=dict)

    @property
    def revision(self) -> int:
        """The highest that this release knows."""
        return max(self.since.values(), default=1)

    def fields_of(self, revision: int) -> tuple[list[str], list[str]]:
        """The inputs and the attributes that a node of this revision has."""
        inputs, attributes = (
            [name for name in names if self.since.get(name, 1) <= revision] for names in (self.inputs, self.attributes)
        )
        return inputs, attributes

    def emit(self, graph: Emitter, inputs: Mapping[str, Any], **attributes: Attribute) -> Sequence[Any]:
        """Write one complete node. Inputs that are missing or None, and missing attributes, are filled in."""
        unknown = (inputs.keys() - self.inputs) | (attributes.keys() - self.attributes.keys())
        if unknown:
            raise TypeError(f"{self.name} has no input or attribute {', '.join(sorted(unknown))}")
        typed: dict[str, Any] = {
            name: type(default)(attributes.get(name, default))  # type: ignore[arg-type]
            for name, default in self.attributes.items()
        }
        outputs = max(1, typed["wanted"].bit_length()) if "wanted" in typed else len(self.outputs)
        used = [name for name, value in inputs.items() if value is not None]
        used += [name for name, default in self.attributes.items() if typed[name] != default]
        revision = max((self.since.get(name, 1) for name in used), default=1)
        listed, written = self.fields_of(revision)
        values = [graph.constant(self.neutral[n]) if inputs.get(n) is None else inputs[n] for n in listed]
        return graph.fused(self.name, values, {**{n: typed[n] for n in written}, "revision": revision}, outputs)


def without(attributes: Mapping[str, Attribute], *names: str) -> dict[str, Attribute]:
    """The attributes that a backward operator shares with its forward."""
    return {name: default for name, default in attributes.items() if name not in names}


def has_dropout(attributes: Mapping[str, Any]) -> bool:
    return bool(attributes["dropout_p"] != 0)
