"""Export PyTorch models to ONNX with our operators. Importing this teaches `torch.onnx.export` to write them too."""

import ortops.torch  # noqa: F401  (first, as it explains a missing PyTorch)
from ortops.export import _dynamo, _torchscript
from ortops.export._inference import to_onnx

__all__ = ["to_onnx"]

_dynamo.register_operators()
_torchscript.register_operators()
