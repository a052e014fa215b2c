"""`to_onnx` on models that know nothing of ortops."""

import io

import onnx
import pytest
import torch
import transformers
from torch import nn, rand, randn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ortops.export import to_onnx
from tests.export.running import Call, assert_matches, both_exporters, export, our_operators

# The shapes of query, key, value and mask, with "b" for the dynamic axis; then the options.
CALLS = {
    "rank 2": ([("b", 4), (5, 4), (5, 3)], {"is_causal": True}),
    "rank 3": ([("b", 3, 4), ("b", 5, 4), ("b", 5, 4), ("b", 3, 5)], {"scale": 0.2}),
    "rank 5": ([("b", 2, 2, 3, 4), (1, 2, 2, 5, 4), ("b", 1, 2, 5, 4), ("b", 1, 1, 3, 5)], {}),
    "rank 5, one mask": ([("b", 2, 2, 3, 4), (2, 5, 4), (2, 5, 4), (1, 1, 1, 3, 5)], {}),
    "shared keys": ([("b", 2, 3, 4), (5, 4), (1, 5, 6), (1, 5)], {}),
    "shared query": ([(1, 1, 3, 4), ("b", 2, 5, 4), ("b", 2, 5, 4)], {}),
    "one key head": ([("b", 2, 3, 4), ("b", 1, 5, 4), ("b", 2, 5, 4)], {}),
    "grouped": ([("b", 6, 3, 4), ("b", 2, 5, 4), ("b", 2, 5, 4)], {"enable_gqa": True, "is_causal": True}),
    "grouped apart": ([("b", 6, 3, 4), ("b", 2, 5, 4), ("b", 3, 5, 4)], {"enable_gqa": True}),
}


@both_exporters
@pytest.mark.parametrize("name", CALLS)
def test_ranks_and_broadcasting(dynamo, name):
    shapes, options = CALLS[name]

    def inputs(size):
        return [randn([size if axis == "b" else axis for axis in shape]) for shape in shapes]

    model = Call(lambda *tensors: sdpa(*tensors, **options))
    proto = export(model, inputs(2), dynamo, [{0: "b"} if shape[0] == "b" else {} for shape in shapes])
    assert our_operators(proto) == ["Attention"]
    (node,) = (node for node in proto.graph.node if node.domain == "ortops")
    (described,) = (item for item in (*proto.graph.value_info, *proto.graph.output) if item.name == node.output[0])
    _, _, _, width = described.type.tensor_type.shape.dim
    assert width.dim_param or width.dim_value == shapes[2][-1]
    for size in (3, 1):
        assert_matches(proto, model, inputs(size))


@both_exporters
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_types_and_fully_hidden_rows(dynamo, dtype):
    mask = rand(5, 5) > 0.3
    mask[2] = False
    bias = randn(5, 5).masked_fill(~mask, -torch.inf)
    inputs = [randn(2, 4, 5, 8).to(dtype), randn(2, 2, 5, 8).to(dtype), mask, bias.to(dtype)]
    model = Call(
        lambda q, k, mask, bias: (
            sdpa(q, k, k, mask, enable_gqa=True),
            sdpa(q, q, q, bias, scale=0.1),
            sdpa(q, q, q, is_causal=True),
        )
    )
    proto = export(model, inputs, dynamo)
    assert our_operators(proto) == ([] if dtype == torch.float64 else ["Attention"] * 3)
    assert_matches(proto, model, inputs)


def padded(batch, tokens):
    return [randn(batch, tokens, 16), torch.arange(tokens) >= torch.linspace(2, tokens, batch)[:, None]]


@both_exporters
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(dynamo, need_weights):
    model = Call(
        lambda layer, x, padding: layer(x, x, x, padding, need_weights)[0],
        nn.MultiheadAttention(16, 4, dropout=0.1, batch_first=True),
    )
    proto = export(model, padded(2, 5), dynamo, [{0: "batch"}] * 2)
    assert our_operators(proto) == ["Attention"]
    assert_matches(proto, model, padded(3, 5))


@both_exporters
def test_transformer_encoder_where_its_fast_path_would_run(dynamo):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2)
    # The fast path leaves zeros at padded places, and the ordinary one does not.
    model = Call(lambda stack, x, padding: stack(x, src_key_padding_mask=padding) * ~padding[..., None], encoder)
    with torch.no_grad():
        proto = export(model, padded(2, 5), dynamo, [{0: "batch"}] * 2)
    assert our_operators(proto) == ["Attention"] * 2
    assert_matches(proto, model, padded(3, 5))


@both_exporters
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_transformers_models(dynamo, kind):
    def inputs(batch, tokens):
        return [torch.randint(50, (batch, tokens)), (~padded(batch, tokens)[1]).long()]

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    model = Call(lambda net, ids, mask: net(ids, mask).last_hidden_state, transformers.AutoModel.from_config(config))
    proto = export(model, inputs(2, 5), dynamo, [{0: "batch", 1: "tokens"}] * 2)
    assert our_operators(proto) == ["Attention"] * 2
    assert_matches(proto, model, inputs(3, 9))


LAYERS = {
    "self-attention": lambda: Call(
        lambda layer, x, _: layer(x, x, x, need_weights=False)[0], nn.MultiheadAttention(16, 2)
    ),
    "cross-attention": lambda: Call(lambda layer, x, y: layer(x, y, y), nn.MultiheadAttention(16, 2)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(16, 2, 32).eval(),
    "decoder layer": lambda: nn.TransformerDecoderLayer(16, 2, 32).eval(),
    "transformer": lambda: nn.Transformer(16, 2, 1, 1, 32).eval(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_torchscript_exports_pytorchs_layers_for_any_size(name):
    def inputs(batch, length):
        return [randn(length, batch, 16), randn(length + 1, batch, 16)][: 1 if name == "encoder layer" else 2]

    model, example = LAYERS[name](), inputs(2, 5)
    proto = export(model, example, False, [{0: f"length{index}", 1: "batch"} for index in range(len(example))])
    assert_matches(proto, model, inputs(3, 7))


def test_torchscript_passes_flags_and_defaults_as_they_are():
    class Model(nn.Module):
        def forward(self, x, causal, width=4, *, scale=0.5, negate=False):
            assert (causal, width, scale, negate) == (True, 4, 0.5, False) and type(causal) is bool
            return sdpa(x, x, x, is_causal=causal, scale=scale)[..., :width]

    x, stream = randn(2, 3, 8), io.BytesIO()
    to_onnx(Model().eval(), (x, True), stream, dynamo=False, input_names=["input0"])
    assert_matches(onnx.load_from_string(stream.getvalue()), lambda x: Model()(x, True), [x])
