"""How one level is sampled: by `GridSample`, or by indexing whole pixels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph.dims import Dim, Shape, product
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import RESHAPES, attribute, op_of, operand, operands, optional_input, stored_tensor
from ortops._fusion.graph.views import View, named
from ortops._fusion.rules.deformable.layout import regroup

_GRID_SAMPLES = ("GridSample", "com.microsoft::GridSample")
_CASTS = ("Cast", "CastLike")


@dataclass(frozen=True)
class Level:
    sampler: ir.Node
    image: ir.Value
    image_view: View
    # The image's height axis, which its width axis follows.
    height_axis: int
    # [images, queries, points, xy]: from -1 to 1 across the image, or from 0 to 1 if `is_discrete`.
    grid: ir.Value
    grid_view: View
    samples_view: View
    is_discrete: bool


def is_sampler(facts: Facts, node: ir.Node | None) -> bool:
    """Whether a node looks like the sampling of an image, closely enough to say why if it cannot be fused."""
    if node is None or op_of(node) not in ("Gather", "GatherND"):
        return op_of(node) in _GRID_SAMPLES
    is_computed = op_of(operand(node, 1).producer()) in ("Add", "Concat")
    return is_computed and _channels_last_image(facts, node) is not None


def read_level(facts: Facts, sampler: ir.Node) -> Level:
    if op_of(sampler) not in _GRID_SAMPLES:
        return _discrete_level(facts, sampler)
    if attribute(sampler, "align_corners", 0):
        raise NearMissError("its GridSample has align_corners=True")
    if (padding := attribute(sampler, "padding_mode", "zeros")) != "zeros":
        raise NearMissError(f"its GridSample has the padding mode {padding!r}, not 'zeros'")
    if (mode := attribute(sampler, "mode", "linear")) not in ("linear", "bilinear"):
        raise NearMissError(f"its GridSample has the mode {mode!r}, not bilinear")
    image, grid = operand(sampler), operand(sampler, 1)
    images, channels, height, width = shape = _rank_4(facts, image)
    _, queries, points, _ = _rank_4(facts, grid)
    image_view = _seen(named(("image", "channel", "pixel"), (images, channels, height * width)), shape)
    samples_view = named(("image", "channel", "query", "point"), (images, channels, queries, points))
    return Level(sampler, image, image_view, 2, grid, _grid_view(facts, grid), samples_view, is_discrete=False)


def _rank_4(facts: Facts, value: ir.Value) -> Shape:
    shape = facts.shape(value)
    if shape is None or len(shape) != 4:
        raise NearMissError("what it samples is not known to be a 2-D image")
    return shape


def _seen(view: View, shape: Shape | None) -> View:
    if (found := regroup(view, shape)) is None:
        raise NearMissError("the shape of its samples cannot be followed")
    return found


def _grid_view(facts: Facts, grid: ir.Value) -> View:
    return named(("image", "query", "point", "xy"), (*_rank_4(facts, grid)[:3], 2))


def _before(value: ir.Value, ops: frozenset[str]) -> ir.Value:
    while (node := value.producer()) is not None and op_of(node) in ops:
        value = operand(node)
    return value


def _channels_last_image(facts: Facts, gather: ir.Node) -> ir.Value | None:
    """The [images, height, width, channels] tensor from which `gather` takes whole pixels."""
    table, is_flat = operand(gather), op_of(gather) == "Gather"
    image = _before(table, RESHAPES) if is_flat else table
    shape, rows = facts.shape(image), facts.shape(table)
    if shape is None or rows is None or len(shape) != 4 or attribute(gather, "axis" if is_flat else "batch_dims", 0):
        return None
    return image if not is_flat or rows[1:] == shape[3:] else None


def _discrete_level(facts: Facts, gather: ir.Node) -> Level:
    """`image[n, :, y, x]`, where `(x, y) = clamp(int(grid * (width, height) + 0.5))` and `n` counts the images."""
    image = _channels_last_image(facts, gather)
    assert image is not None
    images, height, width, channels = shape = _rank_4(facts, image)
    rows, y, x = _indices(facts, gather, height, width)
    grid = _rounded_from(facts, x, 0, (width, height))
    if grid is not _rounded_from(facts, y, 1, (width, height)):
        raise NearMissError("its x and y indices come from different locations")
    sizes = _rank_4(facts, grid)
    # The indices may be counted by the images or by the locations. The node checks that those agree.
    is_counted = any(_counts_images(facts, rows, count) for count in (images, sizes[0]))
    if not is_counted or not all((facts.shape(i) or ())[:1] in ((images,), sizes[:1]) for i in (x, y)):
        raise NearMissError("its points do not each read the image that they belong to")
    image_view = _seen(named(("image", "pixel", "channel"), (images, height * width, channels)), shape)
    samples = named(("image", "query", "point", "channel"), (*sizes[:3], channels))
    samples_view = _seen(samples, facts.shape(gather.outputs[0]))
    return Level(gather, image, image_view, 1, grid, _grid_view(facts, grid), samples_view, is_discrete=True)


def _indices(facts: Facts, gather: ir.Node, height: Dim, width: Dim) -> list[ir.Value]:
    """The image, row and column that `gather` reads."""
    index = operand(gather, 1)
    if op_of(gather) == "GatherND":
        found = _stacked(facts, index) or []
    else:
        # A fourth term rules the sum out, however many follow.
        terms = list(itertools.islice(_terms(facts, index, 1), 4))[::-1]
        # A level of one row or column has equal strides, and then the order in which exporters add them decides.
        found = []
        for stride in (height * width, width, 1):
            found += [value for value, factor in terms if factor == stride and value not in found][:1]
        found = found if len(terms) == 3 else []
    if len(found) != 3 or len({len(facts.shape(value) or ()) for value in found}) != 1:
        raise NearMissError("it does not index pixels by image, row and column")
    return found


def _terms(facts: Facts, value: ir.Value, factor: Dim) -> Iterator[tuple[ir.Value, Dim]]:
    """`value * factor` as a sum of tensors times sizes."""
    node = value.producer()
    if node is not None and op_of(node) == "Add":
        for term in operands(node):
            yield from _terms(facts, term, factor)
    elif node is not None and op_of(node) == "Mul" and (size := _one_size(facts, operand(node, 1))) is not None:
        yield operand(node), factor * size
    else:
        yield value, factor


def _one_size(facts: Facts, value: ir.Value | None) -> Dim | None:
    sizes = None if value is None else facts.sizes(value) or facts.sizes(_before(value, RESHAPES.union(_CASTS)))
    return sizes[0] if sizes is not None and len(sizes) == 1 else None


def _stacked(facts: Facts, value: ir.Value) -> list[ir.Value] | None:
    """The tensors that were joined to give the entries of the last axis."""
    node, shape = value.producer(), facts.shape(value)
    if node is None or op_of(node) != "Concat" or not shape or attribute(node, "axis") not in (-1, len(shape) - 1):
        return None
    return operands(node) if all((facts.shape(part) or ())[-1:] == (1,) for part in operands(node)) else None


def _rounded_from(facts: Facts, index: ir.Value, which: int, sizes: tuple[Dim, Dim]) -> ir.Value:
    """The locations of which `index` is the clamped pixel coordinate `which`. No step here reorders elements."""
    # While `column` is set, the coordinate is that entry of each pair in `value`.
    value, column, steps = index, None, set()
    while (node := value.producer()) is not None:
        op, pair = op_of(node), _stacked(facts, value)
        if op in RESHAPES:
            value = operand(node)
        elif op == "Gather" and column is None and _column(facts, node) is not None:
            value, column = operand(node), _column(facts, node)
        elif column is not None and pair is not None and len(pair) == 2:
            value, column = pair[column], None
        elif op == "Clip" and [_one_size(facts, optional_input(node, i)) for i in (1, 2)] == [0, sizes[which] - 1]:
            value = operand(node)
            steps.add("clamp")
        elif op == "Cast" and attribute(node, "to") in (ir.DataType.INT64, ir.DataType.INT32):
            value = operand(node)
            steps.add("truncate")
        else:
            break
    scaled = _other_operand(facts, value, "Add", [0.5]) if len(steps) == 2 and column == which else None
    grid = None if scaled is None else _other_operand(facts, scaled, "Mul", list(sizes))
    if grid is None or (facts.shape(grid) or ())[3:] != (2,):
        raise NearMissError("its pixel indices are not int(location * size + 0.5), clamped to the level")
    return grid


def _column(facts: Facts, gather: ir.Node) -> int | None:
    shape, index = facts.shape(operand(gather)) or (), facts.scalar(operand(gather, 1))
    is_of_pairs = shape[-1:] == (2,) and attribute(gather, "axis", 0) in (-1, len(shape) - 1)
    return int(index) % 2 if is_of_pairs and index is not None else None


def _other_operand(facts: Facts, value: ir.Value, op: str, row: list[Dim] | list[float]) -> ir.Value | None:
    """`x`, if `value` is `op` of `x` and of `row` along the last axis."""
    node = value.producer()
    if node is None or op_of(node) != op:
        return None
    for x, other in (operands(node), operands(node)[::-1]):
        elements = facts.sizes(other) or facts.sizes(_before(other, RESHAPES.union(_CASTS)))
        if elements == row and product((facts.shape(other) or ())[:-1]) == 1:
            return x
    return None


def _counts_images(facts: Facts, rows: ir.Value, images: Dim) -> bool:
    """Whether `rows[n, ...]` is `n` everywhere."""
    while (facts.shape(rows) or ())[:1] == (images,):
        node = rows.producer()
        if (tensor := stored_tensor(rows)) is not None:
            array = tensor.numpy()
            return bool((np.arange(len(array)) == array.T).all())
        if node is not None and op_of(node) == "Range":
            return [_one_size(facts, operand(node, i)) for i in (0, 2)] == [0, 1]
        if node is None or op_of(node) not in RESHAPES | {"Expand", "Tile"}:
            break
        rank_before, rank = (len(facts.shape(value) or ()) for value in (operand(node), rows))
        if op_of(node) == "Expand" and rank_before != rank:
            break
        rows = operand(node)
    return False
