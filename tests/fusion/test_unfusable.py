"""Attention that no rule takes up is named in the report, with what stands in the way."""

import numpy as np
import pytest

from tests.fusion.graphs import PRODUCT, QKV, WEIGHTED, is_left_alone
from tests.fusion.vendor_graphs import vendor_graph

MATRICES = "float[S,8] q, float[T,8] k, float[T,8] v"
STATIC = "s8 = QuantizeLinear(s, half, level)"


@pytest.mark.parametrize(
    ("body", "inputs", "reason"),
    [
        (f"{PRODUCT} masked = Relu(s) {WEIGHTED}", QKV, "its scores pass through Relu"),
        (f"masked = Gemm<transB=1>(q, k) {WEIGHTED}", MATRICES, "its first product is a Gemm"),
        (
            f"{PRODUCT} p = ms.BiasSoftmax<is_inner_broadcast=0>(s, s) y = MatMul(p, v)",
            QKV,
            "its softmax is a com.microsoft::BiasSoftmax",
        ),
        (
            f"{PRODUCT} {STATIC} masked = DequantizeLinear(s8, half, level) {WEIGHTED}",
            QKV,
            "its scores pass through DequantizeLinear",
        ),
        (
            f"i = MatMulInteger(q, k) masked = Cast<to=1>(i) {WEIGHTED}",
            "uint8[S,8] q, uint8[8,T] k, float[T,8] v",
            "its products are quantized (MatMulInteger)",
        ),
    ],
)
def test_the_reason(body, inputs, reason):
    assert is_left_alone(vendor_graph(body, inputs, level=np.uint8(128))) == [reason]


def test_a_softmax_between_linear_layers_is_no_attention():
    assert (
        is_left_alone(
            vendor_graph("s = MatMul(x, w) masked = Relu(s) p = Softmax(masked) y = MatMul(p, w)", w=(32, 32))
        )
        == []
    )
