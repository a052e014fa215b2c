"""Carries out a `Plan`.

A packed tensor keeps its axes, with one sequence that holds all the chosen tokens. So each token-wise node stays as it
is, but for the sizes among its arguments.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from ortops._fusion.editing.editor import Editor
from ortops._fusion.graph import views
from ortops._fusion.graph.dims import order
from ortops._fusion.graph.nodes import attribute, blaming, is_used, op_of, operand, operands
from ortops._fusion.masks import terms
from ortops._fusion.masks.terms import BATCH, QUERY
from ortops._fusion.passes.unpadding import selections, tokenwise
from ortops._fusion.passes.unpadding.attentions import Attention, PaddedKeys
from ortops._fusion.passes.unpadding.copying import Copier
from ortops._fusion.passes.unpadding.layouts import Layout
from ortops._fusion.passes.unpadding.plan import EndRead, Packed, PackedAttention, Plan, TokenSum
from ortops._fusion.passes.unpadding.reads import END, NO_TOKENS, REAL_TOKENS, Tokens
from ortops._operators import TOKEN_SUM, UNPADDED_ATTENTION
from ortops._operators.attention import OPEN
from ortops._operators.signature import DOMAIN


class _Held(NamedTuple):
    """The packed form of a value."""

    value: ir.Value
    layout: Layout
    tokens: ir.Value


class Packer(Copier):
    """All nodes that need real tokens share one choice of tokens, and all that need only a few share another."""

    def __init__(self, editor: Editor, plan: Plan) -> None:
        super().__init__(editor)
        self._plan, self._selections = plan, selections.Selections(self.g, plan)
        self._has_batch = BATCH in views.roles_of(plan.mask.view)
        reads = [step.read.tokens for step in plan.steps.values() if isinstance(step, EndRead)]
        everything = [*plan.tokens, *reads, Tokens(picks=tuple(plan.picks)), plan.blind]
        self._body = self._selections.of(functools.reduce(operator.or_, everything, REAL_TOKENS))
        if plan.blind != NO_TOKENS:
            self._body = self._selections.with_blind_sequences(self._body)
        self._few = functools.reduce(operator.or_, (tokens for tokens in plan.tokens if not tokens.real), NO_TOKENS)
        self._held: dict[ir.Value, _Held] = {}
        # The choice of tokens in each new value.
        self._packed: dict[ir.Value, ir.Value] = {}

    def write(self) -> list[ir.Value]:
        """Rewrite the model. Returns those of the planned outputs that now hold zeros for the padding."""
        for node, step in self._plan.steps.items():
            with blaming(node):
                if isinstance(step, Packed):
                    self._tokenwise(node, step)
                elif isinstance(step, PackedAttention):
                    self._attention(step)
                elif isinstance(step, TokenSum):
                    self._sum(node, step.layout)
                elif operand(node) in self._held:
                    self._read_end(node, step)
        self._release()
        zeroed = [value for value in self._plan.outputs if value in self._held]
        for value, held in self._held.items():
            self._restore(value, held, value in zeroed)
        self.commit(self._plan.needs)
        self._declare()
        return zeroed

    def _tokens(self, tokens: Tokens) -> ir.Value:
        return self._body if tokens.real else self._selections.of(self._few)

    def _fetch(self, value: ir.Value, layout: Layout, tokens: ir.Value) -> ir.Value:
        """The packed form of `value` for a choice of tokens."""
        g, split = self.g, self.digits(value, layout)
        held = self._held.get(value) or _Held(
            g.once((value, layout), lambda: self._enter(value, layout)), layout, self._body
        )
        if held.tokens is tokens:
            return held.value
        return g.once((value, layout, tokens), lambda: selections.repack(g, held.value, split, held.tokens, tokens))

    def _enter(self, value: ir.Value, layout: Layout) -> ir.Value:
        """A table that all sequences share, such as that of positions, is still read for the chosen tokens only."""
        node, layout = value.producer(), self.current(layout)
        if node is not None and op_of(node) in ("Gather", f"{DOMAIN}::Embedding") and layout.batch is None:
            inputs = tokenwise.input_layouts(self.facts, node, layout)
            is_table = op_of(node) != "Gather" or (inputs is not None and inputs[0] == Layout())
            if inputs and is_table and tokenwise.is_resizable(self.facts, node, layout, inputs):
                return self._copy_packed(node, layout, inputs, self._body)[0]
        return selections.unpad(self.g, value, self.digits(value, layout), layout, self._body, self._has_batch)

    def _copy_packed(self, node: ir.Node, layout: Layout, inputs: list[Layout], tokens: ir.Value) -> Sequence[ir.Value]:
        def fetch(index: int) -> ir.Value:
            value = operand(node, index)
            return self._fetch(value, inputs[index], tokens) if inputs[index].token else self.argument(value)

        return self.resized(node, layout, 1, -1, fetch)

    def _tokenwise(self, node: ir.Node, step: Packed) -> None:
        tokens, own = self._tokens(step.tokens), tokenwise.token_outputs(node)
        for old, new in zip(node.outputs, self._copy_packed(node, step.layout, step.inputs, tokens), strict=True):
            if old in own:
                self._held[old] = _Held(new, step.layout, tokens)
            elif is_used(old):
                self.g.replace(old, new)

    def _attention(self, step: PackedAttention) -> None:
        g, (attention, queries, keys, is_blind) = self.g, step
        given, inputs = attention.inputs, dict(attention.inputs)
        inputs["query_tokens"] = self._tokens(queries) if queries else self._everything(attention, "query")
        inputs["key_tokens"] = self._body if keys else self._everything(attention, "key")
        for name, is_ours in (("query", queries), ("key", keys), ("value", keys)):
            layout, tokens = attention.packing(name), inputs["query_tokens" if name == "query" else "key_tokens"]
            if is_ours:
                inputs[name] = self._fetch(given[name], layout, tokens)
            else:
                inputs[name] = selections.unpad(g, given[name], self.digits(given[name], layout), layout, tokens, False)
        attributes = dict(attention.attributes)
        if keys is not None and not is_blind:
            self._drop_padding(keys, inputs, attributes)
        elif attention.faint is not None:
            self._make_dense(attention, inputs, attributes)
        (output,) = UNPADDED_ATTENTION.emit(
            g,
            {name: inputs[name] for name in UNPADDED_ATTENTION.inputs},
            **{name: value for name, value in attributes.items() if name in UNPADDED_ATTENTION.attributes},
        )
        self.stands_for(attention.node)
        result, layout = attention.node.outputs[0], attention.packing("output")
        if queries:
            self._held[result] = _Held(output, layout, inputs["query_tokens"])
        else:
            g.replace(result, selections.repad(g, output, self.digits(result, layout), inputs["query_tokens"]))

    def _everything(self, attention: Attention, name: str) -> ir.Value:
        perm = attention.attributes[f"{name}_perm"]
        return self.g.Expand(True, self.g.Gather(self.g.Shape(attention.inputs[name]), [perm[0], perm[2]]))

    def _drop_padding(self, keys: PaddedKeys, inputs: dict[str, Any], attributes: dict[str, Any]) -> None:
        """Take the padding out of the mask and the bias, which may leave nothing of them."""
        g, shown, sizes = self.g, self._selections.shown, keys.attention.sizes
        masking = keys.for_real_query if inputs["query_tokens"] is shown else keys.for_any_query
        if masking is None:
            return
        for own, wanted in sorted(masking.needs, key=lambda pair: tuple(map(order, pair))):
            g.check(own, wanted, "the mask must be as long as the tokens")
        mask, bias = (term and terms.write(g, term, sizes, [shown]) for term in (masking.mask, masking.bias))
        if self._body is not shown:
            real = g.once("real keys", lambda: g.Unsqueeze(shown, [1, 2]))
            mask = real if mask is None else g.And(mask, real)
        left, right, bottom_right = masking.band
        inputs.update(mask=mask, bias=bias)
        attributes.update(causal=right == 0, window_left=left, window_right=right or OPEN)
        attributes.update(bottom_right=bool(bottom_right), mean_of_hidden_rows=0)

    def _make_dense(self, attention: Attention, inputs: dict[str, Any], attributes: dict[str, Any]) -> None:
        """The packed node knows no faint keys, so they get their place in the bias."""
        g, (left, right, bottom_right) = self.g, attention.band

        def distances() -> ir.Value:
            queries, keys = (g.size(inputs[name], 1) for name in ("query_tokens", "key_tokens"))
            first = g.Sub(keys, queries) if bottom_right else g.value(0)
            return g.Sub(g.Range(0, keys, 1), g.Unsqueeze(g.Add(g.Range(0, queries, 1), first), [1]))

        def bias() -> ir.Value:
            visible = inputs["mask"]
            if attributes["faint_band"]:
                apart = distances()
                visible = g.And(visible, g.And(g.GreaterOrEqual(apart, -left), g.LessOrEqual(apart, right)))
            return g.Expand(g.Where(visible, *map(g.float32, (inputs["bias"], inputs["faint_bias"]))), [1] * 4)

        given = (*(inputs[name] for name in ("mask", "bias", "faint_bias")), attention.band, attributes["faint_band"])
        inputs.update(mask=None, bias=g.once((*given, attention.sizes[QUERY]), bias))
        if attributes["faint_band"]:
            attributes.update(causal=0, window_left=OPEN, window_right=OPEN)

    def _sum(self, node: ir.Node, layout: Layout) -> None:
        g, value = self.g, operand(node)
        if value not in self._held:
            return
        split = self.digits(value, layout)
        rows = selections.as_rows(g, self._fetch(value, layout, self._body), split)
        (total,) = TOKEN_SUM.emit(g, {"input": rows, "tokens": self._body})
        self.stands_for(node)
        assert layout.token is not None
        if attribute(node, "keepdims", 1) or split.order != sorted(split.order) or None in split.axes:
            total = selections.arranged(g, g.Unsqueeze(total, [1]), split)
            total = total if attribute(node, "keepdims", 1) else g.Squeeze(total, [layout.token.axis])
        g.replace(node.outputs[0], total)

    def _read_end(self, node: ir.Node, step: EndRead) -> None:
        """Only that end of the sequences is padded again."""
        g, value, wanted = self.g, operand(node), step.read.tokens
        tokens = self._selections.of(wanted)
        end = g.Slice(tokens, *(([0], [wanted.first]) if wanted.first else ([-wanted.last], [END])), [1])
        padded = selections.repad(g, self._fetch(value, step.layout, tokens), self.digits(value, step.layout), end)
        g.replace(node.outputs[0], self.copy(node, [padded, *step.read.arguments])[0])

    def _release(self) -> None:
        g = self.g
        for node in self._plan.released:
            value = operands(node)[-1]
            if value in self._held or (value not in self._plan.needs and value.producer() is not None):
                if op_of(node) == "CastLike":
                    g.replace(node.outputs[0], g.Cast(operand(node), **node.attributes, to=self.facts.dtype(value)))
                else:
                    g.replace(node.outputs[0], self._plan.sizes.answer(g, node))

    def _restore(self, value: ir.Value, held: _Held, is_output: bool) -> None:
        """Give the nodes that stay padded what they read."""
        g, real = self.g, self._selections.real
        readers = [node for node in value.consumers() if self._stays(node, value)]
        if not is_output and not readers:
            return
        split = self.digits(value, held.layout)
        padded = selections.repad(
            g, held.value, split, held.tokens, real if is_output and held.tokens is not real else None
        )
        g.replace(value, padded)
        if is_output and held.tokens is not real and readers:
            whole = selections.repad(g, held.value, split, held.tokens)
            for node, index in value.uses():
                if node in readers:
                    node.replace_input_with(index, whole)

    def _stays(self, node: ir.Node, value: ir.Value) -> bool:
        is_needed = node.graph is not self.g.anchor.graph or any(v in self._plan.needs for v in node.outputs)
        is_released = node in self._plan.released and not (op_of(node) == "CastLike" and node.inputs[0] is value)
        return is_needed and node not in self._plan.steps and not is_released

    def _declare(self) -> None:
        """ONNX Runtime fuses some nodes only if it sees that their sizes are equal, so those get names."""
        for old, held in self._held.items():
            split, dtype = self.digits(old, held.layout), self.facts.dtype(old)
            if dtype is None or held.layout.token is None:
                continue
            sizes: list[Any] = list(split.joined(1, 1))
            times = sizes[held.layout.token.axis]
            sizes[held.layout.token.axis] = f"{held.tokens.name}.count" + f"*{times}" * (times != 1)
            held.value.dtype, held.value.shape = dtype, ir.Shape(sizes)
