"""Deformable attention in standard operators: samples of each level, joined, weighted and summed over the points.

That core alone decides whether a place is fused. How its inputs were laid out decides only how much else can go: the
rule looks for the tensors from which all levels were cut, and where it finds none it rearranges and joins the pieces.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortops._fusion.editing.arranging import arrange
from ortops._fusion.editing.editor import Edit, Editor, NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim, product, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, only_reader, op_of, operand, operands
from ortops._fusion.graph.views import Part, View
from ortops._fusion.rules.deformable import layout
from ortops._fusion.rules.deformable.arithmetic import OPERATOR, Sampling, emit
from ortops._fusion.rules.deformable.layout import Source, extent
from ortops._fusion.rules.deformable.levels import Level, is_sampler, read_level

_VALUE = ("batch", "pixel", "head", "channel")
_WEIGHTS = ("batch", "query", "head", "point")
_LOCATIONS = (*_WEIGHTS, "xy")
_OUTPUT = ("batch", "query", "head", "channel")
_LOST = "the layout of its samples cannot be followed"


def fuse_weighted_sum(editor: Editor, total: ir.Node) -> None:
    weighting = _maker(editor.facts, operand(total))
    if weighting is None or op_of(weighting) != "Mul":
        return
    for samples, weights in (operands(weighting), operands(weighting)[::-1]):
        maker = _maker(editor.facts, samples)
        pieces = operands(maker) if maker is not None and op_of(maker) == "Concat" else [samples]
        if all(is_sampler(editor.facts, _maker(editor.facts, piece)) for piece in pieces):
            with editor.attempt(OPERATOR, total) as g:
                match = _match(g.facts, total, weighting, samples, weights)
                for own, widened in match.unproven:
                    g.require(own, widened, "the weights of deformable attention are no larger than its samples")
                _rewrite(g, match, _checked_points(match.levels))
            return


def _maker(facts: Facts, value: ir.Value) -> ir.Node | None:
    """The node that computed the elements of `value`, before any rearranging."""
    while (node := value.producer()) is not None and views.moves_elements(facts, node):
        value = operand(node)
    return node


class _Match(NamedTuple):
    total: ir.Node
    sum_view: View
    weighting: ir.Node
    levels: list[Level]
    # For each level, or for all at once, the tensors from which an input was made.
    images: list[list[Source]]
    grids: list[list[Source]]
    shares: list[list[Source]]
    # Sizes of the samples and of their product with the weights, where only a run can show them equal.
    unproven: list[tuple[Dim, Dim]]


def _match(facts: Facts, total: ir.Node, weighting: ir.Node, samples: ir.Value, weights: ir.Value) -> _Match:
    levels, samples_view = _read_levels(facts, samples)
    weights_views = _weights_views(facts, weights, samples_view)
    product_shape = facts.shape(weighting.outputs[0])
    product_view, unproven = layout.regroup(samples_view, product_shape), []
    if product_view is None and product_shape is not None and len(product_shape) == len(samples_view):
        product_view = views.before_broadcast(samples_view, product_shape)
        unproven = list(zip(facts.shape(samples) or (), product_shape, strict=False))
    sum_view = _summed(facts, total, _follow(facts, weighting.outputs[0], product_view, operand(total)))
    images = [layout.trace(facts, level.image, level.image_view, "pixel") for level in levels]
    grids = [layout.trace(facts, one.grid, one.grid_view, "point", scaled=not one.is_discrete) for one in levels]
    shares = [max((layout.trace(facts, weights, view, "point") for view in weights_views), key=len)]
    return _Match(total, sum_view, weighting, levels, images, grids, shares, unproven)


def _checked_points(levels: Sequence[Level]) -> tuple[int, ...]:
    """The number of points of each level, if one node can sample them all."""
    points = static(extent(level.grid_view, "point") for level in levels)
    if points is None:
        raise NearMissError("its number of points is not fixed")
    if len({level.is_discrete for level in levels}) > 1:
        raise NearMissError("its levels are not all sampled in the same way")
    return points


def _rewrite(g: Edit, match: _Match, points: tuple[int, ...]) -> None:
    total, sum_view, weighting, levels, images, grids, shares, _ = match
    traces, is_discrete = [*images, *grids, *shares], levels[0].is_discrete
    heads = layout.count_heads([*traces, [Source(total.outputs[0], sum_view)]])
    value = _join(g, images, heads, _VALUE, "pixel")
    locations = _join(g, grids, heads, _LOCATIONS, "point", usual=(1, 0) if is_discrete else (2, -1))
    level_of_point = g.constant(np.repeat(np.arange(len(levels)), points))
    scale, origin = (1.0, 0.0) if is_discrete else (locations.gain / 2, (locations.shift + 1) / 2)
    sampling = Sampling(
        value.value,
        *_level_tensors(g, levels),
        level_of_point,
        locations.value,
        _join(g, shares, heads, _WEIGHTS, "point").value,
        scale,
        origin,
        is_discrete,
    )
    replaced = {weighting, *(level.sampler for level in levels)}
    for trace in traces:
        values = [source.value for source in trace]
        read = next(
            (i for i, value in enumerate(values) if value in sampling or set(value.consumers()) & set(g.nodes)), 0
        )
        g.release(values[:read], [values[read]])
        replaced.update(filter(None, (value.producer() for value in values[:read])))
    _replace_sum(g, total, sum_view, heads, emit(g, sampling, replaced))


def _read_levels(facts: Facts, samples: ir.Value) -> tuple[list[Level], View]:
    """The levels in `samples`, and its view, with the points of all levels counted end to end."""
    maker = _maker(facts, samples)
    assert maker is not None
    levels, seen = [], []
    for piece in operands(maker) if op_of(maker) == "Concat" else [samples]:
        sampler = _maker(facts, piece)
        assert sampler is not None
        levels.append(read_level(facts, sampler))
        seen.append(_follow(facts, sampler.outputs[0], levels[-1].samples_view, piece))
    if op_of(maker) != "Concat":
        return levels, seen[0]
    axis, shape = attribute(maker, "axis") % len(seen[0]), facts.shape(maker.outputs[0])
    others = [(*view[:axis], *view[axis + 1 :]) for view in seen]
    stride = extent(others[0], "point")
    # The joined axis has to be the outermost digit of each level's points, if they have one there.
    runs = [part for view in seen for part in views.in_memory((view[axis],))]
    if len({_outline(view) for view in others}) > 1 or any((run.role, run.stride) != ("point", stride) for run in runs):
        raise NearMissError("its levels are not joined along their points")
    joined = (*others[-1][:axis], (Part("point", shape[axis], stride),), *others[-1][axis:]) if shape else None
    return levels, _follow(facts, maker.outputs[0], joined and layout.regroup(joined, shape), samples)


def _outline(view: View) -> tuple[object, ...]:
    """A view without the names of its dynamic sizes, which a `Concat` makes equal."""
    return tuple(tuple((part.role, static(part[1:])) for part in axis) for axis in view)


def _follow(facts: Facts, value: ir.Value, view: View | None, end: ir.Value) -> View:
    """The view of `end`, which is `value` rearranged. Nothing on the way may be needed elsewhere."""
    while view is not None:
        reader = only_reader(value)
        if reader is None:
            raise NearMissError(f"its intermediate result {value.name!r} is used elsewhere")
        if value is end:
            return view
        value, view = reader.outputs[0], layout.forward(facts, reader, view)
    raise NearMissError(_LOST)


def _weights_views(facts: Facts, weights: ir.Value, samples: View) -> tuple[View, View]:
    """The view of the weights in their own names for the sizes, and in those of the samples."""
    view = views.before_broadcast(samples, facts.shape(weights))
    if view is None:
        raise NearMissError("the layout of its weights cannot be followed")
    if "channel" in views.roles_of(view):
        raise NearMissError("its weights differ from channel to channel")
    if not all(views.is_whole(view, role, extent(samples, role)) for role in ("image", "query", "point")):
        raise NearMissError("it does not have one weight for each head, query and point")
    return view, tuple(theirs if own else () for own, theirs in zip(view, samples[-len(view) :], strict=False))


def _summed(facts: Facts, total: ir.Node, view: View) -> View:
    axes = {axis % len(view) for axis in facts.integers(total, 1, "axes") or ()}
    gone, kept = (tuple(parts for i, parts in enumerate(view) if (i in axes) == side) for side in (True, False))
    if not axes or views.roles_of(gone) - {"point"} or "point" in views.roles_of(kept):
        raise NearMissError("it sums over another axis than its points")
    if (result := layout.regroup(kept, facts.shape(total.outputs[0]))) is None:
        raise NearMissError(_LOST)
    return result


def _join(
    g: Edit,
    traces: Sequence[Sequence[Source]],
    heads: int,
    roles: Sequence[str],
    role: str,
    usual: tuple[float, float] = (1, 0),
) -> Source:
    """The targets of `traces`, end to end along `role`, as a tensor with one axis for each of `roles`.

    `usual` is the gain and shift that leave the least to do.
    """

    def cheapest(sources: Sequence[Source]) -> Source:
        options = [(s, view) for s in sources if (view := layout.with_heads(s.view, heads)) is not None]
        if not options:
            raise NearMissError("its heads cannot be told from its batch")

        def cost(option: tuple[Source, View]) -> tuple[bool, ...]:
            source, view = option
            needs_reshape = g.facts.shape(source.value) != tuple(extent(view, name) for name in roles)
            return not layout.is_in_order(view, roles), (source.gain, source.shift) != usual, needs_reshape

        source, view = min(options, key=cost)
        arranged = arrange(g, source.value, view, {name: extent(view, name) for name in roles})
        return Source(arranged, view, gain=source.gain, shift=source.shift)

    if shared := [
        source for source in traces[0] if layout.with_heads(source.view, heads) and _holds_all(source, traces, role)
    ]:
        return cheapest(shared)
    pieces = [cheapest([s for s in trace if not s.is_cut and (s.gain, s.shift) == (1, 0)]).value for trace in traces]
    return Source(g.Concat(*pieces, axis=roles.index(role)), ())


def _holds_all(whole: Source, traces: Sequence[Sequence[Source]], role: str) -> bool:
    """Whether the targets are consecutive pieces of `whole`, and leave nothing over that would be read."""
    ends: set[Dim] = {0}
    for trace in traces:
        source = next((source for source in trace if source.value is whole.value), None)
        same = source is not None and (source.view, source.gain, source.shift) == (whole.view, whole.gain, whole.shift)
        if source is None or not same or source.start not in ends:
            return False
        # A piece's length may have had several names on the way.
        ends = {source.start + extent(piece.view, role) for piece in trace if not piece.is_cut}
    length = extent(whole.view, role)
    return length in ends or (role == "pixel" and len(traces) > 1)


def _level_tensors(g: Edit, levels: Sequence[Level]) -> tuple[ir.Value, ir.Value]:
    """`spatial_shapes` and `level_start_index`."""
    axes = [(level.image, level.height_axis + i) for level in levels for i in (0, 1)]
    sizes = tuple((g.facts.shape(image) or ())[axis] for image, axis in axes)
    if (numbers := static(sizes)) is not None:
        fixed = np.array(numbers, np.int64).reshape(-1, 2)
        return g.constant(fixed), g.constant(np.cumsum(fixed.prod(1)) - fixed.prod(1))
    shapes = g.once(("levels", sizes), lambda: g.Reshape(g.Concat(*(_size(g, *a) for a in axes), axis=0), [-1, 2]))
    return shapes, g.once(("starts", sizes), lambda: g.CumSum(g.ReduceProd(shapes, [1], keepdims=0), 0, exclusive=1))


def _size(g: Edit, image: ir.Value, axis: int) -> ir.Value:
    """One size of `image` as a vector; from the `Reshape` that set it if possible, so that `image` is not needed."""
    node = image.producer()
    if node is not None and op_of(node) == "Transpose" and "perm" in node.attributes:
        return _size(g, operand(node), attribute(node, "perm")[axis])
    target = g.facts.sizes(operand(node, 1)) if node is not None and op_of(node) == "Reshape" else None
    if node is None or target is None or target[axis] in (0, -1):
        return g.Shape(image, start=axis, end=axis + 1)
    return g.Gather(operand(node, 1), [axis])


def _replace_sum(g: Edit, total: ir.Node, view: View, heads: int, output: ir.Value) -> None:
    """Put `output` in the place of the sum, and of the nodes after it that only bring it into the same layout."""
    places = [(total.outputs[0], view)]
    while (reader := only_reader(places[-1][0])) and (seen := layout.forward(g.facts, reader, places[-1][1])):
        places.append((reader.outputs[0], seen))
    options = [(value, split) for value, seen in places if (split := layout.with_heads(seen, heads)) is not None]
    if not options:
        raise NearMissError("its heads cannot be told from its batch")
    old, wanted = min(reversed(options), key=lambda option: not layout.is_in_order(option[1], _OUTPUT))
    parts = views.in_memory(wanted)
    if len({part.role for part in parts}) < len(parts):
        raise NearMissError("its result is shuffled")
    # The old graph may have known these sizes by other names.
    batch, queries, _ = g.facts.shape(output) or ()
    names = {Part(role, extent(wanted, role)): size for role, size in (("batch", batch), ("query", queries))}
    shape = [product(names.get(part, part.size) for part in axis) for axis in wanted]
    if not layout.is_in_order(wanted, _OUTPUT):
        order = dict.fromkeys((*(part.role for part in parts), *_OUTPUT))
        output = g.reshape(output, (batch, queries, heads, extent(wanted, "channel")))
        output = g.Transpose(output, perm=[_OUTPUT.index(role) for role in order])
    g.replace(old, g.reshape(output, shape))
