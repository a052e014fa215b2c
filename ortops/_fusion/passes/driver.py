"""The passes of `fuse`, in their order."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ortops._fusion.editing import opsets
from ortops._fusion.editing.report import Report
from ortops._fusion.passes.advice import suggest_options
from ortops._fusion.passes.finishing import add_bodies, raise_opset
from ortops._fusion.passes.normalising import fold_back, normalise, normalise_layers
from ortops._fusion.passes.precision import apply_precision
from ortops._fusion.passes.rules import apply_rules
from ortops._fusion.passes.unpadding import prune, unpad
from ortops._operators.bodies import root_graphs
from ortops._options import PLAIN, Options, record_options

# Each changes the model in place, leaves its nodes in order and says what it did.
PASSES: tuple[Callable[[ir.Model, Options], Report], ...] = (
    normalise,
    apply_rules,
    unpad,
    prune,
    normalise_layers,
    apply_precision,
    fold_back,
    raise_opset,
    suggest_options,
    add_bodies,
)


def fuse_model(model: ir.Model, options: Options = PLAIN) -> Report:
    """Rewrite `model`, whose nodes are in order, in place and without reading its large weights."""
    if obstacle := opsets.why_not_convertible(model):
        return Report(notes=(f"Nothing was tried, because {obstacle}.",))
    domains, report = _domains(model), Report()
    for run in PASSES:
        report += run(model, options)
    for domain in domains - _domains(model) - {""}:
        model.opset_imports.pop(domain, None)
    record_options(model.metadata_props, options)
    return report


def _domains(model: ir.Model) -> set[str]:
    return {node.domain for graph in root_graphs(model) for node in graph.all_nodes()}
