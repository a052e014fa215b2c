"""Training in a stock ONNX Runtime session, without PyTorch. docs/training.md describes it."""

from ortops._training.trainer import Trainer

__all__ = ["Trainer"]
