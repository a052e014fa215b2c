"""Decides what to pack. It goes back from the outputs, and asks of each value which of its tokens matter."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from ortops._fusion.graph import views
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import FLOATS, RESHAPES, attribute, blaming, only_reader, op_of, operand, operands
from ortops._fusion.graph.shape_rules import product_labels
from ortops._fusion.masks.terms import BATCH, KEY, QUERY
from ortops._fusion.passes.unpadding import flow, tokenwise
from ortops._fusion.passes.unpadding.attentions import Attention, PaddedKeys, can_be_dense, padded_keys
from ortops._fusion.passes.unpadding.layouts import Layout, Place, digits, on_axes, shape_of
from ortops._fusion.passes.unpadding.padding import Mask, MaskReader
from ortops._fusion.passes.unpadding.reads import NO_TOKENS, REAL_TOKENS, FixedRead, Tokens, fixed_read, is_pick
from ortops._fusion.passes.unpadding.sizes import Sizes

# An element matters only if, in each of these layouts, it belongs to one of these tokens. So {} is all of them.
Need: TypeAlias = Mapping[Layout, Tokens]

# They may be left to run on a padded tensor with zeros for what was not computed, and give finite numbers there.
_SAFE_ON_ZEROS = frozenset({*RESHAPES, "Transpose", "Add", "Sub", "Mul", "MatMul", "Einsum", "GatherElements", "Cast"})
_UNPACKABLE_TYPES = (None, ir.DataType.DOUBLE, ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.STRING)


class Packed(NamedTuple):
    """A token-wise node that runs on these tokens only."""

    tokens: Tokens
    layout: Layout
    inputs: list[Layout]


class PackedAttention(NamedTuple):
    attention: Attention
    # None for all of them, where they are another sequence than the masked one.
    queries: Tokens | None
    keys: PaddedKeys | None
    # Whether one of its queries is among `Plan.blind`.
    is_blind: bool


class TokenSum(NamedTuple):
    """A sum over the tokens, to which padding adds zeros."""

    layout: Layout


class EndRead(NamedTuple):
    read: FixedRead
    layout: Layout


Step: TypeAlias = Packed | PackedAttention | TokenSum | EndRead


@dataclass
class Plan:
    mask: Mask
    sizes: Sizes
    # The nodes to rewrite, in order.
    steps: dict[ir.Node, Step] = field(default_factory=dict)
    # Where each pick finds the tokens.
    picks: dict[ir.Node, Layout] = field(default_factory=dict)
    # The outputs whose padding becomes zeros.
    outputs: dict[ir.Value, Layout] = field(default_factory=dict)
    # The values whose elements something reads.
    needs: dict[ir.Value, Need] = field(default_factory=dict)
    # `Shape` and `CastLike` nodes that can do without the tensor that they look at. True if they precede the packing.
    released: dict[ir.Node, bool] = field(default_factory=dict)
    # Padded queries that might see no key. The model then reads all values, so their sequences are computed whole.
    blind: Tokens = NO_TOKENS
    # The nodes that read padded positions, each with the reason.
    obstacles: dict[ir.Node, str] = field(default_factory=dict)

    @property
    def tokens(self) -> list[Tokens]:
        """What each packed node computes."""
        steps = self.steps.values()
        queries = [step.queries for step in steps if isinstance(step, PackedAttention) and step.queries]
        return queries + [step.tokens for step in steps if isinstance(step, Packed)]

    @property
    def is_worth_it(self) -> bool:
        steps = [step for step in self.steps.values() if isinstance(step, PackedAttention) and step.keys]
        has_product = any(op_of(node) in tokenwise.PRODUCTS for node in self.steps)
        return any(step.queries or has_product for step in steps)


class Planner:
    """Works out the `Plan` for one guess at the mask."""

    def __init__(
        self,
        graph: ir.Graph,
        masks: MaskReader,
        attentions: Mapping[ir.Node, Attention],
        varying: frozenset[ir.Value],
        mask: Mask,
    ) -> None:
        self._graph, self._masks, self._attentions, self._varying = graph, masks, attentions, varying
        self._facts: Facts = masks.facts
        self._plan = Plan(mask, Sizes(masks.facts, graph, mask.value))
        self._layouts: dict[ir.Value, Layout] = {}
        # What the choice of tokens depends on, and so cannot be packed itself.
        self._early = {mask.value}

    def plan(self) -> Plan | None:
        """None if no attention hides what the mask marks."""
        plan, facts = self._plan, self._facts
        for attention in self._attentions.values():
            if attention.layouts["key"].token and padded_keys(self._masks, attention, plan.mask, is_self=False):
                self._layouts.update({attention.inputs[name]: attention.layouts[name] for name in ("key", "value")})
        if not self._layouts:
            return None
        if plan.mask.origin and len(shape := shape_of(facts, plan.mask.origin[0]) or ()) == 2:
            seen = [part.role for part in views.in_memory(plan.mask.view)]
            self._layouts[plan.mask.origin[0]] = on_axes(shape, *((1, 0) if seen == [KEY, BATCH] else (0, 1)))
        flow.spread_back(facts, self._graph, self._layouts, self._attentions, self._varying)
        flow.spread(facts, self._graph, self._layouts, self._attentions)

        self._need(plan.mask.value, {})
        for value in flow.roots(self._graph):
            if value in self._layouts and value in self._masks.activations:
                plan.outputs[value] = self._layouts[value]
            self._need(value, {plan.outputs[value]: REAL_TOKENS} if value in plan.outputs else {})
        for node in reversed(self._graph):
            if any(value in plan.needs for value in node.outputs):
                with blaming(node):
                    self._visit(node)
        plan.steps = dict(reversed(plan.steps.items()))
        plan.obstacles = dict(reversed(plan.obstacles.items()))
        return plan

    def _need(self, value: ir.Value, need: Need) -> None:
        needs = self._plan.needs
        needs[value] = _either(needs[value], need) if value in needs else need

    def _visit(self, node: ir.Node) -> None:
        is_early = not self._early.isdisjoint(node.outputs)
        outputs = [self._plan.needs[v] for v in tokenwise.token_outputs(node) if v in self._plan.needs]
        need = functools.reduce(_either, outputs) if outputs and not is_early else {}
        read = flow.data_of(node)
        if op_of(node) in ("Shape", "Size", "CastLike"):
            read += self._looked_at(node, is_early)
        if is_early:
            self._early.update(read)
            wanted: dict[ir.Value, Need] = {}
        elif node in self._attentions:
            wanted = self._attention(self._attentions[node], need)
        elif self._pack(node, need):
            return
        else:
            wanted = self._reader(node) or self._passed_on(node, need)
        for value in read:
            self._need(value, wanted.get(value, {}) if read.count(value) == 1 or node in self._attentions else {})
        self._note_obstacle(node, need, [value for value in read if not wanted.get(value)])

    def _note_obstacle(self, node: ir.Node, need: Need, read_whole: list[ir.Value]) -> None:
        """Those that merely pass on the need for all tokens are not to blame."""
        read_whole = [value for value in read_whole if value in self._masks.activations]
        is_tokenwise = node.outputs[0] in self._layouts and (node not in self._attentions or not need)
        is_start = bool(need) and node not in self._plan.steps and node.outputs[0] in self._layouts
        if (not is_tokenwise and any(value in self._layouts for value in read_whole)) or (is_start and read_whole):
            reason = f"this {node.op_type} may read padded positions, so they are still computed for it"
            self._plan.obstacles.setdefault(node, reason)

    def _looked_at(self, node: ir.Node, is_early: bool) -> list[ir.Value]:
        """The tensor of which a node takes the shape or the type, if that must be computed for it."""
        value = operands(node)[-1]
        if op_of(node) == "CastLike":
            is_known = self._facts.dtype(value) is not None
        else:
            is_known = self._plan.sizes.can_answer(node, is_early)
        if is_known:
            self._plan.released[node] = is_early
        return [] if is_known else [value]

    def _pack(self, node: ir.Node, need: Need) -> bool:
        if len(need) != 1:
            return False
        ((layout, tokens),) = need.items()
        inputs = tokenwise.input_layouts(self._facts, node, layout)
        if inputs is None or not tokenwise.is_resizable(self._facts, node, layout, inputs):
            return False
        crossing = [value for value, own in zip(node.inputs, inputs, strict=True) if value and own.token]
        if any(self._facts.dtype(value) in _UNPACKABLE_TYPES for value in (*crossing, node.outputs[0])):
            return False
        self._plan.steps[node] = Packed(tokens, layout, inputs)
        self._plan.released.pop(node, None)
        for index in tokenwise.arguments_left(self._facts, node):
            self._need(operand(node, index), _narrowed({layout: tokens}, {layout: inputs[index]}))
        return True

    def _passed_on(self, node: ir.Node, need: Need) -> dict[ir.Value, Need]:
        """For a node that stays padded and still needs only some tokens, as those that make DeBERTa's bias do."""
        is_scaling = op_of(node) == "Div" and self._facts.scalar(operand(node, 1))
        if op_of(node) not in _SAFE_ON_ZEROS and not is_scaling:
            return {}
        found = {layout: tokenwise.input_layouts(self._facts, node, layout) for layout in need}
        return {
            value: _narrowed(need, {layout: inputs[index] for layout, inputs in found.items() if inputs})
            for index, value in enumerate(node.inputs)
            if value is not None
        }

    def _reader(self, node: ir.Node) -> dict[ir.Value, Need]:
        """What a node needs of a tensor of tokens, if that is less than all whatever is needed of its result."""
        facts, plan = self._facts, self._plan
        for index, value in enumerate(node.inputs):
            if value is None or (layout := self._layouts.get(value)) is None:
                continue
            if index == 0 and self._is_token_sum(node, layout):
                plan.steps[node] = TokenSum(layout)
                return {value: {layout: REAL_TOKENS}}
            if value not in self._masks.activations:
                continue
            if index == 0 and (read := fixed_read(facts, node, layout)):
                plan.steps[node] = EndRead(read, layout)
                return {value: {layout: read.tokens}}
            if index == 0 and is_pick(facts, node, layout) and node.inputs[1] not in self._masks.activations:
                plan.picks[node] = layout
                self._early.add(operand(node, 1))
                return {value: {layout: Tokens(picks=(node,))}}
            if self._discards_padding(node, index, layout):
                self._excuse_pooling(node)
                return {value: {layout: REAL_TOKENS}}
        return {}

    def _excuse_pooling(self, masking: ir.Node) -> None:
        """A maximum or a mean of what has just been masked costs no layer its packing."""
        for reader in masking.outputs[0].consumers():
            if op_of(reader).startswith("Reduce"):
                self._plan.obstacles.pop(reader, None)

    def _is_token_sum(self, node: ir.Node, layout: Layout) -> bool:
        value, shape = operand(node), shape_of(self._facts, operand(node))
        if op_of(node) != "ReduceSum" or self._facts.dtype(value) not in FLOATS or not shape or not layout.token:
            return False
        axes, split = self._facts.integers(node, 1) or (), digits(shape, layout)
        if [axis % len(shape) for axis in axes] != [layout.token.axis] or split is None:
            return False
        is_large = value in self._masks.activations or max(split.sizes) > 1
        return is_large and self._is_zero_at_padding(value, layout)

    def _is_zero_at_padding(self, value: ir.Value, layout: Layout) -> bool:
        term = self._masks.at_padding(value, layout, self._plan.mask)
        return term is not None and term.number == 0

    def _discards_padding(self, node: ir.Node, index: int, layout: Layout) -> bool:
        """Whether it makes no difference what finite numbers an input holds at padded tokens."""
        op, masks, mask = op_of(node), self._masks, self._plan.mask
        if op in ("MatMul", "Einsum"):
            other = self._along_same_labels(node, index, layout)
            return other is not None and self._is_zero_at_padding(operand(node, 1 - index), other)
        result = tokenwise.output_layout(self._facts, node, index, layout) if op in _MASKING else None
        inputs = result and tokenwise.input_layouts(self._facts, node, result)
        if not result or not inputs:
            return False
        if op == "Mul":
            return self._is_zero_at_padding(operand(node, 1 - index), inputs[1 - index])
        if op == "Where":
            condition = masks.at_padding(operand(node), inputs[0], mask)
            return index > 0 and condition is not None and condition.number == index - 1
        reader, term = only_reader(node.outputs[0]), masks.at_padding(node.outputs[0], result, mask)
        return reader is not None and self._takes_largest(reader, result) and term is not None and masks.hides(term)

    def _along_same_labels(self, node: ir.Node, index: int, layout: Layout) -> Layout | None:
        """The layout of the other factor of a product."""
        labels = product_labels(self._facts, node)
        own, other = (shape_of(self._facts, operand(node, i)) for i in (index, 1 - index))
        if labels is None or own is None or other is None:
            return None
        places = []
        for place in layout:
            if place and not (place.is_alone(own) and labels[1 - index].count(labels[index][place.axis]) == 1):
                return None
            axis = place and labels[1 - index].index(labels[index][place.axis])
            places.append(None if axis is None else Place(axis, other[axis]))
        return Layout(*places)

    def _takes_largest(self, node: ir.Node, layout: Layout) -> bool:
        """Whether a node is a softmax or a maximum over the tokens."""
        axes = (attribute(node, "axis", -1),) if op_of(node) == "Softmax" else self._facts.integers(node, 1)
        rank = len(self._facts.shape(operand(node)) or ())
        is_kind = op_of(node) in ("Softmax", "ReduceMax", "ReduceLogSumExp")
        return is_kind and layout.token is not None and layout.token.axis in [axis % rank for axis in axes or ()]

    def _attention(self, attention: Attention, need: Need) -> dict[ir.Value, Need]:
        inputs, layouts, plan = attention.inputs, attention.layouts, self._plan
        has_queries, has_keys = (self._layouts.get(inputs[name]) == layouts[name] for name in ("query", "key"))
        queries = need.get(layouts["output"]) if has_queries else None
        keys = padded_keys(self._masks, attention, plan.mask, has_queries) if has_keys else None
        is_static = all(digits(shape_of(self._facts, inputs[n]) or (), attention.packing(n)) for n in _OPERANDS)
        if (has_queries and queries is None) or (keys is None and (has_keys or queries is None)) or not is_static:
            return {}
        if len({layout.batch is None for layout in layouts.values()}) > 1 or (attention.faint and keys is None):
            return {}
        is_blind = False
        if keys is not None and not keys.ignores_them_always:
            blind = self._blind_queries(keys, queries)
            if blind is None or (blind != NO_TOKENS and not can_be_dense(self._masks, attention)):
                plan.obstacles[attention.node] = "a query of this Attention may see no key, and then reads padded ones"
                return {}
            plan.blind |= blind
            is_blind = blind != NO_TOKENS
        plan.steps[attention.node] = PackedAttention(attention, queries, keys, is_blind)
        wanted: dict[ir.Value, Need] = {}
        of_keys = REAL_TOKENS if keys else None
        for name, tokens in zip(_OPERANDS, (queries, of_keys, of_keys), strict=True):
            own = {layouts[name]: tokens} if tokens else {}
            wanted[inputs[name]] = _either(own, wanted.get(inputs[name], own))
        shape = shape_of(self._facts, inputs["bias"]) or ()
        if inputs["bias"] in self._masks.activations and len(shape) == 4:
            sides = {2: queries, 3: of_keys}
            found = {on_axes(shape, 0, axis): tokens for axis, tokens in sides.items() if tokens}
            has_batch = bool(layouts["key"].batch)
            wanted[inputs["bias"]] = {own: t for own, t in found.items() if own.token and bool(own.batch) == has_batch}
        return wanted

    def _blind_queries(self, keys: PaddedKeys, queries: Tokens | None) -> Tokens | None:
        """Those of `queries` that see no key at most if they are padded. None if real ones might see none."""
        if queries is None:
            count, band = keys.attention.sizes[QUERY], (keys.for_any_query or keys.attention).band
            if not isinstance(count, int):
                return NO_TOKENS if keys.shows_a_key(self._masks, REAL_TOKENS) else None
            # A band places a fixed number of queries at one end of the keys.
            queries = Tokens(last=count) if band.bottom_right else Tokens(first=count)
        if keys.shows_a_key(self._masks, queries):
            return NO_TOKENS
        if self._plan.mask.is_counted or not keys.shows_real_query_a_key(self._masks):
            return None
        fixed = (Tokens(first=queries.first), Tokens(last=queries.last), Tokens(picks=queries.picks))
        return functools.reduce(operator.or_, (t for t in fixed if not keys.shows_a_key(self._masks, t)), NO_TOKENS)


_MASKING = ("Mul", "Where", "Add", "Sub")
_OPERANDS = ("query", "key", "value")


def _either(a: Need, b: Need) -> Need:
    return {layout: tokens | b[layout] for layout, tokens in a.items() if layout in b}


def _narrowed(need: Need, layouts: Mapping[Layout, Layout]) -> Need:
    """The need of an input that has these layouts. One that sequences share serves them all, and so is needed whole."""
    pairs = ((layout, own) for layout, own in layouts.items() if own.has_tokens)
    return {own: need[layout] for layout, own in pairs if bool(own.batch) == bool(layout.batch)}
