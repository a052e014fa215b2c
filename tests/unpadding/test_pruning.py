"""Plain `fuse` computes the last layer only for the tokens that are read, and every output stays as it was."""

import pytest

from tests.fusion.graphs import assert_same_results, fuse
from tests.unpadding.encoders import FILLED, SIZES, encoder, feeds, rows_of_products

POOLED = "float[?,?] y"
BANDS = {
    "open": "band = GreaterOrEqual(column, i0)",
    "causal": "band = LessOrEqual(column, row)",
    "window": "apart = Sub(row, column) far = Abs(apart) band = LessOrEqual(far, i1)",
}
MASKS = {
    **{
        name: (f"{FILLED[0]} {band} both = And(shown, band)", "masked@ = Where(both, scores@, lowest)")
        for name, band in BANDS.items()
    },
    "bias": ("apart = Sub(row, column) f = Cast<to=1>(apart) bias = Sin(f)", "masked@ = Add(scores@, bias)"),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize(
    "head",
    ["y = Gather<axis=1>(h, i0)", "y = Gather<axis=1>(h, last)", "s = Slice(h, back, end, v1) y = Squeeze(s, v1)"],
)
def test_one_end(mask, head):
    model = encoder(head, mask, outputs=POOLED)
    result = fuse(model)
    assert sorted(rows_of_products(result.model, feeds(4, 9))) == [4] * 2 + [36] * 6
    assert "The last layer computes only the tokens that are read" in str(result.report)
    assert_same_results(model, result.model, [feeds(*sizes) for sizes in SIZES])


@pytest.mark.parametrize("batch", [1, 4, "B"])
def test_several_tokens_of_a_fixed_length_through_a_flat_product(batch):
    head = "f = Reshape(h, flat) g = Gemm(f, wq) s = Shape(h) r = Reshape(g, s) y = Gather<axis=1>(r, v12)"
    model = encoder(head, inputs=f"int64[{batch},9] ids, int64[{batch},9] mask", flat=[-1, 16])
    result, given = fuse(model), feeds(1 if batch == 1 else 4, 9)
    assert sorted(rows_of_products(result.model, given))[:3] == [3 * len(given["ids"])] * 3
    assert_same_results(model, result.model, [given])


@pytest.mark.parametrize(
    ("head", "outputs"),
    [
        ("y = Gather<axis=1>(h, i0)", f"{POOLED}, float[?,?,?] h"),
        ("a = Gather<axis=1>(h, i0) b = ReduceMean<keepdims=0>(h, v1) y = Add(a, b)", POOLED),
        ("c = CumSum(h, i1) y = Gather<axis=1>(c, last)", POOLED),
        ("y = Gather<axis=2>(h, i0)", POOLED),
        ("y = Gather<axis=0>(h, i0)", POOLED),
        # Its scale comes from all tokens.
        ("n, scale, z = DynamicQuantizeLinear(h) d = DequantizeLinear(n, scale, z) y = Gather<axis=1>(d, i0)", POOLED),
    ],
)
def test_not_where_other_tokens_are_read(head, outputs):
    result = fuse(encoder(head, outputs=outputs))
    assert rows_of_products(result.model, feeds(4, 9)) == [36] * 8
    assert not result.report.notes
