"""Finds our operators in a graph, however they were spelled. docs/fusion-rules.md says what is recognised."""

from ortops._fusion.driver import fuse_model
from ortops._fusion.report import Report

__all__ = ["Report", "fuse_model"]
