"""The counterpart of `torch_npu.contrib`."""

from ortops.torch.ascend.contrib import function, module

__all__ = ["function", "module"]
