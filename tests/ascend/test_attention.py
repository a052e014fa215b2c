import inspect

import pytest
import torch

from ortops.torch import ascend as torch_npu
from tests.ascend import reference
from tests.ascend.cases import CASES, DROP, PACKED, explicit_gradients, hidden, mode, normal, output
from tests.operators.case import Draw, check, evaluate, in_float64
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import Recorder


def build(dtype=torch.float32, **options):
    return reference.arguments(Draw(dtype), **options)


def saved(arguments):
    """What a caller who computed the forward pass elsewhere hands to the backward."""
    row_max, row_sum = reference.statistics(**arguments)
    out = reference.attention(**in_float64(arguments)).detach().to(arguments["query"].dtype)
    return {"softmax_max": row_max, "softmax_sum": row_sum, "attention_in": out}


@pytest.mark.parametrize("case", CASES)
def test_output_statistics_and_gradients(case, dtype):
    arguments = build(dtype, **CASES[case])
    dy, expected = reference.expectations(arguments)
    check(evaluate(output, arguments, dy), expected)

    out, row_max, row_sum, unused, seed, offset, numels = torch_npu.npu_fusion_attention_v2(**arguments)
    for actual, exact in zip((row_max, row_sum), reference.statistics(**arguments), strict=True):
        assert actual.is_contiguous()
        torch.testing.assert_close(actual, exact, rtol=2e-5, atol=2e-5)

    del expected["output"]
    returned = {"attention_in": out, "softmax_max": row_max, "softmax_sum": row_sum, "softmax_in": unused}
    returned |= {"seed": seed, "offset": offset, "numels": numels}
    for given in (returned, saved(arguments), {}):
        check(explicit_gradients(dy, **(arguments | given)), expected)


@pytest.mark.parametrize(("length", "dropout"), [(128, {}), (256, {"keep_prob": 0.9, "seed": 2})])
def test_reference_cases_at_full_size(length, dropout, front_end):
    sizes = {"b": 1, "n": 32, "kv": 32, "q": length, "k": length, "d": 128, "dv": 128}
    arguments = build(torch.float16, layout="BSH", **sizes, scale=0.08838, **dropout)
    dy, expected = reference.expectations(arguments)
    given = saved(arguments)
    with front_end():
        gradients = explicit_gradients(dy, **arguments, **given, numels=32 * length**2)
        check({"output": output(**arguments), **gradients}, expected)


@pytest.mark.parametrize("case", ["SBH-everything", "TND-everything", "TND-mode-6", "pse-3-starts"])
def test_float64_takes_the_plain_form(case):
    arguments = in_float64(build(**CASES[case]))
    dy = torch.ones_like(output(**arguments))
    actual, exact = (evaluate(function, arguments, dy) for function in (output, reference.attention))
    torch.testing.assert_close(actual, exact, rtol=1e-11, atol=1e-11)


def test_the_first_spelling_takes_its_arguments_in_order():
    a = build(layout="BSH", pse=normal(1, 4, 19, 70), atten_mask=hidden(19, 70), sink=normal(4), **DROP)
    heads, band = (a["query"], a["key"], a["value"]), {"pre_tokens": 9, "next_tokens": 2}
    positional = (4, "BSH", a["pse"], None, a["atten_mask"], 0.3, 0.75, 9, 2, 0, None, None, None, 0, True, False, "")
    first = torch_npu.npu_fusion_attention(*heads, *positional, a["sink"], None, a["seed"], a["offset"])
    assert_same_bits(first[0], output(**a, **band))
    assert first[3].numel() == 0
    assert first[4:] == (a["seed"], a["offset"], 2 * 4 * 19 * 70)

    dy = torch.ones_like(first[0])
    expected = explicit_gradients(dy, **a, **band)
    a["scale_value"] = a.pop("scale")
    gradients = torch_npu.npu_fusion_attention_grad(dy=dy, **a, pre_tockens=9, next_tockens=2)
    assert_same_bits(dict(zip(("query", "key", "value", "pse", "sink"), gradients, strict=True)), expected)


def test_the_second_spelling_is_by_keyword():
    for function in (torch_npu.npu_fusion_attention_v2, torch_npu.npu_fusion_attention_grad_v2):
        parameters = inspect.signature(function).parameters.values()
        assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY][-1] == "input_layout"


def test_absent_inputs_have_no_gradient():
    a = build()
    gradients = torch_npu.npu_fusion_attention_grad_v2(a["query"], a["key"], a["value"], output(**a), 4, "BNSD")
    assert gradients[3:6] == (None, None, None)
    assert gradients[6].shape == (0,)


