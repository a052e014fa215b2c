"""Finds attention that is spelled out: a product, steps on the scores, a `Softmax` and another product."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortops._fusion.editing import dropout
from ortops._fusion.editing.editor import Edit, Editor, NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim, Shape, product, quotient
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.idioms import after_nan_guard, is_over_last_axis
from ortops._fusion.graph.nodes import RESHAPES, label, only_reader, op_of, operand
from ortops._fusion.graph.nodes import operands as inputs_of
from ortops._fusion.graph.products import FLOAT_PRODUCTS, INTEGER_PRODUCTS, factor_of, matrices_of
from ortops._fusion.graph.shape_rules import product_labels
from ortops._fusion.graph.views import Part, View
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BATCH, HEAD, KEY, QUERY, WIDTH
from ortops._fusion.rules.attention import attention, operands, sinks
from ortops._fusion.rules.attention.attention import AttentionMatch, Plan
from ortops._fusion.rules.attention.scores import (
    read_scores,
    zeroes_hidden_keys,
    zeroes_hidden_rows,
)
from ortops._fusion.rules.attention.sinks import Normalisation
from ortops._fusion.rules.attention.unfusable import is_weight, why_quantized

_PRODUCTS = FLOAT_PRODUCTS + INTEGER_PRODUCTS
# Nodes that the search follows from a softmax to a product. Those that cannot be fused are followed to say so.
_UNARY = RESHAPES | {
    "Transpose",
    "Cast",
    "CastLike",
    "Tanh",
    "Clip",
    "Concat",
    "Div",
    "Sub",
    "QuantizeLinear",
    "DequantizeLinear",
}
_FOLLOWED = {**dict.fromkeys(_UNARY, (0,)), "Add": (0, 1), "Mul": (0, 1), "Max": (0, 1), "Where": (1, 2)}
_LONGEST_PATH = 24


def fuse(editor: Editor, softmax: ir.Node) -> None:
    normalisation = sinks.around(editor.facts, softmax)
    if paths := list(_paths(editor.facts, normalisation.scores, set())):
        reader = editor.analysis(TermReader)
        with editor.attempt("Attention", softmax) as g:
            match = _match(g.facts, reader, softmax, normalisation, paths)
            _rewrite(g, match, attention.check(g.facts, match.found, reader))


@dataclass
class _Match:
    found: AttentionMatch
    dropout: ir.Node | None


def _match(
    facts: Facts, reader: TermReader, softmax: ir.Node, normalisation: Normalisation, paths: list[list[ir.Value]]
) -> _Match:
    """The attention along the first of `paths` that is one."""
    shape = facts.shape(normalisation.scores)
    if shape is None or len(shape) < 2:
        raise NearMissError("the rank of its scores is unknown or below 2")
    if not is_over_last_axis(facts, softmax):
        raise NearMissError("its softmax is over another axis than the keys")
    misses = []
    for path in paths:
        try:
            return _best_frame(facts, reader, normalisation, path, shape)
        except NearMissError as miss:
            misses.append(miss)
    raise misses[0]


def _rewrite(g: Edit, match: _Match, plan: Plan) -> None:
    found = match.found
    taken = {"scale": found.scale != 1, "softcap": "softcap" in found.attributes, "sinks": found.sinks is not None}
    g.absorbed += [name for name, is_taken in taken.items() if is_taken]
    if match.dropout is not None:
        found.inputs["seed"] = dropout.fresh_seed(g, match.dropout)
        found.attributes["dropout_p"] = dropout.rate(g.facts, match.dropout)
    attention.rewrite(g, found, plan)


def _paths(facts: Facts, value: ir.Value, seen: set[ir.Value], length: int = 0) -> Iterator[list[ir.Value]]:
    """The ways from `value` back to a product that is not a linear layer."""
    node = value.producer()
    if node is None or value in seen or length > _LONGEST_PATH:
        return
    seen.add(value)
    if op_of(node) in _PRODUCTS and not any(is_weight(facts, matrix) for matrix in matrices_of(node)):
        yield [value]
    for index in _FOLLOWED.get(op_of(node), ()):
        if index < len(node.inputs):
            yield from ([value, *path] for path in _paths(facts, operand(node, index), seen, length + 1))


def _best_frame(
    facts: Facts, reader: TermReader, normalisation: Normalisation, path: list[ir.Value], shape: Shape
) -> _Match:
    """The leading axes of the scores can be parted into batch and heads in several ways. Take the best."""
    total = product(shape[:-2])

    def match(heads: Dim) -> _Match:
        sizes = {BATCH: quotient(total, heads) or 0, HEAD: heads, QUERY: shape[-2], KEY: shape[-1]}
        view = views.regroup(views.named(sizes, sizes.values()), shape)
        if view is None:
            raise NearMissError("its scores cannot be parted into batch and heads")
        found = AttentionMatch(sizes, [], [], [], [], inner=[*path, *normalisation.inner])
        if normalisation.sinks is not None:
            found.sinks = sinks.read(reader, normalisation.sinks, view)
        _read_product(facts, found, *read_scores(facts, reader, found, normalisation.first, path, view))
        # With sinks, the probabilities may know a size by the symbol of either.
        seen = views.before_broadcast(view, facts.shape(normalisation.probabilities)) or view
        active = _read_values(facts, reader, found, normalisation.probabilities, seen)
        found.may_average = active is None and found.sinks is None
        return _Match(found, active)

    if len(shape) == 4:
        return match(shape[1])
    matches = [match(1)]
    first = matches[0].found
    stops = (*first.query, *first.key, *first.value, *first.result)
    seen = [p.stride for stop in stops for axis in stop.view for p in axis if p.role == BATCH]
    for heads in dict.fromkeys((*seen, *(product(shape[axis:-2]) for axis in range(len(shape) - 2)))):
        if heads != 1 and quotient(total, heads):
            # A split that suits one operand need not suit the scores.
            with contextlib.suppress(NearMissError):
                matches.append(match(heads))
    return max(
        matches, key=lambda m: sum(-len(m.found.query) - 9 if s is None else len(s.passed) for s in m.found.best())
    )


def _labels(facts: Facts, node: ir.Node) -> tuple[list[str], list[str], list[str]]:
    if op_of(node) in INTEGER_PRODUCTS:
        raise NearMissError(why_quantized(node))
    labels = product_labels(facts, node)
    if labels is None or any(len(set(names)) < len(names) for names in labels):
        raise NearMissError(f"the axes of its {node.op_type} are unknown or repeated")
    return labels


def _seen_by_labels(facts: Facts, value: ir.Value, names: Sequence[str], known: dict[str, tuple[Part, ...]]) -> View:
    """The view of an operand of a product. Its one axis that the scores lack is the width."""
    shape = facts.shape(value) or ()
    parts = tuple(known.get(name, views.named(WIDTH, [size])[0]) for name, size in zip(names, shape, strict=True))
    view = views.before_broadcast(parts, shape)
    if view is None or sum(name not in known for name in names) != 1:
        raise NearMissError("one of its products is not over one axis")
    if any(size != 1 and not axis for size, axis in zip(shape, view, strict=True)):
        raise NearMissError("its values may have more heads or batches than its scores")
    return view


def _read_product(facts: Facts, found: AttentionMatch, node: ir.Node, view: View) -> None:
    *sides, result = _labels(facts, node)
    known = dict(zip(result, view, strict=True))
    seen = [(v, _seen_by_labels(facts, v, names, known)) for v, names in zip(inputs_of(node), sides, strict=True)]
    if KEY in views.roles_of(seen[0][1]) or QUERY in views.roles_of(seen[1][1]):
        seen.reverse()
    widths = {product(p.size for axis in view for p in axis if p.role == WIDTH) == 1 for _, view in seen}
    is_shared = set(sides[0]) - set(result) == set(sides[1]) - set(result) and len(widths) == 1
    if not is_shared or KEY in views.roles_of(seen[0][1]) or QUERY in views.roles_of(seen[1][1]):
        raise NearMissError("its first product is not one of queries and keys")
    found.query, found.key = (operands.upstream(facts, *pair, through_scales=True) for pair in seen)


def _read_values(
    facts: Facts, reader: TermReader, found: AttentionMatch, value: ir.Value, view: View
) -> ir.Node | None:
    """Walk from the softmax on to the second product. Return the `Dropout` on the way, if there is an active one."""
    active = None
    while True:
        found.inner.append(value)
        if (guarded := after_nan_guard(facts, value)) is not None:
            value = guarded
            continue
        node = only_reader(value)
        if node is None:
            raise NearMissError("its probabilities are also used elsewhere")
        if op_of(node) in _PRODUCTS:
            break
        if op_of(node) == "Where" and (
            zeroes_hidden_rows(facts, reader, found, node, value, view)
            or zeroes_hidden_keys(reader, found, node, value, view)
        ):
            value = node.outputs[0]
            continue
        rate = dropout.rate(facts, node)
        keeps_axes = views.is_float_cast(facts, node) or rate == 0 or (rate is not None and active is None)
        after = view if keeps_axes else views.forward(facts, node, view)
        if after is None or node.inputs[0] is not value:
            raise NearMissError(f"its probabilities pass through {op_of(node)}")
        value, view, active = node.outputs[0], after, node if rate else active

    if factor_of(node) != 1:
        raise NearMissError(f"its second product is a {node.op_type} that also scales the result")
    *sides, result = _labels(facts, node)
    own = 0 if node.inputs[0] is value else 1
    values, known = operand(node, 1 - own), dict(zip(sides[own], view, strict=True))
    summed = [name for name in sides[own] if name not in result]
    is_over_keys = len(summed) == 1 and summed[0] in sides[1 - own] and values is not value
    if not is_over_keys or any((p.role == KEY) != (name in summed) for name in known for p in known[name]):
        raise NearMissError("its second product is not over the axis of the softmax")
    seen = _seen_by_labels(facts, values, sides[1 - own], known)
    if QUERY in views.roles_of(seen) or (KEY in views.roles_of(seen)) != (KEY in views.roles_of(view)):
        raise NearMissError("its values do not go with the keys alone")
    axes = {**dict(zip(sides[1 - own], seen, strict=True)), **known}
    if axes.keys() - set(summed) != set(result):
        raise NearMissError(f"{label(node)} sums over more than the keys")
    found.value = operands.upstream(facts, values, seen, through_scales=False)
    # The values may be what decides a size.
    whole = views.before_broadcast(tuple(axes[name] for name in result), facts.shape(node.outputs[0]))
    if whole is None:
        raise NearMissError("its values may have more heads or batches than its scores")
    found.result = operands.downstream(facts, node.outputs[0], whole)
    return active
