"""Compares the scales of an int8 file with those that its original gives.

In a deep model, a wrong scale in one late layer can move the outputs less than rounding does, so no run reveals it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortops._files import load_model
from ortops._files.tensors import bytes_of
from ortops._fusion import fuse_model
from ortops._fusion.graph.nodes import stored_tensor
from ortops._fusion.rules.linear.constants import read_tensor
from ortops._fusion.rules.linear.layers import WITH_WEIGHTS, layer_of
from ortops._fusion.rules.linear.storing import weight_fields
from ortops._options import Options

_Scaled = tuple[ir.TensorProtocol, ir.TensorProtocol]
# Far above the rounding of a scale, and below the error of int8.
_TOLERANCE = 1e-3


def wrongly_scaled(original: str, fused: str, options: Options) -> list[str]:
    """The weights of `fused` that have the name and the integers that `original` gives, but other scales."""
    given = list(_scaled_weights(load_model(fused)))
    if not given:
        return []
    fresh = load_model(original)
    fuse_model(fresh, options)
    right: dict[str | None, list[_Scaled]] = defaultdict(list)
    for weight, scale in _scaled_weights(fresh):
        right[weight.name].append((weight, scale))
    return [
        weight.name or ""
        for weight, scale in given
        if (uses := right.get(weight.name))
        and not any(_are_close(scale, other) for _, other in uses)
        and bytes_of(weight) == bytes_of(uses[0][0])
    ]


def _scaled_weights(model: ir.Model) -> Iterator[_Scaled]:
    for layer in filter(None, (layer_of(node, *WITH_WEIGHTS) for node in model.graph.all_nodes())):
        for names in weight_fields(layer):
            weight, scale = (layer.inputs[name] and stored_tensor(layer.inputs[name]) for name in names)
            if weight is not None and scale is not None and weight.dtype == ir.DataType.INT8:
                yield weight, scale


def _are_close(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    return a.size == b.size and np.allclose(read_tensor(a), read_tensor(b), _TOLERANCE, 0)
