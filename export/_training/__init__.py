"""Graphs with a backward pass. docs/training.md describes them."""

from ortops.export._training.functions import gradients, training_step

__all__ = ["gradients", "training_step"]
