"""Finds our operators in a graph, however they were spelled. docs/fusion-rules.md says what is recognised."""

from ortops._fusion.editing.report import Report
from ortops._fusion.passes.driver import fuse_model

__all__ = ["Report", "fuse_model"]
