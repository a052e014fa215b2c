"""What the use of a key-value cache tells about its shape, where the file leaves that open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ortops._fusion.graph.facts import Facts

_KEEP_THE_AXES = {"Cast", "Identity", "Slice"}
_WRITE_IN_PLACE = {"TensorScatter", "ScatterND", "ScatterElements"}
# ONNX Runtime's nodes that take a [batch, heads, tokens, width] cache, with the attribute that counts its heads.
_HEADS = {"GroupQueryAttention": "kv_num_heads", "MultiHeadAttention": "num_heads"}


def growing_axis(cache: ir.Value) -> int | None:
    """The axis that new tokens are appended to, if they are."""
    rank = len(cache.shape or ())
    for node, _ in _uses(cache):
        if node.op_type == "Concat":
            return node.attributes.get_int("axis", 0) % rank
        if node.op_type in _WRITE_IN_PLACE:
            return None
        if node.op_type in (*_HEADS, "Attention") and rank >= 4 and node.domain in ("", "com.microsoft"):
            return rank - 2
    # One tensor that holds both keys and values is taken apart first.
    return rank - 2 if any(node.op_type in ("Gather", "Split") for node, _ in _uses(cache)) and rank == 5 else None


def dims_of_caches(model: ir.Model, caches: Sequence[ir.Value]) -> dict[ir.Value, dict[int, int]]:
    """For each cache, the sizes of its heads and their width, by axis, as far as the graph fixes them."""
    # Batch and length are open in any cache. Most files fix the rest, and are spared the inference.
    if all(sum(not isinstance(dim, int) for dim in (cache.shape or ())[1:]) <= 1 for cache in caches):
        return {cache: {} for cache in caches}
    with contextlib.suppress(ValueError):  # ONNX Runtime will say what is wrong with such a model.
        facts = Facts(model)
        return {cache: dict(_fixed_sizes(cache, facts)) for cache in caches}
    return {cache: {} for cache in caches}


def _uses(cache: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    pending = [cache]
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type in _KEEP_THE_AXES and index == 0:
                pending.append(node.outputs[0])
            else:
                yield node, index


def _fixed_sizes(cache: ir.Value, facts: Facts) -> Iterator[tuple[int, int]]:
    rank = len(cache.shape or ())
    for node, index in _uses(cache):
        if node.op_type == "Concat":
            axis = node.attributes.get_int("axis", 0) % rank
            for shape in (facts.shape(value) for value in node.inputs if value is not None):
                if shape is not None and len(shape) == rank:
                    yield from ((i, size) for i, size in enumerate(shape) if i != axis and isinstance(size, int))
        elif node.op_type in _HEADS and rank == 4:
            heads = node.attributes.get_int(_HEADS[node.op_type], 0)
            is_packed = len(node.inputs) < 2 or node.inputs[1] is None
            query_heads = node.attributes.get_int("num_heads", 0) + (2 * heads if is_packed else 0)
            yield 1, heads
            if query_heads > 0 and (width := _last_size(node.inputs[0], facts)):
                yield 3, width // query_heads
        elif (node.domain, node.op_type, rank) == ("", "Attention", 4) and index in (4, 5):
            new = node.inputs[index - 3]
            shape = (None if new is None else facts.shape(new)) or ()
            heads = node.attributes.get_int("kv_num_heads", 0)
            if len(shape) == 4:
                yield from ((axis, size) for axis in (1, 3) if isinstance(size := shape[axis], int))
            elif heads > 0 and (width := _last_size(new, facts)):
                yield from ((1, heads), (3, width // heads))


def _last_size(value: ir.Value | None, facts: Facts) -> int | None:
    """ONNX infers no shapes behind ONNX Runtime's own nodes, so the weight of the projection is asked too."""
    while value is not None:
        if (shape := facts.shape(value)) and isinstance(shape[-1], int):
            return shape[-1]
        if (node := value.producer()) is None:
            break
        if node.op_type == "MatMulNBits":
            return node.attributes.get_int("N")
        value = node.inputs[1 if node.op_type == "MatMul" else 0] if node.inputs else None
        if node.op_type not in ("MatMul", "Add", "Cast", "RotaryEmbedding"):
            break
    return None
