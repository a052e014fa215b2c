"""The sizes that Ascend's libraries test at, and outputs large enough to bypass the cache."""

import math

import pytest
import torch

import ortops.torch
from ortops.torch import ascend
from tests.operators.case import Draw, Trial, check, evaluate, expectations, learned
from tests.operators.cases import activations, distributions, logits, sampling, scores
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import Sessions
from tests.support.philox import kept

large = pytest.mark.large
FLOAT_AND_HALF = pytest.mark.parametrize("kind", [torch.float32, torch.float16], ids=str)


def _through_both_front_ends(function, arguments, grad):
    results = evaluate(function, arguments, grad)
    with Sessions(threads=2):
        assert_same_bits(evaluate(function, arguments, grad), results)
    return results


def _check_batch_by_batch(name, arguments, grad, results):
    """The float64 formula of a whole batch would not fit in memory."""
    for index in range(len(grad)):
        part = {key: tensor[index : index + 1] for key, tensor in learned(arguments).items()}
        first = {"first": index * grad[0].numel()} if "seed" in arguments else {}
        expected = expectations(name, {**arguments, **part, **first}, grad[index : index + 1])
        check({key: result[index : index + 1] for key, result in results.items()}, expected)


def _detector(draw, b, q, c, h, levels, p):
    starts = torch.arange(levels) * 2400
    return sampling(draw, b, q, h, c, p, levels=[(60, 40)] * levels, reach=0.02, level_start_index=starts)


# As [B, Q, C, H, L, P].
@pytest.mark.parametrize(
    ("sizes", "kind"),
    [
        pytest.param((6, 9680, 32, 8, 1, 8), torch.float32, marks=large),
        pytest.param((6, 9680, 32, 8, 4, 4), torch.float32, marks=large),
        pytest.param((6, 9680, 32, 8, 4, 4), torch.float16, marks=large),
        pytest.param((6, 9680, 37, 4, 5, 3), torch.float32, marks=large),
        pytest.param((1, 27216, 16, 5, 3, 1), torch.float32),
        pytest.param((1, 1450, 64, 6, 1, 2), torch.float32),
        *(pytest.param((1, 1450, channels, 8, 8, 8), torch.float32, marks=large) for channels in (64, 128, 256)),
        pytest.param((1, 1450, 147, 7, 3, 21), torch.float32, marks=large),
        pytest.param((1, 1890, 32, 7, 4, 16), torch.float32, marks=large),
    ],
    ids=str,
)
def test_deformable_attention(sizes, kind):
    draw = Draw(kind)
    arguments, grad = _detector(draw, *sizes), draw.noise(*sizes[:2], sizes[2] * sizes[3]).to(kind)
    results = _through_both_front_ends(ortops.torch.deformable_attention, arguments, grad)
    _check_batch_by_batch("deformable_attention", arguments, grad, results)


@large
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_deformable_attention_of_nothing_finite(poison):
    arguments = _detector(Draw(), 6, 9680, 32, 8, 4, 4)
    for tensor in learned(arguments).values():
        tensor.detach().fill_(poison)
    results = _through_both_front_ends(ortops.torch.deformable_attention, arguments, torch.full((6, 9680, 256), poison))
    assert {name: int(result.count_nonzero()) for name, result in results.items()} == dict.fromkeys(results, 0)


@large
@pytest.mark.parametrize(("training", "p"), [(True, 0.1), (True, 0.0), (False, 0.1), (False, 0.0)])
def test_softmax_with_dropout(training, p):
    draw, shape = Draw(torch.float16), (96, 12, 384, 384)
    arguments = scores(draw, shape, mask=draw.normal(*shape), scale=64**-0.5, p=p, training=training, seed=2)
    grad = draw.noise(*shape[1:]).half().expand(shape)
    results = _through_both_front_ends(ortops.torch.softmax_dropout, arguments, grad)
    _check_batch_by_batch("softmax_dropout", arguments, grad, results)


