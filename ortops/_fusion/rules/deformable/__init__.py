"""The rules that write `DeformableAttention`. docs/fuse.md says what they recognise."""

from ortops._fusion.graph.nodes import VENDOR_DEFORMABLE_ATTENTION
from ortops._fusion.rules.deformable.arithmetic import improve_our_node
from ortops._fusion.rules.deformable.spelled_out import fuse_weighted_sum
from ortops._fusion.rules.deformable.vendors import replace_vendor_node
from ortops._operators.signature import DOMAIN

RULES = {
    "ReduceSum": (fuse_weighted_sum,),
    f"{DOMAIN}::DeformableAttention": (improve_our_node,),
    **dict.fromkeys(VENDOR_DEFORMABLE_ATTENTION, (replace_vendor_node,)),
}
