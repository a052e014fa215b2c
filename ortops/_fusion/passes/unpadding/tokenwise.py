"""Which operators treat each token on its own, and how a layout passes through them.

Such an operator gives the same for a token whatever other tokens its tensors hold. An unknown one never counts.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortops._fusion.graph.dims import Shape, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import COMPARISONS, RESHAPES, attribute, is_used, op_of, operand, optional_input
from ortops._fusion.graph.products import FLOAT_PRODUCTS, INTEGER_PRODUCTS
from ortops._fusion.graph.shape_rules import permutation, product_labels, slice_bounds
from ortops._fusion.passes.unpadding.layouts import Layout, Place, digits, moved, reshaped, shape_of
from ortops._operators import SIGNATURES
from ortops._operators.signature import DOMAIN

# Its scale comes from all tokens, so it is token-wise only to within its own rounding.
DYNAMIC_QUANTIZERS = frozenset({"DynamicQuantizeLinear", "com.microsoft::DynamicQuantizeMatMul"})
_OUR_PRODUCTS = [f"{DOMAIN}::{name}" for name in ("Linear", "QueryKeyValue", "FeedForward", "GatedFeedForward")]
PRODUCTS = frozenset({*FLOAT_PRODUCTS, *INTEGER_PRODUCTS, *_OUR_PRODUCTS, "Gemm", "Conv", "com.microsoft::MatMulNBits"})


class _Parallel(NamedTuple):
    """The axes of the output along which nothing is mixed, and for the first inputs, which of theirs each is."""

    axes: Collection[int]
    inputs: Sequence[Mapping[int, int]]


class _MixesError(Exception):
    pass


def token_outputs(node: ir.Node) -> list[ir.Value]:
    """The outputs that share the layout of the first."""
    others = () if op_of(node) == "DynamicQuantizeLinear" else filter(is_used, node.outputs[1:])
    return [node.outputs[0], *others]


def input_layouts(facts: Facts, node: ir.Node, layout: Layout) -> list[Layout] | None:
    """The layout of each input, if a token of the output needs only the same token of the inputs."""
    after = shape_of(facts, node.outputs[0])
    layouts = [Layout()] * len(node.inputs)
    if after is None or not node.inputs:
        return None
    if op_of(node) in RESHAPES:
        before = shape_of(facts, operand(node))
        first = None if before is None else reshaped(layout, after, before)
        return first and [first, *layouts[1:]]
    try:
        parallel = _parallel(facts, node, len(after))
        if any(place.axis not in parallel.axes for place in filter(None, layout)):
            return None
        for index, axes in enumerate(parallel.inputs):
            if axes:
                layouts[index] = _of_input(layout, after, axes, _shape(facts, node.inputs[index]))
    except _MixesError:
        return None
    return layouts


def output_layout(facts: Facts, node: ir.Node, index: int, layout: Layout) -> Layout | None:
    """The layout of the output, if the node is token-wise in an input with this one."""
    before, after = shape_of(facts, node.inputs[index]), shape_of(facts, node.outputs[0])
    if before is None or after is None:
        return None
    if op_of(node) in RESHAPES:
        return reshaped(layout, before, after) if index == 0 else None
    try:
        axes = {own: axis for axis, own in _parallel(facts, node, len(after)).inputs[index].items()}
        found = Layout(*(place and moved(place, before, axes[place.axis], after) for place in layout))
    except (_MixesError, LookupError):
        return None
    layouts = input_layouts(facts, node, found)
    return found if layouts is not None and layouts[index] == layout else None


def is_resizable(facts: Facts, node: ir.Node, layout: Layout, inputs: Sequence[Layout]) -> bool:
    """Whether a token-wise node can be written for other numbers of sequences and tokens, with constant arguments."""
    pairs = [(value, own) for value, own in zip(node.inputs, inputs, strict=True) if own != Layout()]
    if not any(own.token for _, own in pairs):
        return False
    pairs += [(value, layout) for value in token_outputs(node)]
    return all((shape := shape_of(facts, value)) is not None and digits(shape, own) for value, own in pairs)


def arguments_left(facts: Facts, node: ir.Node) -> list[int]:
    """The inputs that a resized node still reads. Shapes, types and what can be folded are written anew."""
    count = 1 if op_of(node) in (*RESHAPES, "Expand", "CastLike") else len(node.inputs)
    values = enumerate(node.inputs[:count])
    return [index for index, value in values if value is not None and facts.constant(value) is None]


def _of_input(layout: Layout, after: Shape, axes: Mapping[int, int], before: Shape) -> Layout:
    places: list[Place | None] = []
    for place in layout:
        if place is None or place.axis not in axes or before[axes[place.axis]] == 1:
            places.append(None)
        elif (own := moved(place, after, axes[place.axis], before)) is not None:
            places.append(own)
        else:
            raise _MixesError
    batch, token = places
    if batch and not token and layout.token and layout.token.axis in axes and layout.token.is_alone(after):
        token = Place(axes[layout.token.axis], 1)
    return Layout(batch, token)


def _parallel(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    if op_of(node) not in _RULES:
        raise _MixesError
    return _RULES[op_of(node)](facts, node, rank)


def _shape(facts: Facts, value: ir.Value | None) -> Shape:
    shape = shape_of(facts, value)
    if shape is None:
        raise _MixesError
    return shape


def _integers(facts: Facts, node: ir.Node, index: int, name: str = "") -> tuple[int, ...]:
    numbers = facts.integers(node, index, name)
    if numbers is None:
        raise _MixesError
    return numbers


def _same(axes: Iterable[int]) -> dict[int, int]:
    return {axis: axis for axis in axes}


def _aligned(facts: Facts, value: ir.Value | None, rank: int) -> dict[int, int]:
    own = 0 if value is None else len(_shape(facts, value))
    return {rank - own + axis: axis for axis in range(own)}


def _except(facts: Facts, node: ir.Node, rank: int, mixed: Iterable[int], count: int | None = 1) -> _Parallel:
    """The first `count` inputs broadcast to the output."""
    axes = set(range(rank)) - {axis % rank for axis in mixed}
    return _Parallel(axes, [_aligned(facts, value, rank) for value in node.inputs[:count]])


def _elementwise(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    return _except(facts, node, rank, (), None)


def _first_input(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    return _except(facts, node, rank, ())


def _along_axis(default: int, count: int | None = 1) -> Callable[[Facts, ir.Node, int], _Parallel]:
    return lambda facts, node, rank: _except(facts, node, rank, [attribute(node, "axis", default)], count)


def _norm(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    return _except(facts, node, rank, range(attribute(node, "axis", -1) % rank, rank), None)


def _dropout(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    if optional_input(node, 2) is not None and facts.scalar(node.inputs[2]) != 0:
        raise _MixesError
    return _first_input(facts, node, rank)


def _batch_norm(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    return _except(facts, node, rank, range(rank) if attribute(node, "training_mode") else [1])


def _quantize(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    scale = _shape(facts, operand(node, 1))
    if attribute(node, "block_size"):
        return _except(facts, node, rank, [attribute(node, "axis", 1)], None)
    return _except(facts, node, rank, [] if scale in ((), (1,)) else [attribute(node, "axis", 1)])


def _reduce(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    before = len(_shape(facts, operand(node)))
    axes = (attribute(node, "axis", 0),) if op_of(node).startswith("Arg") else _integers(facts, node, 1, "axes")
    kept = [axis for axis in range(before) if axes and axis not in {gone % before for gone in axes}]
    inputs = _same(kept) if rank == before else dict(enumerate(kept))
    return _Parallel(inputs, [inputs])


def _transpose(_: Facts, node: ir.Node, rank: int) -> _Parallel:
    return _Parallel(range(rank), [dict(enumerate(permutation(node, rank)))])


def cut_axes(facts: Facts, node: ir.Node) -> list[int] | None:
    """The axes that a `Slice` does not take whole."""
    bounds, shape = slice_bounds(facts, node), shape_of(facts, operand(node))
    if bounds is None or shape is None:
        return None
    return [axis for axis, edges in bounds.items() if not edges or tuple(map(facts.likely, edges)) != (0, shape[axis])]


def _slice(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    cut = cut_axes(facts, node)
    if cut is None:
        raise _MixesError
    return _except(facts, node, rank, cut)


def _pad(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    pads, axes = _integers(facts, node, 1), _integers(facts, node, 3) or range(rank)
    return _except(facts, node, rank, [axis for i, axis in enumerate(axes) if pads[i] or pads[i + len(axes)]])


def _tile(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    return _except(facts, node, rank, [axis for axis, times in enumerate(_integers(facts, node, 1)) if times != 1])


def _gather(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    before, count = (len(_shape(facts, operand(node, index))) for index in (0, 1))
    axis = attribute(node, "axis", 0) % before
    data = {own + (count - 1 if own > axis else 0): own for own in range(before) if own != axis}
    return _Parallel(range(rank), [data, {axis + own: own for own in range(count)}])


def _gather_elements(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    data, indices = (_shape(facts, operand(node, index)) for index in (0, 1))
    axes = [axis for axis in range(rank) if axis != attribute(node, "axis", 0) % rank and data[axis] == indices[axis]]
    return _Parallel(axes, [_same(axes), _same(axes)])


def _product(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    labels = product_labels(facts, node)
    if labels is None or len(labels[2]) != rank or any(len(set(names)) < len(names) for names in labels):
        raise _MixesError
    *sides, result = labels
    return _Parallel(range(rank), [{i: side.index(n) for i, n in enumerate(result) if n in side} for side in sides])


def _by_weight(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    """A quantized product with one matrix, where the rows share their scale and zero point."""
    of_rows = {"MatMulInteger": (2,), "QLinearMatMul": (1, 2, 6, 7), "MatMulIntegerToFloat": (2, 4)}
    values = filter(None, (optional_input(node, index) for index in of_rows.get(node.op_type, ())))
    weight = _shape(facts, operand(node, 3 if node.op_type == "QLinearMatMul" else 1))
    if any(_shape(facts, v) not in ((), (1,)) for v in values) or (len(weight) != 2 and node.op_type != "MatMulNBits"):
        raise _MixesError
    return _except(facts, node, rank, [-1])


def _gemm(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    inputs = [{0: attribute(node, "transA", 0)}, {}, _aligned(facts, optional_input(node, 2), rank)]
    return _Parallel([0], inputs[: len(node.inputs)])


def _convolution(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    window, strides = static(_shape(facts, operand(node, 1))[2:]), attribute(node, "strides", [1] * rank)
    if window is None or any(attribute(node, "pads", ())):
        raise _MixesError
    return _except(facts, node, rank, [1, *(2 + i for i, size in enumerate(window) if (size, strides[i]) != (1, 1))])


def _rotary(_: Facts, node: ir.Node, rank: int) -> _Parallel:
    table = {0: 0, rank - 2: 1}
    return _Parallel(table, [_same(table), *([{}, {}, table] if optional_input(node, 3) else [table, table])])


def _our_layer(facts: Facts, node: ir.Node, rank: int) -> _Parallel:
    depth = 0 if node.op_type == "Embedding" else attribute(node, "input_axes", 1)
    leading = _same(range(len(_shape(facts, operand(node))) - depth))
    others = zip(SIGNATURES[node.op_type].inputs[1:], node.inputs[1:], strict=False)
    broadcast = [_aligned(facts, value, rank) if name in ("residual", "cos", "sin") else {} for name, value in others]
    return _Parallel(leading, [leading, *broadcast])


_ELEMENTWISE = (
    "Add Sub Mul Div Mod Pow Max Min Sum Mean Where And Or Xor Not Neg Abs Sign Sqrt Reciprocal Floor Ceil Round Clip "
    "Exp Log Erf Sin Cos Tan Tanh Sinh Cosh Atan IsNaN IsInf Cast Sigmoid HardSigmoid HardSwish Swish Relu LeakyRelu "
    "PRelu Elu Selu Celu Gelu Mish Softplus Softsign ThresholdedRelu BitwiseAnd BitwiseOr BitwiseXor BitwiseNot "
    "com.microsoft::Gelu com.microsoft::FastGelu com.microsoft::BiasGelu com.microsoft::QuickGelu"
)
_NORMS = (
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization com.microsoft::SkipLayerNormalization "
    "com.microsoft::SkipSimplifiedLayerNormalization"
)
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")

_RULES: dict[str, Callable[[Facts, ir.Node, int], _Parallel]] = {
    **dict.fromkeys((*_ELEMENTWISE.split(), *COMPARISONS), _elementwise),
    **dict.fromkeys(("Expand", "CastLike", "DynamicQuantizeLinear"), _first_input),
    **dict.fromkeys(_NORMS.split(), _norm),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK"), _along_axis(-1)),
    **dict.fromkeys((*(f"Reduce{kind}" for kind in _REDUCTIONS), "ArgMax", "ArgMin"), _reduce),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantize),
    **dict.fromkeys(FLOAT_PRODUCTS, _product),
    **dict.fromkeys((*INTEGER_PRODUCTS, "com.microsoft::MatMulNBits"), _by_weight),
    **dict.fromkeys((*_OUR_PRODUCTS, *(f"{DOMAIN}::{name}" for name in ("Norm", "Rotary", "Embedding"))), _our_layer),
    "Concat": _along_axis(0, None),
    "Split": _along_axis(0),
    "CumSum": lambda facts, node, rank: _except(facts, node, rank, _integers(facts, node, 1)),
    "Dropout": _dropout,
    "BatchNormalization": _batch_norm,
    "Transpose": _transpose,
    "Slice": _slice,
    "Pad": _pad,
    "Tile": _tile,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gemm": _gemm,
    "Conv": _convolution,
    "RotaryEmbedding": _rotary,
}
