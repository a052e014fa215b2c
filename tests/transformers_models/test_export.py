import onnx
import pytest
import torch
import transformers

from tests.export.running import Call, assert_matches, both_exporters, export, our_operators
from tests.transformers_models import tiny


def assert_two_nodes_with_a_row_of_padding(proto):
    assert our_operators(proto) == ["Attention"] * 2
    shapes = {
        value.name: value.type.tensor_type.shape.dim
        for value in onnx.shape_inference.infer_shapes(proto).graph.value_info
    }
    for node in proto.graph.node:
        if node.domain == "ortops":
            assert [dim.dim_value for dim in shapes[node.input[3]]][1:3] == [1, 1]


@both_exporters
@pytest.mark.parametrize("kind", ["bert", "mistral"])
def test_other_batches_and_lengths_run(kind, dynamo):
    model = Call(lambda inner, *inputs: inner(*inputs).last_hidden_state, tiny.build(kind, "ortops", use_cache=False))
    proto = export(model, tiny.batch().values(), dynamo, [{0: "batch", 1: "tokens"}] * 2)
    assert our_operators(proto) == ["Attention"] * 2
    if dynamo:
        assert_two_nodes_with_a_row_of_padding(proto)
    assert_matches(proto, model, list(tiny.batch((21, 4), "left").values()))


@both_exporters
def test_a_decoder_with_a_cache(dynamo):
    def step(model, tokens, mask, keys, values):
        cache = transformers.DynamicCache(config=model.config)
        for layer in range(2):
            cache.update(keys, values, layer)
        return model(tokens, mask, None, cache).last_hidden_state

    def inputs(past, new):
        tokens, mask = tiny.batch((past + new, new + 1), "left").values()
        return [tokens[:, past:], mask, torch.randn(2, 2, past, 8), torch.randn(2, 2, past, 8)]

    model = Call(step, tiny.build("llama", "ortops"))
    proto = export(model, inputs(5, 3), dynamo, [{1: "new"}, {1: "all"}, {2: "past"}, {2: "past"}])
    if dynamo:
        assert_two_nodes_with_a_row_of_padding(proto)
    for past, new in ((9, 1), (2, 7)):
        assert_matches(proto, model, inputs(past, new))
