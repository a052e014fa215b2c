"""The counterpart of `torch_npu.contrib.module`."""

from ortops.torch.ascend._dropout import DropoutWithByteMask

__all__ = ["DropoutWithByteMask"]
