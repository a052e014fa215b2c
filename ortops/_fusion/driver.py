"""Runs the rules over every graph of a model."""

from __future__ import annotations

import onnx_ir as ir

from ortops._fusion.report import Report
from ortops._operators.bodies import attach_bodies


def fuse_model(model: ir.Model) -> Report:
    """Rewrite `model` in place, without reading its large weights."""
    attach_bodies(model)
    return Report()
