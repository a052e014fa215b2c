"""The counterpart of `torch_npu.contrib.function`."""

from ortops.torch.ascend._dropout import fuse_add_softmax_dropout

__all__ = ["fuse_add_softmax_dropout"]