@FLOAT_AND_HALF
@pytest.mark.parametrize(
    ("shape", "reduction"),
    [
        ((192, 8), "mean"),
        pytest.param((192, 50000), "mean", marks=large),
        pytest.param((112, 50000), "mean", marks=large),
        ((2, 2), "sum"),
        ((3, 5), "none"),
        ((2, 4, 3), "none"),
    ],
    ids=str,
)
def test_kl_div(shape, reduction, kind):
    draw = Draw(kind)
    # Targets near 1 and a large gradient, or float16 would leave nothing of a mean over millions.
    arguments = distributions(draw, shape, target=draw.leaf(draw.uniform(*shape)), reduction=reduction)
    trial = Trial("kl_div", arguments, torch.tensor(2.0**14, dtype=kind) if reduction == "mean" else None)
    check(_through_both_front_ends(trial.function, arguments, trial.grad), trial.expected)


@FLOAT_AND_HALF
@pytest.mark.parametrize("shape", [(1,), (32, 3, 3)], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_dropout(shape, seed, kind):
    trial = Trial("dropout", activations(Draw(kind), shape, seed=seed))
    check(_through_both_front_ends(trial.function, trial.arguments, trial.grad), trial.expected)


@pytest.mark.parametrize("module", [ortops.torch.Dropout, ascend.DropoutWithByteMask])
def test_a_backward_pass_for_one_input_runs_the_dropout_node(module):
    input, seen = torch.ones(32, 3, 3, requires_grad=True), []
    input.register_hook(seen.append)
    output = module()(input)
    torch.autograd.backward(output, torch.ones_like(output), inputs=input)
    assert len(seen) == 1
    assert_same_bits(seen[0], output.detach())


@pytest.mark.parametrize("function", [ortops.torch.kl_div, ortops.torch.kl_div_logits])
@pytest.mark.parametrize("rows", [1, 10**4])
def test_ten_million_terms_sum_to_float32_accuracy(function, rows, isa):
    """Equal terms all round the same way, which is the worst case for a running sum."""
    pair = [torch.tensor(numbers).repeat(rows, 10**7 // rows // 2) for numbers in ((-2.1, -0.1), (0.3, 0.1))]
    first, second = (tensor[0, :2].double() for tensor in pair)
    if function is ortops.torch.kl_div:
        exact = (second * (second.log() - first)).sum() * 10**7 / 2
    else:
        exact = (second.softmax(0) * (second.log_softmax(0) - first.log_softmax(0))).sum() * rows
    assert float(function(*pair, reduction="sum")) == pytest.approx(float(exact), rel=16 * 2**-23)


_STREAMED = (8191, 1025)  # just over 32 MiB, in rows that straddle cache lines


@pytest.mark.parametrize(
    ("name", "build", "options"),
    [
        ("softmax_dropout", scores, {}),
        ("softmax_dropout", scores, {"dim": 0}),
        ("kl_div", distributions, {"reduction": "none"}),
        ("kl_div_logits", logits, {"reduction": "none"}),
    ],
)
def test_outputs_that_bypass_the_cache(name, build, options, isa):
    """One line of the input, repeated, must give that line's results, repeated."""
    axis = options.get("dim", 1)
    line = Trial(name, build(Draw(), (1, 1025) if axis else (8191, 1), **options))
    repeated = {
        key: tensor.detach().expand(_STREAMED).requires_grad_() for key, tensor in learned(line.arguments).items()
    }
    for key, result in evaluate(line.function, {**line.arguments, **repeated}, line.grad.expand(_STREAMED)).items():
        for extreme in (torch.amin, torch.amax):
            line.expected[key].check(extreme(result, 1 - axis, keepdim=True), key)


@pytest.fixture(scope="module")
def streamed_bits():
    return kept(_STREAMED, 0.5, 1)


def test_dropout_that_bypasses_the_cache(streamed_bits, isa):
    output = ortops.torch.dropout(torch.ones(()).expand(_STREAMED), seed=1)
    assert torch.equal(output, 2.0 * streamed_bits)
