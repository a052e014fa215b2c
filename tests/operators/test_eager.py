"""An ordinary call goes around the dispatcher. It gives the same results, and whatever watches calls still sees it."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import ortops.torch
from ortops.torch._operator import OPERATORS
from tests.operators.cases import TYPICAL
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import Recorder

each_function = pytest.mark.parametrize("case", TYPICAL, ids=str)


@contextlib.contextmanager
def no_dispatcher():
    with contextlib.ExitStack() as stack:
        for operator in OPERATORS.values():
            stack.enter_context(mock.patch.object(operator, "op", side_effect=AssertionError("it was dispatched")))
        yield


@each_function
def test_both_routes_give_the_same_bits(case, dtype):
    trial = case.trial(dtype)
    with Recorder() as recorder:
        dispatched = trial.run()
    assert recorder.calls
    with no_dispatcher():
        assert_same_bits(trial.run(), dispatched)


@pytest.mark.parametrize("mask", [None, torch.bool, "float"])
@pytest.mark.parametrize("transposed", [(), (0,), (1, 2), (0, 1, 2)], ids=str)
def test_attentions_short_way_gives_the_same_bits_and_layouts(transposed, mask, dtype):
    def both_passes():
        torch.manual_seed(0)
        heads = [torch.randn(2, count, 5, 8, dtype=dtype) for count in (4, 2, 2)]
        heads = [h.transpose(1, 2).contiguous().transpose(1, 2) if i in transposed else h for i, h in enumerate(heads)]
        scores = torch.randn(5, 5, dtype=dtype)
        leaves = [tensor.requires_grad_() for tensor in (*heads, *[scores][: mask == "float"])]
        output = ortops.torch.attention(*heads, scores > 0 if mask == torch.bool else mask and scores, 0.2, scale=0.3)
        return output, *torch.autograd.grad(output, leaves, torch.randn(output.shape, dtype=dtype))

    with Recorder():
        general = both_passes()
    with no_dispatcher(), mock.patch("ortops.torch._attention._dense", side_effect=AssertionError("the general way")):
        short = both_passes()
    torch.testing.assert_close(short, general, atol=0, rtol=0, check_stride=True)


def test_the_operators_keep_the_schemas_that_saved_programs_call():
    assert len(OPERATORS["Attention"].op._schema.arguments) == 25


def test_both_routes_draw_the_same_seed():
    masks = []
    for route in (Recorder, no_dispatcher):
        torch.manual_seed(5)
        with route():
            masks.append(ortops.torch.dropout(torch.ones(500)))
    assert_same_bits(*masks)


def test_the_profiler_names_both_passes():
    scores = torch.randn(3, 5, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        ortops.torch.softmax_dropout(scores).sum().backward()
    assert {"ortops::softmax_dropout", "ortops::softmax_dropout_grad"} <= {event.name for event in profile.events()}


def test_a_function_mode_sees_the_operator():
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Watcher():
        ortops.torch.softmax_dropout(torch.randn(3, 5))
    assert OPERATORS["SoftmaxDropout"].op in seen


def test_a_subclass_with_its_own_dispatch_gets_the_call():
    first, second = torch.randn(3, 5), torch.randn(3, 5)
    both = ortops.torch.softmax_dropout(TwoTensor(first, second))
    torch.testing.assert_close((both.a, both.b), (first.softmax(-1), second.softmax(-1)))


def test_a_lazily_negated_tensor_is_read_as_negated():
    scores = torch.randn(3, 5, dtype=torch.complex64).conj().imag
    assert scores.is_neg()
    torch.testing.assert_close(ortops.torch.softmax_dropout(scores), scores.softmax(-1))


def test_inference_mode_records_nothing_even_with_gradients_enabled():
    scores = torch.randn(3, 5, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        assert not ortops.torch.softmax_dropout(scores).requires_grad


def test_inference_tensors_record_nothing_even_if_they_require_gradients():
    with torch.inference_mode():
        scores = torch.nn.Parameter(torch.randn(3, 5))
    assert ortops.torch.softmax_dropout(scores).requires_grad == scores.softmax(-1).requires_grad


@pytest.mark.parametrize("wrong", [{"window_left": 4.0}, {"sinks": [0.5]}], ids=lambda wrong: next(iter(wrong)))
def test_an_argument_of_the_wrong_type_is_named(wrong):
    heads = dict.fromkeys(("query", "key", "value"), torch.ones(1, 1, 2, 4))
    with pytest.raises((TypeError, RuntimeError), match=next(iter(wrong))):
        OPERATORS["Attention"](**heads, **wrong)
