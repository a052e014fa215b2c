"""Empty, strided, expanded and offset tensors."""

import math

import pytest
import torch

import ortops.torch
from tests.operators.attention_cases import heads
from tests.operators.case import Draw, Trial, evaluate, learned
from tests.operators.cases import BY_NAME, REDUCTIONS, TYPICAL, activations, distributions, logits, sampling, scores
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import FRONT_ENDS, Bodies, Lowered, plain_forms


def _padded(tensor, shape):
    """Memory around a view. Reading any of it spoils the result, or fails a check."""
    return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 77)


def _reversed_axes(tensor):
    axes = list(range(tensor.dim()))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


def _swapped_middle(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2) if tensor.dim() > 2 else tensor


def _every_other(tensor):
    return _padded(tensor, (*tensor.shape, 2))[..., 1].copy_(tensor)


def _unaligned(tensor):
    return _padded(tensor, (tensor.numel() + 2,))[1:-1].view(tensor.shape).copy_(tensor)


def _interior(tensor):
    return _padded(tensor, [size + 2 for size in tensor.shape])[(slice(1, -1),) * tensor.dim()].copy_(tensor)


def _expanded(axis):
    def view(tensor):
        steers = not tensor.is_floating_point() and tensor.dtype != torch.bool
        return tensor if steers or tensor.dim() < 2 else tensor.narrow(axis, 0, 1).expand_as(tensor)

    return view


VIEWS = {
    "reversed-axes": _reversed_axes,
    "swapped-middle": _swapped_middle,
    "every-other": _every_other,
    "unaligned": _unaligned,
    "interior": _interior,
    **{f"expanded-{axis}": _expanded(axis) for axis in (0, 1, -2, -1)},
}
_MORE = [
    "attention-BSHD",
    "attention-decode-wide",
    "attention-decode-width-20",
    "attention-few-keys-4",
    "attention-bool-[2, 3, 70, 90]",
    "attention-float-[2, 3, 70, 90]",
    "deformable_attention-many-queries",
    "deformable_attention-discrete-starts",
    "softmax_dropout-dim-1",
    "softmax_dropout-bool-[2, 3, 5, 37]",
    "dropout-given-mask-1025",
    "kl_div-[4, 1, 9]-with-[1, 5, 9]-none",
]


def viewed(arguments, view):
    return {
        name: view(value.detach()).requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize("case", [*TYPICAL, *(BY_NAME[name] for name in _MORE)], ids=str)
def test_strides_change_no_bit(case, dtype, isa):
    trial = case.trial(dtype)
    for label, view in VIEWS.items():
        strided, grad = viewed(trial.arguments, view), view(trial.grad)
        dense = evaluate(trial.function, viewed(strided, torch.Tensor.contiguous), grad.contiguous())
        assert_same_bits(evaluate(trial.function, strided, grad), dense, label)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_a_lazily_negated_tensor_counts_by_its_values(case):
    trial = case.trial()
    name, tensor = next(iter(learned(trial.arguments).items()))
    negated = torch.complex(tensor, -tensor).conj().imag
    assert negated.is_neg()
    assert_same_bits(trial.function(**{**trial.arguments, name: negated}), trial.function(**trial.arguments))


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_inputs_are_left_unchanged(case, dtype):
    trial = case.trial(dtype)
    tensors = {"grad": trial.grad, **{k: v for k, v in trial.arguments.items() if isinstance(v, torch.Tensor)}}
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    trial.run()
    assert_same_bits(tensors, before)


def test_merging_the_heads_of_projected_inputs_copies_nothing():
    query = Draw().normal(2, 9, 4, 8).transpose(1, 2)
    assert ortops.torch.attention(query, query, query).transpose(1, 2).is_contiguous()


def _sunk(draw, **sizes):
    arguments = heads(draw, **{"q": 5, "k": 7, **sizes})
    mask = draw.normal(arguments["query"].shape[2], arguments["key"].shape[2])
    return {**arguments, "attn_mask": mask, "sinks": draw.normal(arguments["query"].shape[1])}


_EMPTY = [
    *(("attention", build, {axis: 0}) for axis in ("b", "h", "q", "k", "d", "dv") for build in (heads, _sunk)),
    ("attention", heads, {"d": 0, "dv": 4}),
    ("attention", heads, {"q": [0, 0], "k": [3, 0], "layout": "THD"}),
    ("attention", heads, {"q": [2, 3], "k": [0, 0], "layout": "THD"}),
    *(("deformable_attention", sampling, {axis: 0}) for axis in ("b", "q", "h", "c", "p")),
    *(("softmax_dropout", scores, {"shape": s, "dim": d}) for s in ((0, 3), (3, 0)) for d in (0, 1)),
    ("softmax_dropout", lambda draw: scores(draw, (0, 3), mask=draw.normal(3)), {}),
    *(
        (function, build, {"shape": shape, "other": other, "reduction": reduction})
        for function, build in (("kl_div", distributions), ("kl_div_logits", logits))
        for shape, other in (((0, 3), None), ((3, 0), None), ((0, 3), (3,)))
        for reduction in REDUCTIONS
    ),
]
_IDS = [
    f"{function}-{build.__name__}-{'-'.join(f'{k}={v}' for k, v in row.items())}" for function, build, row in _EMPTY
]


@pytest.mark.parametrize("form", [*FRONT_ENDS.values(), plain_forms])
@pytest.mark.parametrize(("function", "build", "row"), _EMPTY, ids=_IDS)
def test_empty_tensors_give_what_the_formula_gives(function, build, row, form):
    trial = Trial(function, build(Draw(), **row))
    with form():
        trial.check()


@pytest.mark.parametrize("form", [Bodies, Lowered])
@pytest.mark.parametrize(("function", "build", "row"), _EMPTY, ids=_IDS)
def test_empty_tensors_without_the_library(function, build, row, form):
    trial = Trial(function, build(Draw(), **row))
    with form():
        trial.check_forward()


@pytest.mark.parametrize("shape", [(0,), (3, 0, 2)])
def test_empty_dropout(shape, front_end):
    with front_end():
        Trial("dropout", activations(Draw(), shape, seed=1)).check()
        assert ortops.torch.dropout_mask(shape, 0.5, 1).shape == (0,)
