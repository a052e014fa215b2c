"""Our own operators through both exporters."""

import pytest
import torch
from torch import rand, randn

import ortops.torch as ot
from tests.export.running import (
    Call,
    assert_matches,
    both_exporters,
    export,
    export_plainly,
    open_session,
    our_operators,
    run,
)

LEVELS = [[4, 5], [2, 3]]
BATCH, BATCH_AND_TOKENS = {0: "batch"}, {0: "batch", 2: "tokens"}


def every_forward(q, k, mask, value, locations, weights, x, y):
    return (
        ot.attention(q, k, k, mask, is_causal=True),
        ot.deformable_attention(value, LEVELS, None, locations, weights),
        ot.softmax_dropout(x, y, scale=0.5, dim=0),
        ot.kl_div(x, y, reduction="none", log_target=True),
        ot.kl_div_logits(x, y, temperature=2.0),
    )


def every_input(batch, tokens, dtype=torch.float32):
    tensors = (
        *(randn(batch, 4, tokens, 8), randn(batch, 2, tokens, 8), rand(batch, 1, tokens, tokens) > 0.3),
        *(randn(batch, 26, 2, 4), rand(batch, tokens, 2, 2, 3, 2), rand(batch, tokens, 2, 2, 3)),
        *(randn(batch, tokens), -rand(batch, tokens)),
    )
    return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]


EVERY_AXES = [BATCH_AND_TOKENS] * 2 + [{**BATCH_AND_TOKENS, 3: "tokens"}, BATCH] + [{0: "batch", 1: "tokens"}] * 4
EVERY_OPERATOR = ["Attention", "DeformableAttention", "KLDiv", "KLDivLogits", "SoftmaxDropout"]


@both_exporters
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_forward_operator_in_every_type_at_other_sizes(dynamo, dtype):
    model = Call(every_forward)
    proto = export(model, every_input(2, 5, dtype), dynamo, EVERY_AXES)
    assert sorted(our_operators(proto)) == EVERY_OPERATOR
    for sizes in ((3, 7), (1, 1)):
        assert_matches(proto, model, every_input(*sizes, dtype))


@both_exporters
def test_a_plain_export_writes_our_nodes_with_their_shapes(dynamo, tmp_path):
    model = Call(lambda *inputs: tuple(output + 1 for output in every_forward(*inputs)))
    proto = export_plainly(model, every_input(2, 5), dynamo, tmp_path / "m.onnx", EVERY_AXES)
    assert sorted(our_operators(proto)) == EVERY_OPERATOR
    assert_matches(proto, model, every_input(3, 7), libraries=[True])
    shapes = [[dim.dim_value or None for dim in item.type.tensor_type.shape.dim] for item in proto.graph.output]
    assert shapes == [[None, 4, None, 8], [None, None, 8], [None, None], [None, None], []]


@both_exporters
def test_a_plain_export_leaves_pytorchs_attention_alone(dynamo, tmp_path):
    model, inputs = Call(torch.nn.functional.scaled_dot_product_attention), [randn(1, 2, 3, 4) for _ in range(3)]
    assert our_operators(export(model, inputs, dynamo)) == ["Attention"]
    assert our_operators(export_plainly(model, inputs, dynamo, tmp_path / "m.onnx")) == []


@both_exporters
def test_attention_keeps_its_precision(dynamo):
    model = Call(lambda q, k: (ot.attention(q, k, k, precision="bfloat16"), ot.attention(k, q, q)))
    inputs = [randn(1, 2, 20, 8), randn(1, 2, 30, 8)]
    proto = export(model, inputs, dynamo)
    nodes = [node for node in proto.graph.node if node.domain == "ortops"]
    assert sorted(field.i for node in nodes for field in node.attribute if field.name == "precision") == [1, 16]
    assert_matches(proto, model, inputs, libraries=[True])
    assert_matches(proto, Call(lambda q, k: (ot.attention(q, k, k), ot.attention(k, q, q))), inputs, libraries=[False])


@both_exporters
def test_attention_options(dynamo):
    def model(q, k, v, bias, slopes, sinks, edges):
        packed = [tensor.flatten(0, 1) for tensor in (q, k, v)]
        return (
            ot.attention(q, k, v, bias, layout="BSHD", scale=0.3, softcap=2.0, sinks=sinks, alibi_slopes=slopes),
            ot.attention(q[:, :2], k, v, layout="BSHD", window=(2, None), align="bottom_right", is_causal=True),
            ot.attention(*packed, layout="THD", cu_seqlens_q=edges, is_causal=True),
            ot.attention(q[0, 0], k[0, 0], v[0, 0]),
        )

    inputs = [randn(2, 6, 4, 8), randn(2, 6, 2, 8), randn(2, 6, 2, 3), randn(6, 6), rand(4), randn(4)]
    proto = export(Call(model), [*inputs, torch.tensor([0, 5, 12])], dynamo, [{}] * 6 + [{0: "edges"}])
    assert our_operators(proto) == ["Attention"] * 4
    assert_matches(proto, model, [*inputs, torch.tensor([0, 1, 1, 8, 12])])


