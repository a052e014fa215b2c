import pytest
import torch

from ortops.torch import ascend as torch_npu
from tests.ascend import reference
from tests.ascend.cases import ALIBI, BAND, CASES, PACKED, explicit_gradients, mode, output
from tests.export.running import Call, assert_matches, both_exporters, export, open_session, our_operators, run
from tests.operators.case import Draw

pytestmark = both_exporters


def as_module(function, options, *more):
    """A module whose inputs are the floating tensors of the call, and those inputs."""
    arguments = reference.arguments(Draw(), **options)
    names = [name for name, value in arguments.items() if getattr(value, "requires_grad", False) or name in more]
    model = Call(lambda *inputs: tuple(function(**arguments | dict(zip(names, inputs, strict=True)))))
    return model, [arguments[name].detach() for name in names]


def with_statistics(**arguments):
    return torch_npu.npu_fusion_attention_v2(**arguments)[:3]


@pytest.mark.parametrize("case", ["SBH-everything", "mode-5", "pse-3-starts", "TND-everything", "TND-mode-6"])
def test_attention(case, dynamo):
    model, inputs = as_module(with_statistics, CASES[case])
    proto = export(model, inputs, dynamo)
    assert set(our_operators(proto)) == {"Attention"}
    assert_matches(proto, model, inputs, (True,) if "keep_prob" in CASES[case] else (True, False))


@pytest.mark.parametrize("options", [mode(4, **ALIBI, **BAND), mode(6, prefix=[60, 3])], ids=["alibi", "prefix"])
def test_other_lengths_run(options, dynamo):
    model, inputs = as_module(with_statistics, {"layout": "BSH", **options})
    proto = export(model, inputs, dynamo, [{1: "queries"}, {1: "keys"}, {1: "keys"}])
    assert_matches(proto, model, as_module(output, {"layout": "BSH", "q": 33, "k": 41})[1])


def test_lengths_in_tensors_are_inputs(dynamo):
    def module(queries, keys, **sizes):
        ends = {"actual_seq_qlen": torch.tensor(queries), "actual_seq_kvlen": torch.tensor(keys)}
        return as_module(with_statistics, {"layout": "TND", **sizes, **mode(3), **ends}, *ends)

    model, inputs = module([4, 10], [9, 11], q=[10], k=[11])
    axes = [{0: name} for name in ("queries", "keys", "keys", "sequences", "sequences")]
    proto = export(model, inputs, dynamo, axes)
    assert_matches(proto, model, module([0, 3, 12, 0], [2, 9, 20, 0], q=[15], k=[21])[1])


@pytest.mark.parametrize("options", [CASES["BSH-everything"], {**PACKED, **mode(3)}], ids=["BSH", "TND"])
def test_attention_grad_shares_the_forwards_results(options, dynamo):
    def both_passes(**a):
        out, row_max, row_sum, _, seed, offset, numels = torch_npu.npu_fusion_attention_v2(**a)
        saved = {"attention_in": out, "softmax_max": row_max, "softmax_sum": row_sum, "numels": numels}
        return explicit_gradients(out.cos(), **a | saved | {"seed": seed, "offset": offset}).values()

    model, inputs = as_module(both_passes, options)
    proto = export(model, inputs, dynamo)
    assert our_operators(proto) == ["Attention", "AttentionGrad"]
    assert_matches(proto, model, inputs, (True,))


def test_each_run_draws_a_seed_and_returns_it(dynamo):
    options = {"keep_prob": 0.5}
    model, inputs = as_module(lambda **a: torch_npu.npu_fusion_attention_v2(**a)[::4], options)
    session = open_session(export(model, inputs, dynamo))
    runs = [run(session, inputs) for _ in range(2)]
    assert runs[0][1] != runs[1][1]
    for out, seed in runs:
        assert torch.equal(out, output(**reference.arguments(Draw(), **options, seed=int(seed))))


def test_masks_of_a_given_seed(dynamo):
    model = Call(
        lambda x: torch_npu.npu_dropout_do_mask(x, torch_npu._npu_dropout_gen_mask(x, x.shape, 0.3, 5, 2), 0.3)
    )
    proto = export(model, [torch.ones(4, 9)], dynamo, [{0: "batch"}])
    assert_matches(proto, model, [torch.ones(31, 9)], (True,))


def test_each_run_draws_fresh_masks(dynamo):
    def call(x):
        fused = torch_npu.fuse_add_softmax_dropout(True, None, x, x, 64)
        return *torch_npu.npu_dropout_with_add_softmax(x, x, 0.5, 0.5, -1), fused, torch_npu.DropoutWithByteMask()(x)

    inputs = [Draw().noise(8, 33)]
    session = open_session(export(Call(call), inputs, dynamo))
    first, second = (run(session, inputs) for _ in range(2))
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [False, True, False, False, False]
    mask, softmax, out = first[:3]
    assert torch.equal(torch_npu.npu_dropout_do_mask(softmax, mask, 0.5)[0], out)


def test_inference_needs_no_library(dynamo):
    def call(dropout, value, locations, weights):
        weights = torch_npu.fuse_add_softmax_dropout(False, dropout, weights, weights, 4)
        weights = torch_npu.npu_dropout_with_add_softmax(weights, weights, 2, 0, -1)[2]
        return torch_npu.multi_scale_deformable_attn(value, [[6, 4]], [0], locations, weights)

    draw, model = Draw(), Call(call, torch_npu.DropoutWithByteMask())
    inputs = [draw.noise(2, 24, 3, 8), draw.uniform(2, 7, 3, 1, 4, 2), draw.noise(2, 7, 3, 1, 4)]
    proto = export(model, inputs, dynamo)
    assert our_operators(proto) == ["SoftmaxDropout", "SoftmaxDropout", "DeformableAttention"]
    assert_matches(proto, model, inputs)


def test_merged_heads_export_for_an_empty_batch(dynamo):
    model = Call(lambda x: torch_npu.npu_fusion_attention(x, x, x, 2, "BSH")[0])
    assert_matches(export(model, [torch.randn(2, 5, 8)], dynamo, [{0: "batch"}]), model, [torch.randn(0, 5, 8)])
