"""Attention with 16-bit factors, on every tile set. tests/native compares it with a reference at many shapes."""

import math

import pytest
import torch

import ortops.torch
from ortops import _native
from tests.operators.attention_cases import band, heads, padding, slopes
from tests.operators.case import Draw
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import Recorder, Sessions, torch_threads
from tests.support.nodes import run_node

CALLS = {
    "plain": {"q": 257, "d": 64},
    "odd widths": {"q": 50, "k": 131, "d": 41, "dv": 7, "layout": "BSHD"},
    "causal groups": {"h": 6, "kv": 2, "q": 150, "d": 32, "is_causal": True},
    "groups in one strip": {"h": 8, "kv": 2, "q": 5, "k": 200, "is_causal": True, "align": "bottom_right"},
    "one query": {"q": 1, "k": 1100},
    "padding": {"q": 140, "attn_mask": padding(140, 0, 77)},
    "window mask": {"q": 300, "attn_mask": band(300, 20)},
    "every rule": {"q": 90, "attn_mask": band(90, 30).log(), "softcap": 2.0, "alibi_slopes": slopes(2)},
    "packed": {"q": [3, 0, 130, 20], "layout": "THD", "sinks": torch.ones(2)},
}
HEADS = ("query", "key", "value")


@pytest.fixture(params=_native.tile_sets())
def tiles(request, monkeypatch):
    monkeypatch.delenv("ORTOPS_ISA", raising=False)
    monkeypatch.setenv("ORTOPS_MATMUL", request.param)
    _native.choose_instruction_set()
    yield request.param
    monkeypatch.undo()
    _native.choose_instruction_set()


def arguments_of(label):
    return with_heads(heads(Draw(), **CALLS[label]), torch.Tensor.detach)


def with_heads(arguments, change):
    return {**arguments, **{name: change(arguments[name]) for name in HEADS}}


def rounded(**arguments):
    return ortops.torch.attention(**arguments, precision="bfloat16")


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("label", CALLS)
def test_the_error_is_that_of_rounding_the_factors(label, front_end):
    arguments = arguments_of(label)
    exact = ortops.torch.attention(**with_heads(arguments, torch.Tensor.double))
    of_rounded_inputs = ortops.torch.attention(**with_heads(arguments, lambda tensor: tensor.bfloat16().double()))
    with front_end():
        result = rounded(**arguments)
    assert result.dtype == torch.float32
    # The weights are the fourth factor that is rounded.
    assert (result - exact).norm() < 1.5 * (of_rounded_inputs - exact).norm()


def test_only_hardware_for_it_changes_the_result(tiles):
    arguments = arguments_of("plain")
    result = rounded(**arguments)
    assert torch.equal(result, ortops.torch.attention(**arguments)) == (tiles not in ("avx512_bf16", "amx"))
    if tiles == "avx512_bf16":
        assert_same_bits(rounded(**with_heads(arguments, torch.Tensor.bfloat16)), result.bfloat16())


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("precision", [16, 3])
@pytest.mark.parametrize(("queries", "keys"), [(100, 100), (1, 2100)])
def test_an_entry_has_the_same_bits_in_any_batch_and_on_any_threads(queries, keys, precision):
    feeds = with_heads(heads(Draw(), b=9, h=4, q=queries, k=keys), torch.Tensor.detach)
    together = Sessions(3).run_node("Attention", feeds, {"precision": precision})[0]
    alone = Sessions(1).run_node("Attention", with_heads(feeds, lambda tensor: tensor[4:5]), {"precision": precision})
    assert_same_bits(alone[0], together[4:5])


@pytest.mark.usefixtures("tiles")
def test_a_packed_sequence_has_the_same_bits_alone():
    arguments = with_heads(heads(Draw(), q=[3, 1100, 20], layout="THD"), torch.Tensor.detach)
    with torch_threads(3):
        together = rounded(**arguments)
    alone = {**with_heads(arguments, lambda tensor: tensor[3:1103]), "cu_seqlens_q": [0, 1100]}
    assert_same_bits(rounded(**alone), together[3:1103])


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("precision", [16, 3])
@pytest.mark.parametrize("spoiler", [math.nan, math.inf])
def test_a_bad_query_spoils_its_own_row_alone(precision, spoiler):
    feeds = arguments_of("plain")
    (clean,) = run_node("Attention", feeds, precision=precision)
    feeds["query"][1, 0, 17, 3] = spoiler
    (result,) = run_node("Attention", feeds, precision=precision)
    assert result[1, 0, 17].isnan().all()
    result[1, 0, 17] = clean[1, 0, 17]
    assert_same_bits(result, clean)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_gradients_are_those_of_float32_and_leave_the_output_as_it_is(dropout_p, dtype):
    arguments = heads(Draw(dtype), dropout_p=dropout_p, seed=1)
    leaves = [arguments[name] for name in HEADS]
    result, exact = rounded(**arguments), ortops.torch.attention(**arguments)
    with torch.no_grad():
        assert_same_bits(rounded(**arguments), result.detach())
    grad = torch.randn_like(exact)
    ours, expected = (dict(zip(HEADS, torch.autograd.grad(y, leaves, grad), strict=True)) for y in (result, exact))
    assert_same_bits(ours, expected)


def test_it_compiles():
    arguments = arguments_of("causal groups")
    assert_same_bits(torch.compile(rounded, fullgraph=True, backend="aot_eager")(**arguments), rounded(**arguments))


def test_only_a_call_that_asks_for_it_needs_the_later_revision():
    with Recorder() as recorder:
        ortops.torch.attention(**arguments_of("padding"), precision="float32")
        rounded(**arguments_of("padding"))
    assert [attributes.get("precision") for _, _, attributes in recorder.calls] == [None, 16]


def test_an_unknown_precision_is_named():
    with pytest.raises(ValueError, match="precision: expected 'float32' or 'bfloat16', got 'int8'"):
        ortops.torch.attention(**arguments_of("plain"), precision="int8")
    with pytest.raises(Exception, match=r"Attention: precision: expected 1 \(float32\).*got 10"):
        run_node("Attention", arguments_of("plain"), precision=10)