@both_exporters
@pytest.mark.parametrize("mode", ["bilinear", "discrete"])
def test_level_shapes_may_change_from_run_to_run(dynamo, mode):
    def inputs(levels):
        shapes = torch.tensor(levels, dtype=torch.int32)
        return [randn(1, int(shapes.prod(1).sum()), 2, 4), shapes, rand(1, 3, 2, 5, 2), rand(1, 3, 2, 5)]

    model = Call(lambda v, s, *rest: ot.deformable_attention(v, s, None, *rest, points_per_level=[2, 3], mode=mode))
    proto = export(model, inputs(LEVELS), dynamo, [{1: "pixels"}, {}, {}, {}])
    assert_matches(proto, model, inputs([[3, 3], [7, 2]]))


@both_exporters
def test_modules(dynamo):
    def forward(layer, drop, loss, query, points, values):
        output = drop(layer(query, points, values, LEVELS))
        return output, loss(output.log_softmax(-1), query.softmax(-1))

    def inputs(batch):
        return [randn(batch, 3, 8), rand(batch, 3, 2, 2), randn(batch, 26, 8)]

    model = Call(forward, ot.MultiScaleDeformableAttention(8, 2, 2, 2), ot.Dropout(), ot.KLDivLoss(reduction="sum"))
    proto = export(model, inputs(2), dynamo, [BATCH] * 3)
    assert our_operators(proto) == ["DeformableAttention", "KLDiv"]
    assert_matches(proto, model, inputs(3))


@both_exporters
def test_float64_exports_as_standard_operators(dynamo):
    model = Call(every_forward)
    inputs = every_input(2, 5, torch.float64)
    proto = export(model, inputs, dynamo)
    assert our_operators(proto) == []
    assert_matches(proto, model, inputs, libraries=[False])


@both_exporters
def test_backward_operators(dynamo, tmp_path):
    from ortops.torch._operator import OPERATORS as by_name

    def model(q, k, mask, value, locations, weights, x, y):
        heads = {"query": q, "key": k, "value": k, "mask": mask}
        output, row_max, row_sum, _ = by_name["Attention"](**heads, wanted=0b111)
        sampling = {
            "value": value,
            "spatial_shapes": torch.tensor(LEVELS),
            "level_of_point": torch.tensor([0, 0, 0, 1, 1, 1]),
            "sampling_locations": locations.flatten(3, 4),
            "attention_weights": weights.flatten(3, 4),
        }
        return (
            *by_name["AttentionGrad"](grad=q, output=output, row_max=row_max, row_sum=row_sum, **heads)[:3],
            by_name["DeformableAttentionGrad"](grad=q[:, 0], **sampling, wanted=0b100)[2],
            *by_name["SoftmaxDropoutGrad"](grad=y, scores=x, bias=y, wanted=0b11),
            by_name["KLDivGrad"](grad=x.sum(), input=x, target=-y)[0],
            by_name["KLDivLogitsGrad"](grad=x.sum(), student=x, teacher=y, wanted=0b10)[1],
        )

    proto = export_plainly(Call(model), every_input(2, 5), dynamo, tmp_path / "m.onnx", EVERY_AXES)
    assert sorted(our_operators(proto)) == sorted(["Attention", *(f"{name}Grad" for name in EVERY_OPERATOR)])
    assert_matches(proto, model, every_input(3, 4), libraries=[True])


@both_exporters
def test_deformable_attention_leaves_empty_and_wrong_sizes_to_its_node(dynamo):
    model = Call(lambda value, *rest: ot.deformable_attention(value, LEVELS, None, *rest))
    axes = [BATCH, {0: "batch", 1: "queries"}, {0: "rows", 1: "columns"}]
    proto = export(model, every_input(2, 5)[3:6], dynamo, axes)
    for sizes in ((0, 3), (3, 0)):
        assert_matches(proto, model, every_input(*sizes)[3:6])
    with pytest.raises(Exception, match="DeformableAttention: attention_weights: expected"):
        run(open_session(proto), [*every_input(2, 5)[3:5], every_input(2, 4)[5]])
