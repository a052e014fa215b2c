"""The operators under their `torch_npu` and `mx_driving` names: `from ortops.torch import ascend as torch_npu`."""

from ortops.torch.ascend import contrib
from ortops.torch.ascend._attention import npu_fusion_attention, npu_fusion_attention_v2
from ortops.torch.ascend._attention_grad import npu_fusion_attention_grad, npu_fusion_attention_grad_v2
from ortops.torch.ascend._deformable_attention import multi_scale_deformable_attn
from ortops.torch.ascend._dropout import (
    DropoutWithByteMask,
    _npu_dropout_gen_mask,
    fuse_add_softmax_dropout,
    npu_dropout_do_mask,
    npu_dropout_with_add_softmax,
)

__all__ = [
    "DropoutWithByteMask",
    "_npu_dropout_gen_mask",
    "contrib",
    "fuse_add_softmax_dropout",
    "multi_scale_deformable_attn",
    "npu_dropout_do_mask",
    "npu_dropout_with_add_softmax",
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_fusion_attention_grad_v2",
    "npu_fusion_attention_v2",
]
