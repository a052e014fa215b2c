"""Writes one `Attention` node for attention that has been found, in whatever form."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim, order, product, quotient, symbols_of
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import FLOATS
from ortops._fusion.graph.views import Part, View
from ortops._fusion.masks import terms
from ortops._fusion.masks.bands import Band, Frame
from ortops._fusion.masks.filters import ScoreChange
from ortops._fusion.masks.masking import Masking, resolve
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BATCH, HEAD, KEY, QUERY, WIDTH, Term
from ortops._fusion.rules.attention import operands
from ortops._fusion.rules.attention.operands import Candidate
from ortops._operators.attention import FAINT_ATTENTION, OPEN

QUERY_ROLES = (BATCH, HEAD, QUERY, WIDTH)
KEY_ROLES = (BATCH, HEAD, KEY, WIDTH)


@dataclass
class AttentionMatch:
    """Attention as a graph has it. Each operand comes with all the tensors that could stand for it, nearest first."""

    # Of batch, head, query and key, in that order.
    sizes: Mapping[str, Dim]
    query: list[Candidate]
    key: list[Candidate]
    value: list[Candidate]
    result: list[Candidate]
    # None stands for 1 / sqrt(width), where the width is not a number.
    scale: float | None = 1.0
    steps: list[ScoreChange] = field(default_factory=list)
    # Factors of the scores that vary, but not from key to key.
    factors: list[Term] = field(default_factory=list)
    band: Band = field(default_factory=Band)
    may_average: bool = True
    sinks: Term | None = None
    # What lies between the two products, and is no longer computed.
    inner: list[ir.Value] = field(default_factory=list)
    # Further inputs and attributes of the node.
    inputs: dict[str, ir.Value | None] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)

    def sizes_of(self, candidates: Sequence[Candidate], roles: Sequence[str]) -> dict[str, Dim]:
        """The size of each role. Lengths and widths are the operand's own."""
        own = {part.role: part.size for part in views.in_memory(candidates[0].view)}
        return {role: own.get(WIDTH, 1) if role == WIDTH else self.sizes[role] for role in roles}

    def best(self) -> list[Candidate | None]:
        """Where to read query, key and value, and where to write. None where nothing can be used in place."""
        query, result = (
            max(
                (s for s in candidates if operands.is_usable(s, self.sizes_of(candidates, QUERY_ROLES))),
                key=operands.merit,
                default=None,
            )
            for candidates in (self.query, self.result)
        )
        keys, values = (
            [
                candidate
                for candidate in candidates
                if operands.is_usable(candidate, self.sizes_of(candidates, KEY_ROLES), is_shared=True)
            ]
            for candidates in (self.key, self.value)
        )
        pairs = [
            p for p in itertools.product(keys, values) if len({operands.key_heads(s, self.sizes[HEAD]) for s in p}) == 1
        ]
        key, value = max(
            pairs,
            key=lambda pair: [sum(ranks) for ranks in zip(*map(operands.merit, pair), strict=True)],
            default=(None, None),
        )
        return [query, key, value, result]


@dataclass(frozen=True)
class Plan:
    """What a node can make of a match."""

    masking: Masking
    # Where to read query, key and value. None where a copy is needed.
    sources: list[Candidate | None]
    result: Candidate
    # The type in which the node computes, and whether its operands have several.
    dtype: ir.DataType
    is_mixed: bool

    @property
    def copies(self) -> list[str]:
        """What the report calls the copies that are saved."""
        return sorted({copy for one in (*self.sources, self.result) if one is not None for copy in one.passed})


def write(g: Edit, found: AttentionMatch, reader: TermReader, only_if_better: bool = False) -> Sequence[ir.Value]:
    """Check the attention that was found, replace it, and return the outputs of the new node."""
    plan = check(g.facts, found, reader)
    is_smaller = plan.masking.band != found.band or any(step.term.is_repeated for step in found.steps)
    if only_if_better and not g.absorbed and not plan.copies and not is_smaller:
        return ()
    return rewrite(g, found, plan)


def check(facts: Facts, found: AttentionMatch, reader: TermReader) -> Plan:
    """Decide whether and how one node gives the same results. Nothing is written."""
    # The values have as many keys as the scores, and the kernel takes no others.
    frame = Frame(facts, found.sizes[QUERY], _extent(found.key[0].view, KEY))
    slopes, has_sink = found.inputs.get("alibi_slopes"), found.sinks is not None and not reader.may_hide(found.sinks)
    is_plain = (slopes is None or facts.scalar(slopes) == 0) and found.attributes.get("wanted", 1) == 1
    masking = resolve(
        found.steps, reader, frame, found.band, found.may_average, found.may_average and is_plain, has_sink
    )
    *sources, result = found.best()
    dtypes = {dtype for value in _near(found, sources) if (dtype := facts.dtype(value)) is not None}
    if not dtypes or not dtypes <= FLOATS:
        raise NearMissError(f"it computes in {', '.join(sorted(t.name for t in dtypes - FLOATS)) or 'an unknown type'}")
    if result is None:
        raise NearMissError("its result mixes the axes of batch and heads")
    return Plan(masking, sources, result, min(dtypes) if len(dtypes) == 1 else ir.DataType.FLOAT, len(dtypes) > 1)


