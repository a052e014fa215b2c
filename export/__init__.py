"""Export PyTorch models to ONNX with our operators. Importing this teaches `torch.onnx.export` to write them too."""

import ortops.torch  # noqa: F401  (first, as it explains a missing PyTorch)
from ortops.export import _dynamo, _torchscript
from ortops.export._inference import to_onnx
from ortops.export._training import gradients, training_step

__all__ = ["gradients", "to_onnx", "training_step"]

_dynamo.register_operators()
_torchscript.register_operators()
