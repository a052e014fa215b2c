"""Exported randomness: fresh where it should be, exact where a seed is given, and never skipped."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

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

SHAPE = (1, 1, 64, 64)
# On ones, each of these gives zero exactly where it drops.
DROPPERS = {
    "Dropout": lambda x, **seed: ot.dropout(x, 0.5, **seed),
    "SoftmaxDropout": lambda x, **seed: ot.softmax_dropout(x, p=0.5, **seed),
    "Attention": lambda x, **seed: ot.attention(x, x, torch.eye(64), dropout_p=0.5, **seed),
}


def assert_independent_masks(session, inputs):
    masks = [output != 0 for _ in range(3) for output in run(session, inputs)]
    for mask in masks:
        assert mask.float().mean() == pytest.approx(0.5, abs=0.05)
    for one, other in itertools.combinations(masks, 2):
        assert (one == other).float().mean() == pytest.approx(0.5, abs=0.05)


@both_exporters
@pytest.mark.parametrize("plain", [False, True], ids=["to_onnx", "plain"])
def test_identical_nodes_each_draw_a_fresh_mask_on_every_run(dynamo, plain, tmp_path):
    model, inputs = Call(lambda x: tuple(drop(x) for drop in [*DROPPERS.values()] * 2)), [torch.ones(SHAPE)]
    proto = export_plainly(model, inputs, dynamo, tmp_path / "m.onnx") if plain else export(model, inputs, dynamo)
    assert sorted(our_operators(proto)) == sorted([*DROPPERS] * 2)
    assert_independent_masks(open_session(proto), inputs)


@both_exporters
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pytorchs_attention_keeps_its_dropout(dynamo, dtype):
    model = Call(lambda x, v: tuple(F.scaled_dot_product_attention(x, x, v, dropout_p=0.5) for _ in range(2)))
    inputs = [torch.ones(SHAPE, dtype=dtype), torch.eye(64, dtype=dtype)]
    session = open_session(export(model, inputs, dynamo))
    assert_independent_masks(session, inputs)
    assert run(session, inputs)[0].max() == pytest.approx(2 / 64)


@both_exporters
@pytest.mark.parametrize("name", DROPPERS)
def test_active_dropout_does_not_load_without_the_library(dynamo, name):
    proto = export(Call(DROPPERS[name]), [torch.ones(SHAPE)], dynamo)
    with pytest.raises(Fail, match=name):
        open_session(proto, library=False)


@both_exporters
def test_the_modules_mode_decides(dynamo):
    model, inputs = Call(lambda drop, x: drop(x) * 2, ot.Dropout()), [torch.ones(SHAPE)]
    proto = export(model, inputs, dynamo)
    assert [node.op_type for node in proto.graph.node if node.op_type != "Constant"] == ["Mul"]
    assert_matches(proto, model, inputs)
    assert_independent_masks(open_session(export(model.train(), inputs, dynamo)), inputs)


@both_exporters
def test_constant_seeds_and_offsets_keep_all_64_bits(dynamo):
    seeds = [2**64 - 3, 2**53 + 1, -(2**63), 2**53]
    model = Call(
        lambda x: (
            *(drop(x, seed=seed, offset=seed ^ 1) for drop in DROPPERS.values() for seed in seeds),
            ot.dropout_mask([5, 7], 0.3, seeds[0], seeds[1]),
        )
    )
    inputs = [torch.ones(SHAPE)]
    assert_matches(export(model, inputs, dynamo), model, inputs, libraries=[True])


@both_exporters
def test_a_tensor_seed_is_a_graph_input(dynamo):
    model = Call(
        lambda x, seed: (*(drop(x, seed=seed) for drop in DROPPERS.values()), ot.dropout_mask(x.shape, 0.5, seed))
    )
    proto = export(model, [torch.ones(2, 1, 64, 64), torch.tensor(1)], dynamo, [{0: "batch"}, {}])
    assert_matches(proto, model, [torch.ones(3, 1, 64, 64), torch.tensor(2**62 + 1)], libraries=[True])


@both_exporters
def test_a_packed_mask_needs_no_library(dynamo):
    model, inputs = (
        Call(lambda x, mask: ot.dropout(x, 0.3, mask=mask)),
        [torch.randn(5, 7), ot.dropout_mask([35], 0.3, 1)],
    )
    proto = export(model, inputs, dynamo)
    assert our_operators(proto) == ["Dropout"]
    assert_matches(proto, model, inputs)
