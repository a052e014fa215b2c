"""Our layer nodes while the rules work on them. Their weights wait aside, unread, until `storing` writes them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._fusion.editing.editor import Edit
from ortops._fusion.graph.nodes import op_of, stored_tensor
from ortops._fusion.rules.linear.constants import Constant
from ortops._operators import EMBEDDING, FEED_FORWARD, GATED_FEED_FORWARD, LINEAR, QUERY_KEY_VALUE, SIGNATURES
from ortops._operators.bodies import attributes_of
from ortops._operators.signature import DOMAIN, Signature

WITH_WEIGHTS = (LINEAR, QUERY_KEY_VALUE, FEED_FORWARD, GATED_FEED_FORWARD, EMBEDDING)


def op_name(signature: Signature) -> str:
    return f"{DOMAIN}::{signature.name}"


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [K, N], each of whose columns is multiplied by a factor. Layers that differ in factors share it."""

    matrix: Constant
    # The node of the original graph that the report names.
    at: str
    factors: NDArray[np.float32] | None = None

    @property
    def key(self) -> Hashable:
        return self.matrix.origin, self.matrix.is_flipped

    def with_columns(self, columns: NDArray[np.int64], factors: NDArray[np.float32]) -> Weight:
        matrix = whole = self.matrix
        if not np.array_equal(columns, np.arange(whole.shape[1])):
            shape, origin = (whole.shape[0], len(columns)), (self.key, columns.tobytes())
            matrix = Constant(lambda: whole.read()[:, columns], shape, origin, is_quantized=whole.is_quantized)
        return Weight(matrix, self.at, None if np.all(factors == 1) else factors)


@dataclass
class Pending:
    """What the stages of one pass share."""

    # The values that depend on no input: work on them is not worth a node, which would redo it in every run.
    fixed: set[ir.Value]
    weights: dict[ir.Value, Weight] = field(default_factory=dict)

    def hold(self, weight: Weight) -> ir.Value:
        """A value that stands for `weight` as a node's input."""
        value = ir.Value()
        self.weights[value] = weight
        return value


@dataclass(frozen=True)
class Layer:
    """A node of ours by the names of its fields. A neutral input is None."""

    signature: Signature
    inputs: Mapping[str, Any]
    attributes: Mapping[str, Any]

    def changed(self, inputs: Mapping[str, Any], **attributes: Any) -> Layer:
        return replace(self, inputs={**self.inputs, **inputs}, attributes={**self.attributes, **attributes})

    def emit(self, g: Edit) -> Sequence[ir.Value]:
        return self.signature.emit(g, self.inputs, **self.attributes)

    def replace(self, g: Edit, results: Sequence[ir.Value], gone: Sequence[ir.Value] = ()) -> None:
        """Write the node in place of `results`. `gone` are the values on the way, which must no longer be measured."""
        for old, new in zip(results, self.emit(g), strict=False):
            g.replace(old, new)
        g.release(gone, [self.inputs[self.signature.inputs[0]]])


def layer_of(node: ir.Node | None, *signatures: Signature) -> Layer | None:
    """The fields of a node, if it is one of these operators in a form that this release knows."""
    if node is None or op_of(node) not in map(op_name, signatures):
        return None
    signature, attributes = SIGNATURES[node.op_type], attributes_of(node)
    if attributes.pop("revision", 1) > signature.revision:
        return None
    given = dict(zip(signature.inputs, node.inputs, strict=False))
    inputs = {name: None if _is_neutral(signature, name, given.get(name)) else given[name] for name in signature.inputs}
    return Layer(signature, inputs, {name: attributes[name] for name in signature.attributes})


def _is_neutral(signature: Signature, name: str, value: ir.Value | None) -> bool:
    tensor = stored_tensor(value) if value is not None and name in signature.neutral else None
    return value is None or (
        tensor is not None and tensor.size == 1 and np.array_equal(tensor.numpy(), signature.neutral[name])
    )


def optional(g: Edit, array: NDArray[np.float32] | None, neutral: float) -> ir.Value | None:
    """An input for `array`, unless it changes nothing."""
    return None if array is None or np.all(array == neutral) else g.constant(array)