def rewrite(g: Edit, found: AttentionMatch, plan: Plan) -> Sequence[ir.Value]:
    g.absorbed += [*plan.copies, *_describe(plan.masking)]
    near = _near(found, plan.sources)
    inputs, attributes = dict(found.inputs), dict(found.attributes)
    _write_operands(g, found, plan, inputs, attributes)
    _write_masks(g, found, plan, inputs, attributes)
    layout = operands.axes(plan.result, QUERY_ROLES)
    attributes["output_perm"] = tuple(QUERY_ROLES.index(role) for role, _ in layout)
    outputs = FAINT_ATTENTION.emit(g, inputs, **attributes)
    output = _as_result(g, outputs[0], plan.result, layout, near)
    g.replace(
        plan.result.value, g.cast(output, g.facts.dtype(plan.result.value) or plan.dtype) if plan.is_mixed else output
    )
    g.release(found.inner, near[:2])
    g.release(plan.result.trail, [outputs[0], *near])
    return outputs


def _near(found: AttentionMatch, sources: Sequence[Candidate | None]) -> list[ir.Value]:
    operands = (found.query, found.key, found.value)
    return [(source or candidates[0]).value for source, candidates in zip(sources, operands, strict=True)]


def _extent(view: View, role: str) -> Dim:
    return product(part.size for axis in view for part in axis if part.role == role)


def _write_operands(
    g: Edit, found: AttentionMatch, plan: Plan, inputs: dict[str, ir.Value | None], attributes: dict[str, Any]
) -> None:
    near, scale = _near(found, plan.sources), found.scale
    for name, source, candidates in zip(
        FAINT_ATTENTION.inputs, plan.sources, (found.query, found.key, found.value), strict=False
    ):
        roles = QUERY_ROLES if name == "query" else KEY_ROLES
        candidate = source or operands.made_usable(g, candidates[0], found.sizes_of(candidates, roles), near)
        value, attributes[f"{name}_perm"] = operands.as_input(g, candidate, roles, near)
        inputs[name] = g.cast(value, plan.dtype) if plan.is_mixed else value
        scale = scale and scale * candidate.scale
        heads = _extent(candidate.view, HEAD)
        if quotient(found.sizes[HEAD], heads) is None and symbols_of(heads) not in ([], [heads]):
            # Were one factor of it broadcast, the kernel would take the rest for grouped heads.
            g.check(heads, found.sizes[HEAD], "queries, keys and values must have the same heads")
    for factor in found.factors:
        back = [attributes["query_perm"].index(axis) for axis in range(4)]
        value = g.Expand(terms.write(g, terms.apply("Cast", factor, dtype=plan.dtype), found.sizes, near), [1] * 4)
        inputs["query"] = g.Mul(inputs["query"], g.permute(value, back))
    attributes.update(default_scale=scale is None, scale=1.0 if scale is None else scale)


def _write_masks(
    g: Edit, found: AttentionMatch, plan: Plan, inputs: dict[str, ir.Value | None], attributes: dict[str, Any]
) -> None:
    masking, near = plan.masking, _near(found, plan.sources)
    if masking.mask is not None:
        inputs["mask"] = terms.write(g, masking.mask, found.sizes, near)
    for name, bias in (("bias", masking.bias), ("faint_bias", masking.faint and masking.faint.bias)):
        if bias is not None:
            accepted = bias if bias.dtype == plan.dtype else terms.apply("Cast", bias, dtype=ir.DataType.FLOAT)
            inputs[name] = terms.write(g, accepted, found.sizes, near)
    if masking.faint is not None:
        attributes.update(faint_band=masking.faint.band, faint_fills=masking.faint.fills)
    if found.sinks is not None:
        sinks = terms.write(g, terms.apply("Cast", found.sinks, dtype=ir.DataType.FLOAT), found.sizes, near)
        inputs["sinks"] = g.Reshape(sinks, [-1])
    if masking.mean_of_hidden_rows:
        attributes["mean_of_hidden_rows"] = 1
    left, right, bottom_right = masking.band
    attributes.update(causal=right == 0, window_left=left, window_right=right or OPEN, bottom_right=bool(bottom_right))
    for own, wanted in sorted(masking.needs, key=lambda pair: tuple(map(order, pair))):
        g.check(own, wanted, "a causal or window mask must be as long as its queries and its keys, cache included")


def _as_result(
    g: Edit, output: ir.Value, result: Candidate, layout: Sequence[tuple[str, Dim]], near: Sequence[ir.Value]
) -> ir.Value:
    """The node's output in the shape of the tensor that it replaces."""
    sizes = dict(zip((role for role, _ in layout), g.facts.shape(output) or (), strict=True))
    for role, wanted in layout:
        # What made the scores larger may be gone, such as the `Expand` of a mask.
        if role != WIDTH and not g.facts.symbols.covers(sizes[role], wanted):
            g.check(sizes[role], wanted, "a mask must not have a larger batch or more rows than the queries")
    whole = {Part(role, wanted): sizes[role] for role, wanted in layout}
    shape = [product(whole.get(part, part.size) for part in axis) for axis in result.view]
    return g.reshape(output, shape, near)


def _describe(masking: Masking) -> list[str]:
    left, right, _ = masking.band
    is_padding = masking.mask is not None and QUERY not in masking.mask.roles
    biases = [bias.roles for bias in (masking.bias, masking.faint and masking.faint.bias) if bias is not None]
    is_dense = any(roles >= {QUERY, KEY} for roles in biases)
    features = {
        "causal": right == 0,
        "window": left != OPEN or right not in (0, OPEN),
        "padding": is_padding,
        "dense mask": masking.mask is not None and not is_padding,
        "dense bias": is_dense,
        "bias": masking.bias is not None and not is_dense,
    }
    return [name for name, is_there in features.items() if is_there]
