"""The ONNX definition of each operator, which export, `fuse`, `lower` and `ortops.torch` all read."""

from ortops._operators.attention import ATTENTION, ATTENTION_GRAD
from ortops._operators.deformable_attention import DEFORMABLE_ATTENTION, DEFORMABLE_ATTENTION_GRAD
from ortops._operators.dropout import DROPOUT, DROPOUT_MASK
from ortops._operators.kl_div import KL_DIV, KL_DIV_GRAD, KL_DIV_LOGITS, KL_DIV_LOGITS_GRAD
from ortops._operators.signature import Signature
from ortops._operators.softmax_dropout import SOFTMAX_DROPOUT, SOFTMAX_DROPOUT_GRAD

__all__ = [
    "ATTENTION",
    "ATTENTION_GRAD",
    "DEFORMABLE_ATTENTION",
    "DEFORMABLE_ATTENTION_GRAD",
    "DROPOUT",
    "DROPOUT_MASK",
    "KL_DIV",
    "KL_DIV_GRAD",
    "KL_DIV_LOGITS",
    "KL_DIV_LOGITS_GRAD",
    "SIGNATURES",
    "SOFTMAX_DROPOUT",
    "SOFTMAX_DROPOUT_GRAD",
]

SIGNATURES: dict[str, Signature] = {
    signature.name: signature
    for signature in (
        ATTENTION,
        ATTENTION_GRAD,
        DEFORMABLE_ATTENTION,
        DEFORMABLE_ATTENTION_GRAD,
        SOFTMAX_DROPOUT,
        SOFTMAX_DROPOUT_GRAD,
        DROPOUT,
        DROPOUT_MASK,
        KL_DIV,
        KL_DIV_GRAD,
        KL_DIV_LOGITS,
        KL_DIV_LOGITS_GRAD,
    )
}
