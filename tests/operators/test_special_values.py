"""Hidden rows, the lowest number, NaN, infinity and subnormals."""

import math

import pytest
import torch

import ortops.torch
from tests.operators import formulas
from tests.operators.attention_cases import heads, padding
from tests.operators.case import Draw, Trial, learned
from tests.operators.cases import TYPICAL, distributions, logits, sampling, scores
from tests.support.accuracy import Expected, assert_same_bits
from tests.support.front_ends import plain_forms, torch_threads
from tests.support.philox import kept


@pytest.fixture(params=["kernel", "plain"])
def form(request):
    """The rules hold on devices without a kernel too."""
    if request.param == "kernel":
        yield
    else:
        with plain_forms():
            yield


def _put(tensor, at, value):
    tensor.detach()[at] = value


def _is_zero(tensor):
    return bool((tensor == 0).all())


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "dropout_p": 0.2, "seed": 1}], ids=["bare", "capped"])
def test_a_hidden_row_of_attention_gives_zeros_and_zero_gradients(kind, options, dtype, isa, form):
    draw = Draw(dtype)
    visible = draw.visible(70, 130)
    visible[[0, 63, 64, 69]] = False
    visible[:, 77] = False
    mask = visible if kind == "bool" else draw.bias(visible)
    results = Trial("attention", heads(draw, k=130, attn_mask=mask, **options)).run()
    assert all(result.isfinite().all() for result in results.values())
    for name in results.keys() - {"key", "value"}:
        assert _is_zero(results[name][..., [0, 63, 64, 69], :]), name
    assert _is_zero(results["key"][:, :, 77])
    assert _is_zero(results["value"][:, :, 77])


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_hidden_row_of_softmax_gives_zeros_and_zero_gradients(kind, dim, dtype, isa, form):
    draw = Draw(dtype)
    visible = draw.visible(20, 37).index_fill(1 - dim, torch.tensor(5), False)
    mask = visible if kind == "bool" else draw.bias(visible)
    for result in Trial("softmax_dropout", scores(draw, (20, 37), mask=mask, dim=dim)).run().values():
        assert _is_zero(result.select(1 - dim, 5))
        assert result.isfinite().all()


@pytest.mark.parametrize(("queries", "keys"), [(70, 130), (1, 1100)])
@pytest.mark.parametrize("mask_type", [None, torch.float32], ids=["own", "float32"])
def test_a_row_of_the_lowest_number_gives_the_float32_formula(queries, keys, mask_type, dtype, isa):
    lowest = torch.finfo(mask_type or dtype).min
    mask = torch.where(padding(keys, 0, 50), 0, lowest).to(mask_type or dtype)
    trial = Trial("attention", heads(Draw(dtype), q=queries, k=keys, attn_mask=mask))
    wide = {name: tensor.detach().float().requires_grad_() for name, tensor in learned(trial.arguments).items()}
    in_float32 = Trial("attention", {**wide, "attn_mask": mask.float()}, trial.grad).run(formulas.attention)
    results = trial.run()
    # Beside float16's lowest, a float32 score keeps only steps of 2^-8, and a tie may fall either way.
    share = 2**-8 if lowest > -1e5 else 2**-18
    for name, result in results.items():
        exact = in_float32[name].double()
        Expected(exact, dtype, (share + torch.finfo(dtype).eps) * float(exact.abs().max())).check(result, name)
    if lowest < -1e38:
        mean = wide["value"][0].mean(1, keepdim=True).expand(-1, queries, -1)
        torch.testing.assert_close(results["output"][0], mean.to(dtype))


def test_a_softmax_row_of_the_lowest_float32_is_uniform(dtype, isa):
    mask = torch.full((), torch.finfo(torch.float32).min)
    assert (ortops.torch.softmax_dropout(Draw(dtype).normal(3, 32), mask) == 1 / 32).all()


def _attention(**options):
    return lambda draw: heads(draw, **{"k": 200, "attn_mask": draw.normal(70, 200), "sinks": draw.normal(2), **options})


def _faint(draw):
    return heads(draw, k=200, attn_mask=draw.bias(padding(200, 60, 60), -1e4))


_NAN_PLACES = {
    "query": ("attention", _attention(), "query", (1, 0, 66, 3)),
    "query-capped": ("attention", _attention(softcap=5.0), "query", (1, 0, 66, 3)),
    "first-key": ("attention", _attention(), "key", (0, 1, 0, 0)),
    "last-key": ("attention", _attention(), "key", (0, 1, 199, 15)),
    "key-of-a-split": ("attention", _attention(q=2, k=2100, attn_mask=None), "key", (1, 1, 1500, 2)),
    "value": ("attention", _attention(), "value", (1, 1, 130, 7)),
    "bias": ("attention", _attention(), "attn_mask", (5, 140)),
    "sink": ("attention", _attention(), "sinks", (1,)),
    "key-under-a-faint-mask": ("attention", _faint, "key", (0, 1, 150, 0)),
    "in-a-faint-mask": ("attention", _faint, "attn_mask", (1, 0, 0, 150)),
    "sampled-value": ("deformable_attention", sampling, "value", (1, 14, 0, 3)),
    "weight": ("deformable_attention", lambda draw: sampling(draw, reach=0), "attention_weights", (1, 4, 0, 1, 2)),
    "score": ("softmax_dropout", scores, "scores", (1, 2, 3, 36)),
    "score-of-a-column": ("softmax_dropout", lambda draw: scores(draw, dim=1), "scores", (1, 0, 3, 20)),
    "softmax-mask": ("softmax_dropout", lambda draw: scores(draw, mask=draw.normal(5, 37)), "mask", (2, 0)),
    **{
        f"{name}-{reduction}": (function, lambda draw, b=build, r=reduction: b(draw, reduction=r), name, (2, 36))
        for function, build, names in (
            ("kl_div", distributions, ("input", "target")),
            ("kl_div_logits", logits, ("student", "teacher")),
        )
        for name in names
        for reduction in ("none", "sum")
    },
    "log-target": ("kl_div", lambda draw: distributions(draw, log_target=True, reduction="none"), "target", (2, 3)),
}


