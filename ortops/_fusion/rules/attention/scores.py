"""Reads what a graph does to scores before their softmax, and to the probabilities after it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.graph import views
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.idioms import constant_scale
from ortops._fusion.graph.nodes import attribute, only_reader, op_of, operand, readers
from ortops._fusion.graph.nodes import operands as inputs_of
from ortops._fusion.graph.products import INTEGER_PRODUCTS, factor_of
from ortops._fusion.graph.views import View
from ortops._fusion.masks.filters import HIDDEN, ScoreChange
from ortops._fusion.masks.term_reader import TermReader
from ortops._fusion.masks.terms import BOOL, KEY, Term, apply, is_same, scalar
from ortops._fusion.rules.attention.attention import AttentionMatch
from ortops._fusion.rules.attention.unfusable import why_quantized
from ortops._operators.softmax_dropout import SWALLOWS


def read_scores(
    facts: Facts, reader: TermReader, found: AttentionMatch, start: ir.Node, path: Sequence[ir.Value], view: View
) -> tuple[ir.Node, View]:
    """Walk from `start`, which normalises the scores, back to the product. Return that with the view of its output.

    What is met on the way is multiplied by the scales that come after it.
    """
    if (first := path[-1].producer()) is not None and op_of(first) in INTEGER_PRODUCTS:
        raise NearMissError(why_quantized(first))
    scale, user, floor = 1.0, start, None
    for value, before in zip(path, [*path[1:], None], strict=True):
        node = value.producer()
        assert node is not None
        if only_reader(value) is not user and not subtracts_row_maximum(facts, user):
            raise NearMissError("its scores are also used elsewhere")
        user, op, dtype = node, op_of(node), facts.dtype(value)
        if subtracts_row_maximum(facts, node):
            if found.steps or found.factors or "softcap" in found.attributes or [p.role for p in view[-1]] != [KEY]:
                raise NearMissError("its scores are shifted by their maximum before they are complete")
            continue
        if before is None:
            if not math.isfinite(factor_of(node)):
                raise NearMissError("its scale is not finite")
            found.scale = scale * factor_of(node) * found.attributes.get("softcap", 1.0)
            found.steps = found.steps if floor is None else [_clamped(found.steps, floor)]
            break
        others = [other for other in inputs_of(node) if other is not before]
        is_plain = not found.factors and "softcap" not in found.attributes and len(others) == len(node.inputs) - 1
        if (scaled := constant_scale(facts, node)) is not None and scaled[0] is before:
            scale *= scaled[1]
        elif op in ("Add", "Sub") and is_plain:
            term = reader.operand(others[0], view, dtype)
            found.steps.insert(0, ScoreChange(apply("Mul", term, scalar(scale if op == "Add" else -scale, term.dtype))))
        elif op == "Where" and is_plain:
            condition, fill = reader.operand(others[0], view, BOOL), reader.operand(others[1], view, dtype).number
            if fill is None:
                raise NearMissError("it fills scores with something other than a constant")
            visible = condition if node.inputs[1] is before else apply("Not", condition)
            found.steps.insert(0, ScoreChange(visible, scalar(fill * scale, ir.DataType.FLOAT).number))
        elif op in ("Mul", "Div") and len(others) == 1:
            found.factors.append(_factor(reader.operand(others[0], view, dtype), op))
        elif op == "Max" and is_plain and not found.steps and floor is None and _is_floor(facts, others, scale):
            floor = reader.operand(others[0], view, dtype)
        elif op == "Tanh" and is_plain:
            found.attributes["softcap"], scale = scale, 1.0
        elif not views.is_float_cast(facts, node) and not views.moves_elements(facts, node):
            raise NearMissError(f"its scores pass through {op}")
        moves = views.moves_elements(facts, node)
        earlier = views.backward(facts, node, view) if moves else views.before_broadcast(view, facts.shape(before))
        if earlier is None:
            raise NearMissError(f"the axes of its scores cannot be followed through {op}")
        if views.roles_of(earlier) != views.roles_of(view):
            raise NearMissError("its mask may be larger than the scores")
        view = earlier
    return user, view


def subtracts_row_maximum(facts: Facts, node: ir.Node) -> bool:
    """Whether this is `x - x.max(-1, keepdims=True)`, which a softmax does not notice, and nothing else reads `x`."""
    maximum = operand(node, 1).producer() if op_of(node) == "Sub" else None
    if maximum is None or op_of(maximum) != "ReduceMax" or only_reader(maximum.outputs[0]) is not node:
        return False
    scores = operand(node)
    is_last = facts.integers(maximum, 1, "axes") in ((-1,), (len(facts.shape(scores) or ()) - 1,))
    is_private = set(readers(scores)) == {node, maximum} and not scores.is_graph_output()
    return is_last and is_private and bool(attribute(maximum, "keepdims", 1))


def _is_floor(facts: Facts, others: Sequence[ir.Value], scale: float) -> bool:
    """Some models clamp the masked scores at the lowest float, which only a mask can reach."""
    return len(others) == 1 and scale == 1 and (facts.scalar(others[0]) or 0) <= SWALLOWS


def _clamped(steps: Sequence[ScoreChange], floor: Term) -> ScoreChange:
    total = scalar(0.0, floor.dtype)
    for term, fill in steps:
        if fill is not None:
            raise NearMissError("its scores are filled and then clamped")
        total = apply("Add", total, apply("Cast", term, dtype=floor.dtype))
    return ScoreChange(apply("Max", total, floor))


def _factor(term: Term, op: str) -> Term:
    if KEY in term.roles:
        raise NearMissError("its scores are multiplied by something that varies from key to key")
    return term if op == "Mul" else apply("Reciprocal", term)


def zeroes_hidden_keys(reader: TermReader, found: AttentionMatch, where: ir.Node, value: ir.Value, view: View) -> bool:
    """Take in a `Where` that zeroes the probabilities of just the keys that were filled: it makes the fill infinite."""
    index = 1 if where.inputs[1] is value else 2
    if not found.steps or reader.operand(operand(where, 3 - index), view, ir.DataType.FLOAT).number != 0:
        return False
    kept = reader.operand(operand(where), view, BOOL)
    *earlier, (shown, fill) = found.steps
    if fill is None or fill > HIDDEN or not is_same(shown, kept if index == 1 else apply("Not", kept)):
        return False
    if any(step.fill is not None or reader.may_hide(step.term) for step in earlier):
        return False
    found.steps[-1] = ScoreChange(shown, -math.inf)
    return True


def zeroes_hidden_rows(
    facts: Facts, reader: TermReader, found: AttentionMatch, where: ir.Node, value: ir.Value, view: View
) -> bool:
    """Whether this is `Where(bias.max(-1) == -inf, 0, value)`, with which the standard's expanded `Attention` ends.

    Our node gives zeros in such a row anyway, as long as nothing after the bias makes a score finite again.
    """
    test = operand(where).producer()
    if test is None or op_of(test) != "Equal" or where.inputs[2] is not value or facts.scalar(where.inputs[1]) != 0:
        return False
    index = 0 if facts.scalar(operand(test, 1)) == -math.inf else 1
    maximum = operand(test, index).producer()
    if maximum is None or op_of(maximum) != "ReduceMax" or facts.scalar(operand(test, 1 - index)) != -math.inf:
        return False
    bias = operand(maximum)
    is_last = facts.integers(maximum, 1, "axes") in ((-1,), (len(facts.shape(bias) or ()) - 1,))
    if not is_last or not attribute(maximum, "keepdims", 1) or any(part.role != KEY for part in view[-1]):
        return False
    # The constants must not add axes.
    if any(len(facts.shape(constant) or ()) > len(view) for constant in (operand(where, 1), operand(test, 1 - index))):
        return False
    if KEY in views.roles_of(view[:-1]):
        return False
    term = reader.operand(bias, view)
    for added, fill in reversed(found.steps):
        if fill is None and is_same(added, term):
            return True
        if fill not in (None, -math.inf):
            break
    return False
