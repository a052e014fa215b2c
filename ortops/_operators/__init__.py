"""The ONNX definition of each operator, which export, `fuse`, `lower` and `ortops.torch` all read."""

from ortops._operators.attention import ATTENTION, ATTENTION_GRAD, FAINT_ATTENTION
from ortops._operators.deformable_attention import DEFORMABLE_ATTENTION, DEFORMABLE_ATTENTION_GRAD
from ortops._operators.dropout import DROPOUT, DROPOUT_MASK
from ortops._operators.kl_div import KL_DIV, KL_DIV_GRAD, KL_DIV_LOGITS, KL_DIV_LOGITS_GRAD
from ortops._operators.linear import EMBEDDING, FEED_FORWARD, GATED_FEED_FORWARD, LINEAR, QUERY_KEY_VALUE
from ortops._operators.norm import NORM
from ortops._operators.rotary import ROTARY
from ortops._operators.signature import Signature
from ortops._operators.softmax_dropout import SOFTMAX_DROPOUT, SOFTMAX_DROPOUT_GRAD
from ortops._operators.unpadded import REPAD, TOKEN_MASK, TOKEN_SUM, UNPAD, UNPADDED_ATTENTION

__all__ = [
    "ATTENTION",
    "ATTENTION_GRAD",
    "DEFORMABLE_ATTENTION",
    "DEFORMABLE_ATTENTION_GRAD",
    "DROPOUT",
    "DROPOUT_MASK",
    "EMBEDDING",
    "FEED_FORWARD",
    "GATED_FEED_FORWARD",
    "KL_DIV",
    "KL_DIV_GRAD",
    "KL_DIV_LOGITS",
    "KL_DIV_LOGITS_GRAD",
    "LINEAR",
    "NORM",
    "QUERY_KEY_VALUE",
    "REPAD",
    "ROTARY",
    "SIGNATURES",
    "SOFTMAX_DROPOUT",
    "SOFTMAX_DROPOUT_GRAD",
    "TOKEN_MASK",
    "TOKEN_SUM",
    "UNPAD",
    "UNPADDED_ATTENTION",
]

SIGNATURES: dict[str, Signature] = {
    signature.name: signature
    for signature in (
        FAINT_ATTENTION,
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
        TOKEN_MASK,
        UNPAD,
        REPAD,
        TOKEN_SUM,
        UNPADDED_ATTENTION,
        LINEAR,
        QUERY_KEY_VALUE,
        FEED_FORWARD,
        GATED_FEED_FORWARD,
        NORM,
        ROTARY,
        EMBEDDING,
    )
}