@pytest.mark.parametrize("place", _NAN_PLACES)
def test_a_nan_comes_out_where_the_formula_takes_it(place, dtype, isa):
    function, build, name, at = _NAN_PLACES[place]
    arguments = build(Draw(dtype))
    _put(arguments[name], at, math.nan)
    trial = Trial(function, arguments)
    assert trial.expected["output"].exact.isnan().any()
    trial.check_forward()
    for key, result in trial.run().items():
        assert result.isnan().any() == trial.expected[key].exact.isnan().any(), key


def test_a_nan_stays_in_its_packed_sequence(dtype, isa):
    arguments = heads(Draw(dtype), q=[5, 70, 3], layout="THD")
    for name in ("key", "value"):
        _put(arguments[name], slice(5, 75), math.nan)
    for result in Trial("attention", arguments).run().values():
        assert result.isnan().flatten(1).any(1).tolist() == [False] * 5 + [True] * 70 + [False] * 3


def points_that_do_not_count(poison, mode, queries, dtype):
    arguments = sampling(Draw(dtype), q=queries, c=19, levels=((8, 4), (2, 16)), mode=mode)
    # -1/8 and 9/8 put a point exactly one pixel outside an axis of 4, and further outside a longer one.
    strays = [math.nan, math.inf, -math.inf, *((-1 / 8, 9 / 8, 6e4) if mode == "bilinear" else ())]
    locations = arguments["sampling_locations"].detach().view(-1, 2)
    locations[:, 0] = torch.tensor(strays).repeat(len(locations))[: len(locations)]
    locations[1::7] = torch.tensor([0.5, math.nan], dtype=dtype)
    _put(arguments["value"], ..., poison)
    _put(arguments["attention_weights"], ..., poison)
    return Trial("deformable_attention", arguments, torch.full((2, queries, 38), poison))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("mode", ["bilinear", "discrete"])
@pytest.mark.parametrize("queries", [2, 60], ids=["in-place", "packed"])
def test_a_point_that_does_not_count_adds_exactly_zero(poison, mode, queries, dtype, isa, form):
    for name, result in points_that_do_not_count(poison, mode, queries, dtype).run().items():
        assert _is_zero(result), name


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_dropped_elements_are_zero_whatever_they_held(poison, dtype, isa, form):
    input = torch.full((999,), poison, dtype=dtype, requires_grad=True)
    expected = torch.where(kept([999], 0.5, 3), input.detach(), 0)
    for result in Trial("dropout", {"input": input, "seed": 3}, input.detach()).run().values():
        assert_same_bits(result, expected)
    assert _is_zero(ortops.torch.dropout(input, 1.0))


@pytest.mark.parametrize("log_target", [False, True])
def test_an_impossible_target_gives_a_term_and_gradients_of_zero(log_target, dtype, isa, form):
    draw = Draw(dtype)
    input, target = torch.tensor([-math.inf, -2.0, 0.0]), torch.full((3,), -math.inf if log_target else 0.0)
    arguments = {"input": draw.leaf(input), "target": draw.leaf(target), "log_target": log_target}
    assert all(map(_is_zero, Trial("kl_div", arguments).run().values()))


def test_an_impossible_input_costs_infinity_and_a_negative_target_is_nan(dtype, isa, form):
    input, target = torch.tensor([[-math.inf, -1], [0.5, -0.5]], dtype=dtype)
    assert_same_bits(ortops.torch.kl_div(input, target, reduction="none"), input.new_tensor([math.inf, math.nan]))
    assert ortops.torch.kl_div_logits(input, target) == math.inf


def test_the_logarithm_of_a_target_is_right_at_every_magnitude(isa):
    target = torch.cat([torch.logspace(-30, 30, 50_001), torch.linspace(0.5, 2, 50_001), torch.tensor([math.inf])])
    terms = ortops.torch.kl_div(torch.zeros_like(target), target, reduction="none")
    exact = target.double() * target.double().log()
    torch.testing.assert_close(terms.double(), exact, rtol=2.5 * torch.finfo(torch.float32).eps, atol=0)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_subnormals_among_the_inputs_do_no_harm(case, dtype, isa):
    arguments = case.arguments(Draw(dtype))
    first = next(iter(learned(arguments).values())).detach().view(-1)
    first[::3] = torch.finfo(dtype).smallest_normal / 4
    Trial(case.function, arguments).check()


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_the_flush_to_zero_setting_is_left_alone_and_changes_nothing(case, flush, front_end):
    trial = case.trial()
    subnormals = torch.full((2**17,), 1e-40)
    with torch_threads(2):
        usual = trial.run()
        try:
            assert torch.set_flush_denormal(flush)
            before = (subnormals * 2).view(torch.int32)  # on both threads
            with front_end():
                results = trial.run()
            after = (subnormals * 2).view(torch.int32)
        finally:
            torch.set_flush_denormal(False)
    assert (before[0] == 0) == flush
    assert torch.equal(after, before)
    assert_same_bits(results, usual)