@pytest.mark.parametrize("seed", [{}, {"seed": None}], ids=["default", "None"])
def test_a_drawn_seed_is_returned_and_follows_the_generator(seed):
    arguments = build(keep_prob=0.5, **seed)
    torch.manual_seed(3)
    first, second = (torch_npu.npu_fusion_attention_v2(**arguments) for _ in range(2))
    assert type(first[4]) is int
    assert first[4] != second[4]
    assert_same_bits(output(**arguments | {"seed": first[4], "offset": first[5]}), first[0])
    torch.manual_seed(3)
    assert_same_bits(output(**arguments), first[0])


def test_nothing_is_drawn_without_dropout():
    state = torch.get_rng_state()
    assert torch_npu.npu_fusion_attention_v2(**build())[4:6] == (0, 0)
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_uses_the_bits_of_gen_mask():
    zeros, identity = torch.zeros(2, 3, 21, 4), torch.eye(21).expand(2, 3, 21, 21)
    out = torch_npu.npu_fusion_attention(zeros, zeros, identity, 3, "BNSD", keep_prob=0.9, seed=2, offset=8)[0]
    mask = torch_npu._npu_dropout_gen_mask(zeros, [2, 3, 21, 21], 1 - 0.9, 2, 8)
    assert torch.equal(out != 0, torch_npu.npu_dropout_do_mask(torch.ones_like(out), mask, 0.1)[0] != 0)


@pytest.mark.parametrize("options", [DROP, {"atten_mask": hidden(9, 9)}], ids=["packed", "by-sequence"])
@pytest.mark.parametrize("spare", [0, 3])
@pytest.mark.parametrize("kind", [list, tuple, torch.tensor])
def test_trailing_zeros_leave_sequences_out(options, spare, kind):
    whole = build(layout="TND", q=[4, 6], k=[9, 2], **options)
    padded = whole | {"actual_seq_qlen": kind([4, 10, 0, 0]), "actual_seq_kvlen": kind([9, 11, 0, 0])}
    for name in ("query", "key", "value"):
        padded[name] = torch.cat([whole[name], whole[name][:spare]]).detach().requires_grad_()
    dy = Draw().noise(10 + spare, 4, 8)
    actual, expected = evaluate(output, padded, dy), evaluate(output, whole, dy[:10])
    for name, tensor in expected.items():
        torch.testing.assert_close(actual[name], torch.cat([tensor, torch.zeros_like(tensor[:spare])]))
    assert torch_npu.npu_fusion_attention_v2(**padded)[6] == 4 * (4 * 9 + 6 * 2)


def test_the_callers_statistics_join_blocks_of_keys():
    """Ring attention takes each block's gradients from the statistics of the whole row."""
    whole = build()
    dy, expected = reference.expectations(whole)
    blocks = [
        whole | {name: whole[name][:, :, keys] for name in ("key", "value")} for keys in (slice(30), slice(30, 70))
    ]
    first, second = (explicit_gradients(dy, **block, **saved(whole)) for block in blocks)
    expected["query"].check(first["query"] + second["query"])
    for name in ("key", "value"):
        expected[name].check(torch.cat([first[name], second[name]], 2))


@pytest.mark.parametrize("case", ["SBH", "mode-4-19x70", "pse-2-mode-3", "TND-alibi", "TND-mode-0-causal"])
def test_common_modes_are_one_call_without_a_mask(case):
    with Recorder() as recorder:
        output(**build(**CASES[case]))
    ((_, tensors, _),) = recorder.calls
    assert not tensors.keys() & {"mask", "bias"}


def test_an_expanded_mask_stays_small():
    with Recorder() as recorder:
        output(**build(**CASES["mode-0-expanded"]))
    assert recorder.calls[0][1]["mask"].shape == (2, 1, 1, 70)


@pytest.mark.parametrize("layout", ["BSH", "BNSD"])
@pytest.mark.parametrize("sizes", [{"b": 0}, {"q": 0}, {"k": 0}])
def test_empty_tensors(layout, sizes):
    out = output(**build(layout=layout, **sizes))
    assert out.shape == reference.in_layout(torch.empty(sizes.get("b", 2), 4, sizes.get("q", 19), 8), layout).shape
    assert not out.any()


def test_autocast():
    arguments = build(**CASES["BSH-everything"])
    with torch.autocast("cpu", torch.bfloat16):
        actual = output(**arguments)
    heads = ("query", "key", "value", "query_rope", "key_rope")
    assert_same_bits(actual, output(**arguments | {name: arguments[name].bfloat16() for name in heads}))


@pytest.mark.parametrize(
    "options", [CASES["SBH-everything"], CASES["TND-everything"], {**PACKED, **mode(6), "prefix": [1] * 5}]
)
def test_compiles_as_one_graph(options):
    arguments = build(**options)
    dy = torch.ones_like(output(**arguments))
    torch.compiler.reset()
    compiled = torch.compile(output, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(evaluate(compiled, arguments, dy), evaluate(output, arguments, dy))
