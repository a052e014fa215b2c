"""Which options of `fuse` would gain more on a model. It asks the analyses of their passes, and changes nothing."""

from __future__ import annotations

import contextlib

import onnx_ir as ir

from ortops._fusion.editing.editor import NearMissError
from ortops._fusion.editing.report import Report, Suggestion
from ortops._fusion.graph.facts import Facts
from ortops._fusion.graph.nodes import MalformedNodeError, blaming, op_of
from ortops._fusion.passes.normalising import normalise
from ortops._fusion.passes.unpadding import can_unpad
from ortops._fusion.rules.linear.products import PRODUCTS, product_at
from ortops._operators.signature import DOMAIN
from ortops._options import Options, recorded_options

_UNPAD = Suggestion("--unpad", "does no work for padding, and gives zeros at padded positions")
_PRECISION = Suggestion(
    "--precision int8", "fuses the linear layers too, with a small error; bfloat16 has less, and float32 only rounding"
)


def suggest_options(model: ir.Model, options: Options) -> Report:
    used = options.after(recorded_options(model.metadata_props))
    suggestions = []
    # A node that only these analyses would read is no reason to refuse the model.
    with contextlib.suppress(MalformedNodeError):
        if not used.unpad and _has_padding(model):
            suggestions.append(_UNPAD)
    if used.precision is None and _has_linear_layers(model):
        suggestions.append(_PRECISION)
    return Report(suggestions=tuple(suggestions))


def _has_padding(model: ir.Model) -> bool:
    if not any(op_of(node) == f"{DOMAIN}::Attention" for node in model.graph):
        return False
    # A clone shares the weights.
    trial = model.clone()
    normalise(trial, Options(unpad=True))
    return can_unpad(trial)


def _has_linear_layers(model: ir.Model) -> bool:
    products = [node for node in model.graph.all_nodes() if op_of(node) in PRODUCTS]
    if not products:
        return False
    facts = Facts(model)
    for node in products:
        with contextlib.suppress(NearMissError, MalformedNodeError), blaming(node):
            if product_at(facts, node) is not None:
                return True
    return False
