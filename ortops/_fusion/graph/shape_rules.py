"""The symbolic output shapes of the operators for which ONNX's inference gives up or is slow."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ortops._fusion.graph.assumptions import Equality, in_terms_of
from ortops._fusion.graph.dims import Dim, Shape, at_most, product, quotient, static
from ortops._fusion.graph.knowledge import Knowledge
from ortops._fusion.graph.nodes import (
    COMPARISONS,
    TENSORRT_PLUGIN,
    VENDOR_DEFORMABLE_ATTENTION,
    attribute,
    op_of,
    operand,
    operands,
    optional_input,
)
from ortops._fusion.graph.products import FUSED_PRODUCTS, equation_of
from ortops._fusion.graph.symbols import FLOOR_DIVISION, SLICE
from ortops._operators import SOFTMAX_DROPOUT, output_shapes
from ortops._operators.attention import FAINT_ATTENTION
from ortops._operators.bodies import attributes_of
from ortops._operators.signature import DOMAIN

# Exporters write "to the end" as a number at least this large.
_ENDLESS = 2**31 - 1
_PREDICATES = COMPARISONS | {"And", "Or", "Xor", "Not", "IsNaN", "IsInf"}


class UnknownShapeError(Exception):
    """Not even the rank of the result is known."""


def result_type(facts: Knowledge, node: ir.Node) -> ir.DataType | None:
    op = op_of(node)
    if op in _PREDICATES or op == f"{DOMAIN}::TokenMask":
        return ir.DataType.BOOL
    if op in ("Shape", "Size"):
        return ir.DataType.INT64
    if op == "Cast":
        return ir.DataType(attribute(node, "to"))
    if op == "ConstantOfShape":
        return ir.DataType.FLOAT if "value" not in node.attributes else ir.DataType(attribute(node, "value").dtype)
    alike = operands(node)
    if op in ("Where", "CastLike"):
        alike = alike[1:]
    elif op not in ("Add", "Sub", "Mul", "Div", "MatMul", "Concat"):
        alike = alike[:1]
    return next((dtype for dtype in map(facts.dtype, alike) if dtype is not None), None)


def slice_bounds(facts: Knowledge, node: ir.Node) -> dict[int, tuple[Dim, Dim] | None] | None:
    """For each axis that a `Slice` cuts, its start and end counted from the front, if they are known and the step is 1.

    They are not clamped to the length of the axis. None if not even the axes and the steps are known.
    """
    shape = facts.shape(operand(node))
    starts, ends = (facts.sizes(optional_input(node, index)) for index in (1, 2))
    axes, steps = facts.integers(node, 3), facts.integers(node, 4)
    if shape is None or starts is None or ends is None or axes is None or steps is None:
        return None
    bounds: dict[int, tuple[Dim, Dim] | None] = {}
    for index, axis in enumerate(axes or range(len(starts))):
        start, end = (_from_front(edge[index], shape[axis]) for edge in (starts, ends))
        is_plain = not steps or steps[index] == 1
        bounds[axis % len(shape)] = (start, end) if is_plain and start is not None and end is not None else None
    return bounds


def _from_front(edge: Dim | None, size: Dim) -> Dim | None:
    if isinstance(edge, int) and abs(edge) >= _ENDLESS:
        return size if edge > 0 else 0
    if edge is None or at_most(0, edge):
        return edge
    return size + edge if at_most(edge, -1) else None


def _shape(facts: Knowledge, value: ir.Value) -> Shape:
    shape = facts.shape(value)
    if shape is None:
        raise UnknownShapeError
    return shape


def _sizes(facts: Knowledge, value: ir.Value | None) -> list[Dim | None]:
    sizes = facts.sizes(value)
    if sizes is None:
        raise UnknownShapeError
    return sizes


def _requested(facts: Knowledge, value: ir.Value) -> Shape:
    sizes = enumerate(_sizes(facts, value))
    return tuple(facts.element(value, axis) if size is None else size for axis, size in sizes)


def _same(facts: Knowledge, node: ir.Node) -> list[Shape]:
    return [_shape(facts, operand(node))]


def _elementwise(facts: Knowledge, node: ir.Node) -> list[Shape]:
    return [facts.broadcast([_shape(facts, value) for value in operands(node)])]


def _shape_of(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape = facts.shape(operand(node))
    return [(facts.unknown() if shape is None else len(shape[attribute(node, "start") : attribute(node, "end")]),)]


def _reshape(facts: Knowledge, node: ir.Node) -> list[Shape]:
    before, after = facts.shape(operand(node)), _sizes(facts, operand(node, 1))
    if not attribute(node, "allowzero"):
        after = [(before[axis] if before else None) if size == 0 else size for axis, size in enumerate(after)]
    known = tuple(size for size in after if size is not None and size != -1)
    if before is None or len(known) < len(after) - 1:
        return [tuple(facts.unknown() if size is None or size == -1 else size for size in after)]
    total, is_complete = product(before), len(known) == len(after)
    if is_complete:
        facts.symbols.meet(total, product(known))
    if quotient(total, product(known)) is None:
        known = _assumed_target(facts, node, before, known, is_complete)
    sizes, part = iter(known), product(known)
    rest = quotient(total, part) or facts.unknown(FLOOR_DIVISION, total, part)
    return [tuple(rest if size is None or size == -1 else next(sizes) for size in after)]


def _assumed_target(facts: Knowledge, node: ir.Node, before: Shape, given: Shape, is_complete: bool) -> Shape:
    own = in_terms_of(facts.symbols, before, given)
    if own is None or not all(facts.is_measurable(size, node.graph) for size in (*own, *given)):
        return given
    changed = [(old, new) for old, new in zip(given, own, strict=True) if old != new]
    # A run gets past the node only with as many elements as before, which settles a lone size.
    if not is_complete or len(changed) > 1 or product(own) != product(before):
        for old, new in changed:
            facts.assume(node.outputs[0], Equality(old, new, "inputs must agree in the sizes that they share"))
    return own


def _flatten(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape, axis = _shape(facts, operand(node)), attribute(node, "axis", 1)
    return [(product(shape[:axis]), product(shape[axis:]))]


def _squeeze(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape, axes = _shape(facts, operand(node)), facts.integers(node, 1, "axes")
    if axes is None or (not axes and static(shape) is None):
        raise UnknownShapeError
    gone = {range(len(shape))[axis] for axis in axes} or {axis for axis, size in enumerate(shape) if size == 1}
    return [tuple(size for axis, size in enumerate(shape) if axis not in gone)]


def _unsqueeze(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape, axes = list(_shape(facts, operand(node))), facts.integers(node, 1, "axes")
    if axes is None:
        raise UnknownShapeError
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return [tuple(shape)]


def permutation(node: ir.Node, rank: int) -> tuple[int, ...]:
    """The `perm` of a `Transpose`, which reverses the axes by default."""
    return tuple(attribute(node, "perm", range(rank - 1, -1, -1)))


def _transpose(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape = facts.shape(operand(node))
    if shape is None and "perm" in node.attributes:
        return [tuple(facts.unknown() for _ in attribute(node, "perm"))]
    shape = _shape(facts, operand(node))
    return [tuple(shape[axis] for axis in permutation(node, len(shape)))]


def _expand(facts: Knowledge, node: ir.Node) -> list[Shape]:
    return [facts.broadcast([_requested(facts, operand(node, 1)), _shape(facts, operand(node))])]


def _tile(facts: Knowledge, node: ir.Node) -> list[Shape]:
    pairs = zip(_shape(facts, operand(node)), _requested(facts, operand(node, 1)), strict=True)
    return [tuple(size * repeats for size, repeats in pairs)]


def _concat(facts: Knowledge, node: ir.Node) -> list[Shape]:
    # Old exporters join an empty list to tensors of any rank.
    shapes = [_shape(facts, value) for value in operands(node)]
    shapes = [shape for shape in shapes if shape != (0,)] or shapes
    columns = list(zip(*shapes, strict=True))
    result = [next((size for size in column if isinstance(size, int)), column[-1]) for column in columns]
    axis = range(len(columns))[attribute(node, "axis")]
    result[axis] = sum(columns[axis])
    for column in columns[:axis] + columns[axis + 1 :]:
        for size in column[:-1]:
            facts.symbols.meet(size, column[-1])
    return [tuple(result)]


def _slice(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape = list(_shape(facts, operand(node)))
    if (bounds := slice_bounds(facts, node)) is None:
        raise UnknownShapeError
    starts, ends, steps = (facts.integers(node, index) for index in (1, 2, 4))
    for index, (axis, edges) in enumerate(bounds.items()):
        size = shape[axis]
        if isinstance(size, int) and starts and ends and steps is not None:
            shape[axis] = len(range(size)[starts[index] : ends[index] : steps[index] if steps else 1])
        elif edges is None:
            shape[axis] = facts.unknown()
        else:
            shape[axis] = _sliced_size(facts, node, size, *edges)
    return [tuple(shape)]


def _sliced_size(facts: Knowledge, node: ir.Node, size: Dim, start: Dim, end: Dim) -> Dim:
    end = size if at_most(size, end) else end
    if at_most(0, start) and at_most(start, end) and at_most(end, size):
        return end - start
    length = facts.unknown(SLICE, size, start, end)
    # A cache of floats begins empty. Positions, whose first one masks are built from, are not meant to be.
    takes_one = (start, end) in ((0, 1), (size - 1, size)) and facts.dtype(operand(node)) == ir.DataType.INT64
    if takes_one and facts.is_measurable(length, node.graph):
        facts.assume(
            node.outputs[0], Equality(length, 1, "a sequence whose first or last token is read must not be empty")
        )
        return 1
    return length


def _split(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape, parts = _shape(facts, operand(node)), len(node.outputs)
    axis = range(len(shape))[attribute(node, "axis", 0)]
    given = optional_input(node, 1)
    sizes = attribute(node, "split", ()) if given is None else _requested(facts, given)
    if not sizes:
        sizes = [quotient(shape[axis], parts) or facts.unknown() for _ in range(parts)]
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]


def _sequence(*_: object) -> list[Shape]:
    raise UnknownShapeError


def _piece(facts: Knowledge, node: ir.Node) -> list[Shape]:
    """`chunk` and `unbind` can be exported as a `SplitToSequence`, and a `SequenceAt` for each piece."""
    split = operand(node).producer()
    if split is None or op_of(split) != "SplitToSequence":
        raise UnknownShapeError
    shape, axis, given = list(_shape(facts, operand(split))), attribute(split, "axis", 0), optional_input(split, 1)
    if given is None:
        shape[axis] = 1
        if not attribute(split, "keepdims", 1):
            del shape[axis]
        return [tuple(shape)]
    sizes, position = _requested(facts, given), facts.scalar(operand(node, 1))
    if _shape(facts, given):
        shape[axis] = facts.unknown() if position is None else sizes[int(position)]
    else:
        shape[axis] = facts.unknown() if quotient(shape[axis], sizes[0]) is None else sizes[0]
    return [tuple(shape)]


def _pad(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape = list(_shape(facts, operand(node)))
    pads, axes = facts.sizes(optional_input(node, 1)), facts.integers(node, 3)
    if pads is None or axes is None:
        return [tuple(facts.unknown() for _ in shape)]
    for index, axis in enumerate(axes or range(len(shape))):
        before, after = pads[index], pads[index + len(pads) // 2]
        shape[axis] = facts.unknown() if before is None or after is None else shape[axis] + before + after
    return [tuple(shape)]


def _range(facts: Knowledge, node: ir.Node) -> list[Shape]:
    start, end, step = ((facts.sizes(value) or [None])[0] for value in operands(node))
    if numbers := static((start, end, step)):
        return [(len(range(*numbers)),)]
    if start is None or end is None or step != 1 or isinstance(start, float) or not at_most(start, end):
        return [(facts.unknown(),)]
    return [(end - start,)]


def _gather(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape = _shape(facts, operand(node))
    axis = range(len(shape))[attribute(node, "axis", 0)]
    return [(*shape[:axis], *_shape(facts, operand(node, 1)), *shape[axis + 1 :])]


def _reduce(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shape, axes = _shape(facts, operand(node)), facts.integers(node, 1, "axes")
    if axes is None:
        raise UnknownShapeError
    everything = () if attribute(node, "noop_with_empty_axes") else range(len(shape))
    gone = {range(len(shape))[axis] for axis in axes or everything}
    keep = attribute(node, "keepdims", 1) == 1
    return [tuple(1 if axis in gone else size for axis, size in enumerate(shape) if keep or axis not in gone)]


def _matmul(facts: Knowledge, node: ir.Node) -> list[Shape]:
    left, right = (_shape(facts, value) for value in operands(node))
    return [(*facts.broadcast([left[:-2], right[:-2]]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))]


def product_labels(facts: Knowledge, node: ir.Node) -> tuple[list[str], list[str], list[str]] | None:
    """A `MatMul` or an `Einsum` of two tensors, as a label for each axis of the inputs and of the output."""
    shapes = [shape for shape in map(facts.shape, operands(node)) if shape is not None]
    if len(shapes) != 2 or len(node.inputs) != 2:
        return None
    equation = equation_of(node).replace(" ", "").replace("...", ".")
    inputs, arrow, output = equation.partition("->")
    if not arrow:
        output = "." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    spare = [len(shape) - len(text.replace(".", "")) for shape, text in zip(shapes, inputs.split(","), strict=True)]
    if min(spare) < 0:
        return None
    left, right, result = (
        [name for c in text for name in ([f"{n}" for n in range(-count, 0)] if c == "." else [c])]
        for text, count in zip((*inputs.split(","), output), (*spare, max(spare)), strict=True)
    )
    return left, right, result


def _einsum(facts: Knowledge, node: ir.Node) -> list[Shape]:
    labels = product_labels(facts, node)
    if labels is None:
        raise UnknownShapeError
    sizes = [dict(zip(names, _shape(facts, v), strict=True)) for names, v in zip(labels, operands(node), strict=False)]
    return [facts.broadcast([tuple(size.get(name, 1) for name in labels[2]) for size in sizes])]


def _our_attention(facts: Knowledge, node: ir.Node) -> list[Shape]:
    inputs = {name: value for name, value in zip(FAINT_ATTENTION.inputs, node.inputs, strict=False) if value}
    shapes = {name: facts.shape(inputs[name]) or () for name in output_shapes.OVERLAYS if name in inputs}
    shapes |= {name: _shape(facts, operand(node, index)) for index, name in enumerate(("query", "key", "value"))}
    return output_shapes.attention(shapes, attributes_of(node), facts.broadcast)[:1]


def _softmax_dropout(facts: Knowledge, node: ir.Node) -> list[Shape]:
    shapes = {name: _shape(facts, v) for name, v in zip(SOFTMAX_DROPOUT.inputs[:3], node.inputs, strict=False) if v}
    return output_shapes.softmax_dropout(shapes, attributes_of(node), facts.broadcast)


def _unpadded_attention(facts: Knowledge, node: ir.Node) -> list[Shape]:
    attributes = attributes_of(node)
    query, value = (_shape(facts, operand(node, index)) for index in (0, 2))
    result = (*(query[axis] for axis in attributes["query_perm"][:3]), value[attributes["value_perm"][3]])
    return [tuple(result[axis] for axis in attributes["output_perm"])]


def _unpad(facts: Knowledge, node: ir.Node) -> list[Shape]:
    return [(1, facts.unknown("tokens", operand(node, 1)), *_shape(facts, operand(node))[2:])]


def _repad(axes: int) -> Callable[[Knowledge, ir.Node], list[Shape]]:
    """The first axes of the mask in place of the packed tokens."""
    return lambda facts, node: [(*_shape(facts, operand(node, 1))[:axes], *_shape(facts, operand(node))[2:])]


def _deformable_attention(facts: Knowledge, node: ir.Node) -> list[Shape]:
    value = _shape(facts, operand(node))
    locations = next(shape for shape in (_shape(facts, v) for v in operands(node)[1:]) if len(shape) > 3)
    shapes = {"value": value, "sampling_locations": locations}
    (shape,) = output_shapes.deformable_attention(shapes, {}, facts.broadcast)
    return [(*shape[:2], *value[2:]) if op_of(node) == TENSORRT_PLUGIN else shape]


_UNARY = (
    "Identity Cast CastLike Neg Abs Not Sqrt Reciprocal Floor Ceil Clip Exp Log Erf Tanh Sigmoid Relu Gelu Sin Cos "
    "IsNaN IsInf Softmax LogSoftmax CumSum Trilu Dropout LayerNormalization SimplifiedLayerNormalization "
    f"RMSNormalization RotaryEmbedding {DOMAIN}::Dropout com.microsoft::Gelu "
    "com.microsoft::FastGelu com.microsoft::BiasGelu com.microsoft::QuickGelu com.microsoft::RotaryEmbedding "
    f"{DOMAIN}::Rotary"
)

RULES: dict[str, Callable[[Knowledge, ir.Node], list[Shape]]] = {
    **dict.fromkeys(_UNARY.split(), _same),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Where"), _elementwise),
    **dict.fromkeys(("And", "Or", "Xor", *COMPARISONS), _elementwise),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin"), _reduce),
    "Shape": _shape_of,
    "Size": lambda *_: [()],
    "ConstantOfShape": lambda facts, node: [_requested(facts, operand(node))],
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _sequence,
    "SequenceAt": _piece,
    "com.microsoft::MatMulNBits": lambda facts, node: [(*_shape(facts, operand(node))[:-1], attribute(node, "N"))],
    "Pad": _pad,
    "Range": _range,
    "Gather": _gather,
    "MatMul": _matmul,
    **dict.fromkeys(("Einsum", *FUSED_PRODUCTS), _einsum),
    f"{DOMAIN}::Attention": _our_attention,
    f"{DOMAIN}::SoftmaxDropout": _softmax_dropout,
    f"{DOMAIN}::UnpaddedAttention": _unpadded_attention,
    f"{DOMAIN}::TokenMask": _same,
    f"{DOMAIN}::Unpad": _unpad,
    f"{DOMAIN}::Repad": _repad(2),
    f"{DOMAIN}::TokenSum": _repad(1),
    **dict.fromkeys((f"{DOMAIN}::DeformableAttention", *VENDOR_DEFORMABLE_ATTENTION), _deformable_attention),
}
