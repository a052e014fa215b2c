"""Changing a graph, and reporting the change."""
