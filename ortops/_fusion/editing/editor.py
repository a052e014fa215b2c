"""How a rule changes a model: all or nothing, with fresh names, and leaving nothing dead behind."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

from ortops._fusion.editing.measuring import Meter, computes_the_same, is_check, write_checks
from ortops._fusion.editing.report import Fused, NearMiss, Report
from ortops._fusion.graph.assumptions import Equality
from ortops._fusion.graph.dims import Dim, order, sides, static
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, blaming, is_used, label, only_takes_type, op_of, operands, subgraphs
from ortops._operators.bodies import root_graphs
from ortops._operators.builder import Builder
from ortops._operators.signature import DOMAIN, MIN_OPSET

_Analysis = TypeVar("_Analysis")
# For each operator, the rules that start from such a node, in the order in which they are tried.
Rules: TypeAlias = Mapping[str, Sequence[Callable[["Editor", ir.Node], None]]]


class NearMissError(Exception):
    """Raised by a rule with the reason why it leaves a place alone, worded to follow "because"."""


class Editor:
    """One pass of the rules over one model. Replaced nodes stay in the graph, unused, until `finish`."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.facts = Facts(model)
        self.opset = max(MIN_OPSET, model.opset_imports.get("", MIN_OPSET))
        self.fused: list[Fused] = []
        self.near_misses: list[NearMiss] = []
        self._shared: dict[Hashable, ir.Value] = {}
        self._maybe_dead: list[ir.Value] = []
        self._checks: dict[ir.Graph, dict[tuple[Dim, Dim], Equality]] = {}
        self._taken = _names(model)
        self._numbers = itertools.count()
        self._analyses: dict[Callable[[Facts], Any], Any] = {}

    def analysis(self, kind: Callable[[Facts], _Analysis]) -> _Analysis:
        """The one `kind(facts)` of this pass, which remembers its results from rule to rule."""
        if kind not in self._analyses:
            self._analyses[kind] = kind(self.facts)
        analysis: _Analysis = self._analyses[kind]
        return analysis

    def apply(self, rules: Rules) -> Report:
        """Try `rules` at every node, in subgraphs too, until one of them fuses there. Then `finish`."""
        for node in list(ir.traversal.RecursiveGraphIterator(self.model.graph)):
            done = len(self.fused)
            for rule in rules.get(op_of(node), ()):
                if len(self.fused) == done:
                    with blaming(node):
                        rule(self, node)
        return self.finish()

    @contextmanager
    def attempt(self, operator: str, anchor: ir.Node) -> Iterator[Edit]:
        """Try to fuse at `anchor`. A `NearMissError` in the block is reported, and the graph stays as it was."""
        edit = Edit(self, anchor, self._shared)
        try:
            yield edit
        except NearMissError as miss:
            self.near_misses.append(NearMiss(operator, label(anchor), str(miss)))
            edit.replacements.clear()
        if not edit.replacements:
            edit.discard()
            return
        self.fused.append(Fused(operator, label(anchor), tuple(dict.fromkeys(edit.absorbed))))
        self.commit(edit)

    def commit(self, edit: Edit) -> None:
        assert edit.anchor.graph is not None
        edit.settle()
        for node in edit.nodes:
            node.name = self._fresh_name(node.op_type)
            for index, value in enumerate(node.outputs):
                value.name = f"{node.name}.{index}"
            self._maybe_dead.extend(node.outputs)
        for value in edit.initializers:
            value.name = self._fresh_name("weight")
            edit.anchor.graph.register_initializer(value)
        edit.anchor.graph.insert_before(edit.anchor, edit.nodes)
        self._shared.update(edit.new_shared)
        # What was concluded about a replaced value rests on all that was assumed on the way to it.
        assumed = {equality for old, _ in edit.replacements for equality in self.facts.assumptions(old)}
        for equality in (*sorted(assumed, key=lambda one: (order(one.left), order(one.right))), *edit.checks):
            left, right = sides(equality.left - equality.right)
            self._checks.setdefault(edit.anchor.graph, {}).setdefault(
                (left, right), Equality(left, right, equality.cause)
            )
        for old, new in edit.replacements:
            self._replace(old, new)
        # Without a declared type, tools that do not know our operators lose track of all that follows.
        for value in (node.outputs[0] for node in edit.nodes if node.domain == DOMAIN):
            self.facts.declare(value)

    def drop(self, values: Iterable[ir.Value]) -> None:
        """Have `finish` remove these values, if nothing uses them by then."""
        self._maybe_dead.extend(values)

    def finish(self) -> Report:
        """Remove what the edits made dead, put the nodes back in order, and say what was done."""
        for graph, checks in self._checks.items():
            self._add_checks(graph, list(checks.values()))
        self._checks.clear()
        if self._maybe_dead:
            self._remove_dead()
            self.model.graph.sort()
        return Report(tuple(self.fused), tuple(self.near_misses))

    def _add_checks(self, graph: ir.Graph, equalities: list[Equality]) -> None:
        """They come last, so that all rewrites share them. A check that an earlier pass made is not made again."""
        edit = Edit(self, graph[-1])
        names = write_checks(edit, self.facts, graph, equalities)
        self.commit(edit)
        earlier = [node for node in graph if is_check(node)]
        for node, name in names.items():
            if not any(computes_the_same(node.outputs[0], other.outputs[0]) for other in earlier):
                node.name = f"{name} [{node.name}]"

    def _remove_dead(self) -> None:
        while self._maybe_dead:
            value = self._maybe_dead.pop()
            node = value.producer()
            if is_used(value) or value.is_graph_input():
                continue
            if node is None and value.is_initializer() and value.graph is not None and value.name:
                del value.graph.initializers[value.name]
            elif (
                node is not None
                and node.graph is not None
                and not is_check(node)
                and not any(map(is_used, node.outputs))
            ):
                self._maybe_dead.extend(_detach(node))
                node.graph.remove(node)

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        self.facts.alias(new, old)
        new.name, old.name = old.name, self._fresh_name("replaced")
        new.type, new.shape, new.doc_string = old.type or new.type, old.shape or new.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._maybe_dead += [old, new]

    def _fresh_name(self, kind: str) -> str:
        names = (f"{DOMAIN}/{kind}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)


class Edit(Builder):
    """The nodes of one rewrite, written at opset 18 or later, and the values that they replace."""

    def __init__(self, editor: Editor, anchor: ir.Node, shared: dict[Hashable, ir.Value] | None = None) -> None:
        super().__init__(editor.opset)
        self.model, self.anchor = editor.model, anchor
        self.absorbed: list[str] = []
        self.replacements: list[tuple[ir.Value, ir.Value]] = []
        self.new_shared: dict[Hashable, ir.Value] = {}
        self.checks: list[Equality] = []
        self.initializers: list[ir.Value] = []
        self._editor, self._shared, self._settled = editor, shared or {}, 0

    @property
    def facts(self) -> Facts:
        """The model's facts, with those of the nodes written so far."""
        self.settle()
        return self._editor.facts

    def settle(self) -> None:
        fresh, self._settled = self.nodes[self._settled :], len(self.nodes)
        for node in fresh:
            node.version = None if node.domain else self.opset
        self._editor.facts.learn(fresh)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new` take the uses and the name of `old`."""
        is_free = new.producer() in self.nodes and all(new is not taken for _, taken in self.replacements)
        is_free = is_free and new not in self.new_shared.values()
        self.replacements.append((old, new if is_free else self.Identity(new)))

    def discard(self) -> None:
        """Leave no trace in the graph."""
        self.replacements.clear()
        for node in self.nodes:
            _detach(node)

    def once(self, key: Hashable, build: Callable[[], ir.Value]) -> ir.Value:
        """`build()`, or what it gave for the same key in this graph: layers share their masks."""
        key = (self.anchor.graph, key)
        if key not in self._shared and key not in self.new_shared:
            self.new_shared[key] = build()
        return self._shared.get(key) or self.new_shared[key]

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        """A new weight. Unlike a `Constant`, tools that quantize a file see it."""
        shape = ir.Shape(tensor.shape.numpy())
        self.initializers.append(ir.Value(const_value=tensor, type=ir.TensorType(tensor.dtype), shape=shape))
        return self.initializers[-1]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if self.facts.dtype(value) == dtype else self.Cast(value, to=dtype)

    def require(self, a: Dim, b: Dim, cause: str) -> None:
        """Rely on two sizes being equal. Unless that is proven, it must be likely, and is then checked."""
        if a != b and self.facts.likely(a) != self.facts.likely(b):
            raise NearMissError(f"nothing in the graph shows that {cause}")
        self.check(a, b, cause)

    def check(self, a: Dim, b: Dim, cause: str) -> None:
        """Make a run in which two sizes differ fail, with `cause` in its error."""
        if a == b:
            return
        if isinstance(a - b, int) or not all(self.facts.is_measurable(n, self.anchor.graph) for n in sides(a - b)):
            raise NearMissError(f"a run could not check that {cause}")
        self.checks.append(Equality(a, b, cause))

    def sizes(self, sizes: Sequence[Dim], near: Sequence[ir.Value]) -> ir.Value:
        """A vector of these sizes, read at run time from the shapes of `near` or from where they first arose."""
        if (numbers := static(sizes)) is not None:
            return self.int64(self.value(list(numbers)))
        assert self.anchor.graph is not None
        meter = Meter(self, self.facts, self.anchor.graph, near)
        if not all(map(meter.can_tell, sizes)):
            raise NearMissError("one of its sizes cannot be told from the shapes of its inputs")
        return meter.vector(sizes)

    def reshape(self, value: ir.Value, shape: Sequence[Dim], near: Sequence[ir.Value] = ()) -> ir.Value:
        """`value` in another shape, by the plainest node that does it."""
        before = self.facts.shape(value) or ()
        if tuple(shape) == before:
            return value
        target = [0 if not isinstance(n, int) and before[i : i + 1] == (n,) else n for i, n in enumerate(shape)]
        dynamic = [axis for axis, size in enumerate(target) if not isinstance(size, int)]
        if len(shape) > len(before) and (added := _added_axes(before, shape)):
            result = self.Unsqueeze(value, added)
        elif len(shape) < len(before) and (removed := _added_axes(shape, before)):
            result = self.Squeeze(value, removed)
        elif 0 not in shape and (not dynamic or (len(dynamic) == 1 and 0 not in target)):
            # A -1 cannot be solved beside a size that is 0 at run time.
            result = self.Reshape(value, self.sizes([n if isinstance(n, int) else -1 for n in target], ()))
        else:
            result = self.Reshape(value, self.sizes(shape, (value, *near)), allowzero=1)
        return result

    def release(self, values: Iterable[ir.Value], near: Sequence[ir.Value]) -> None:
        """Answer each `Shape` of `values` from `near`, so that they are not computed just to be measured."""
        for value in values:
            shape = self.facts.shape(value)
            for node in value.consumers():
                if only_takes_type(node, value):
                    self._name_type(node, value)
                if shape is None or op_of(node) != "Shape" or node.graph is not self.anchor.graph:
                    continue
                if any(old is node.outputs[0] for old, _ in self.replacements):
                    continue
                try:
                    sizes = self.sizes(shape[attribute(node, "start") : attribute(node, "end")], near)
                except NearMissError:
                    continue
                self.replace(node.outputs[0], sizes)

    def _name_type(self, cast: ir.Node, like: ir.Value) -> None:
        """Turn a `CastLike` into a `Cast`, so that `like` is not computed just for its type."""
        dtype, is_done = self.facts.dtype(like), any(old is cast.outputs[0] for old, _ in self.replacements)
        if dtype is not None and not is_done and cast.graph is self.anchor.graph:
            attributes = {**cast.attributes, "to": dtype}
            self.replace(cast.outputs[0], self.node("Cast", cast.inputs[:1], attributes)[0])


def _added_axes(short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    """Where to put axes of size 1 into `short` to get `long`."""
    added: list[int] = []
    for axis, size in enumerate(long):
        if axis - len(added) >= len(short) or short[axis - len(added)] != size:
            added.append(axis)
    return added if len(added) == len(long) - len(short) and all(long[axis] == 1 for axis in added) else None


def _detach(node: ir.Node) -> list[ir.Value]:
    """Make a node and its subgraphs stop using their inputs, and return those."""
    inputs = operands(node)
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    return inputs + [value for graph in subgraphs(node) for inner in graph for value in _detach(inner)]


def _names(model: ir.Model) -> set[str]:
    """The names in use that a fresh one could meet, without the number of the output."""
    items: list[ir.Node | ir.Value] = []
    for graph in (graph for root in root_graphs(model) for graph in (root, *root.subgraphs())):
        items += [*graph.inputs, *graph.initializers.values(), *graph, *(v for node in graph for v in node.outputs)]
    return {item.name.partition(".")[0] for item in items if item.name and item.name.startswith(DOMAIN)}
