"""Spends nothing on tokens that do not matter: padding under `--unpad`, and those that the last layer need not give."""

from ortops._fusion.passes.unpadding.pruning import prune
from ortops._fusion.passes.unpadding.unpadding import can_unpad, unpad

__all__ = ["can_unpad", "prune", "unpad"]
