"""Writes one `Attention` node for attention that has been found, in whatever form."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit, NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import Dim
from ortops._fusion.graph.nodes import FLOATS
from ortops._fusion.masks import terms
from ortops._fusion.masks.filters import Band, ScoreChange
from ortops._fusion.masks.masking import Masking, resolve
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BATCH, HEAD, KEY, QUERY, WIDTH, Term
from ortops._fusion.rules.attention import operands
from ortops._fusion.rules.attention.operands import Candidate
from ortops._operators.attention import ATTENTION, OPEN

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


def write(g: Edit, found: AttentionMatch, reader: TermReader, only_if_better: bool = False) -> Sequence[ir.Value]:
    """Replace the attention that was found, and return the outputs of the new node."""
    masking = resolve(found.steps, reader, found.sizes[QUERY], found.sizes[KEY], found.band, found.may_average)
    best = found.best()
    g.absorbed += sorted({copy for candidate in best if candidate is not None for copy in candidate.passed})
    is_smaller = masking.band != found.band or any(step.term.is_repeated for step in found.steps)
    if only_if_better and not g.absorbed and not is_smaller:
        return ()
    g.absorbed += _describe(masking)

    nearest = [found.query[0], found.key[0], found.value[0]]
    near = [(candidate or first).value for candidate, first in zip(best, nearest, strict=False)]
    dtypes = {dtype for value in near if (dtype := g.facts.dtype(value)) is not None}
    if not dtypes or not dtypes <= FLOATS:
        raise NearMissError(f"it computes in {', '.join(sorted(t.name for t in dtypes - FLOATS)) or 'an unknown type'}")
    dtype = min(dtypes) if len(dtypes) == 1 else ir.DataType.FLOAT

    inputs, attributes, scale = dict(found.inputs), dict(found.attributes), found.scale
    for name, candidate, candidates in zip(ATTENTION.inputs, best, (found.query, found.key, found.value), strict=False):
        roles = QUERY_ROLES if name == "query" else KEY_ROLES
        candidate = candidate or operands.made_usable(g, candidates[0], found.sizes_of(candidates, roles), near)
        value, attributes[f"{name}_perm"] = operands.as_input(g, candidate, roles, near)
        inputs[name] = g.cast(value, dtype) if len(dtypes) > 1 else value
        scale = scale and scale * candidate.scale
    for factor in found.factors:
        order = [attributes["query_perm"].index(axis) for axis in range(4)]
        value = g.Expand(terms.write(g, terms.apply("Cast", factor, dtype=dtype), found.sizes, near), [1] * 4)
        inputs["query"] = g.Mul(inputs["query"], g.permute(value, order))
    if masking.mask is not None:
        inputs["mask"] = terms.write(g, masking.mask, found.sizes, near)
    if masking.bias is not None:
        bias = (
            masking.bias if masking.bias.dtype == dtype else terms.apply("Cast", masking.bias, dtype=ir.DataType.FLOAT)
        )
        inputs["bias"] = terms.write(g, bias, found.sizes, near)
    if masking.mean_of_hidden_rows:
        attributes["mean_of_hidden_rows"] = 1
    left, right, bottom_right = masking.band
    attributes.update(causal=right == 0, window_left=left, window_right=right or OPEN, bottom_right=bool(bottom_right))
    attributes.update(default_scale=scale is None, scale=1.0 if scale is None else scale)

    result = best[3] or found.result[0]
    layout = operands.axes(result, QUERY_ROLES) if best[3] else [(role, 1) for role in QUERY_ROLES]
    attributes["output_perm"] = tuple(QUERY_ROLES.index(role) for role, _ in layout)
    outputs = ATTENTION.emit(g, inputs, **attributes)
    if best[3] is None:
        raise NearMissError("its result mixes the axes of batch and heads")
    output = outputs[0] if [size for _, size in layout] == list(g.facts.shape(result.value) or ()) else None
    output = output or g.reshape(outputs[0], g.facts.shape(result.value) or (), near)
    g.replace(result.value, g.cast(output, g.facts.dtype(result.value) or dtype) if len(dtypes) > 1 else output)
    g.release(found.inner, near[:2])
    g.release(result.trail, [outputs[0], *near])
    return outputs


def _describe(masking: Masking) -> list[str]:
    left, right, _ = masking.band
    is_padding = masking.mask is not None and QUERY not in masking.mask.roles
    features = {
        "causal": right == 0,
        "window": left != OPEN or right not in (0, OPEN),
        "padding": is_padding,
        "dense mask": masking.mask is not None and not is_padding,
        "dense bias": masking.bias is not None and masking.bias.roles >= {QUERY, KEY},
        "bias": masking.bias is not None and not masking.bias.roles >= {QUERY, KEY},
    }
    return [name for name, is_there in features.items() if is_there]
