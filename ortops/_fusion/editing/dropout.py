"""Reads a standard `Dropout`, so that the node before it can take it in."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ortops._fusion.editing.editor import Edit
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import attribute, is_used, op_of, optional_input

# A float32 draw has too few bits for a seed, so three give this many each.
_BITS_PER_DRAW = 21


def rate(facts: Facts, node: ir.Node | None) -> float | None:
    """The share that a `Dropout` drops, which is 0 outside training. None unless that is fixed and its mask unused."""
    if node is None or op_of(node) != "Dropout" or any(map(is_used, node.outputs[1:])):
        return None
    ratio, training = optional_input(node, 1), optional_input(node, 2)
    share = 0.5 if ratio is None else facts.scalar(ratio)
    if training is None or facts.scalar(training) == 0 or share == 0:
        return 0.0
    return None if facts.scalar(training) is None else share


def fresh_seed(g: Edit, node: ir.Node) -> ir.Value:
    """A seed that changes from run to run, in a sequence that the `Dropout`'s own `seed` fixes."""
    fixed: dict[str, Any] = {"seed": float(attribute(node, "seed"))} if "seed" in node.attributes else {}
    draws = g.int64(g.RandomUniform(shape=(3,), high=float(2**_BITS_PER_DRAW), **fixed))
    g.absorbed.append("dropout")
    return g.ReduceSum(g.Mul(draws, [2 ** (_BITS_PER_DRAW * index) for index in range(3)]), keepdims=0)
