"""The operators among the rest of PyTorch: autograd, the compiler, autocast and checkpointing."""

import itertools

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ortops.torch
from ortops.torch._operator import OPERATORS
from tests.operators.attention_cases import heads
from tests.operators.case import Draw, Trial, evaluate, in_float64, learned
from tests.operators.cases import BY_NAME, TYPICAL, activations, distributions, logits, sampling, scores
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import Recorder

each_function = pytest.mark.parametrize("case", TYPICAL, ids=str)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def _opcheck(name, tensors, attributes):
    signature = OPERATORS[name].signature
    inputs = [tensors.get(field) for field in signature.inputs]
    if name.endswith("Grad"):
        inputs = [None if tensor is None else tensor.detach() for tensor in inputs]
    assert set(torch.library.opcheck(OPERATORS[name].op, (*inputs, *attributes.values())).values()) == {"SUCCESS"}


@each_function
def test_opcheck(case):
    with Recorder() as recorder:
        case.trial(torch.bfloat16 if "packed" in case.label else torch.float32).run()
    for call in recorder.calls:
        _opcheck(*call)


def test_opcheck_of_the_mask():
    _opcheck("DropoutMask", {"shape": torch.tensor([3, 7]), "seed": torch.tensor(1)}, {"dropout_p": 0.5, "offset": 1})


_COMPILED = [*TYPICAL, *(BY_NAME[name] for name in ("attention-rank-5", "deformable_attention-listed-shapes"))]


@pytest.mark.parametrize("case", _COMPILED, ids=str)
def test_compiling_changes_no_bit(case, compiler):
    trial = case.trial()
    assert_same_bits(trial.run(compiler(trial.function)), trial.run())


_BY_LENGTH = {
    "attention": lambda draw, n: heads(draw, q=n, k=n + 3, is_causal=True, dropout_p=0.1, seed=4),
    "deformable_attention": lambda draw, n: sampling(draw, q=n, spare=n, level_start_index=torch.tensor([0, 30])),
    "softmax_dropout": lambda draw, n: scores(draw, (3, n), mask=draw.visible(n), scale=0.5),
    "dropout": lambda draw, n: activations(draw, (n, 3), seed=4),
    "kl_div": lambda draw, n: distributions(draw, (n, 9), reduction="none"),
    "kl_div_logits": lambda draw, n: logits(draw, (n, n + 1), temperature=2.0),
}


@pytest.mark.parametrize("name", _BY_LENGTH)
def test_one_compiled_graph_serves_every_length(name, compiler):
    compiled = compiler(getattr(ortops.torch, name), dynamic=True)
    for length, stance in ((23, "default"), (37, "fail_on_recompile")):
        trial = Trial(name, _BY_LENGTH[name](Draw(), length))
        with torch.compiler.set_stance(stance):
            assert_same_bits(trial.run(compiled), trial.run())


def test_the_mask_compiles(compiler):
    assert_same_bits(compiler(ortops.torch.dropout_mask)((3, 7), 0.5, 2), ortops.torch.dropout_mask((3, 7), 0.5, 2))


def test_compiled_dropout_is_fresh_for_each_call_and_run(compiler):
    compiled = compiler(lambda x: (ortops.torch.dropout(x), ortops.torch.dropout(x)))
    input = torch.ones(500, requires_grad=True)
    outputs = [*compiled(input), *compiled(input)]
    assert not any(torch.equal(one, other) for one, other in itertools.combinations(outputs, 2))
    assert_same_bits(torch.autograd.grad(outputs[1].sum(), input)[0], outputs[1].detach())


def test_inductor(compiler):
    def loss(x, teacher):
        query = (2 * x).transpose(1, 2)
        mixed = ortops.torch.attention(query, query, query, dropout_p=0.1, is_causal=True, seed=1)
        weights = ortops.torch.softmax_dropout(ortops.torch.dropout(mixed, seed=2), dim=1)
        return ortops.torch.kl_div_logits(weights, teacher)

    arguments = {"x": Draw().normal(2, 9, 3, 8), "teacher": Draw(seed=1).noise(2, 3, 9, 8)}
    results = [evaluate(form, arguments, torch.ones(())) for form in (compiler(loss, backend="inductor"), loss)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
class TestAutocast:
    def test_attention_casts_as_pytorch_does(self, half):
        arguments = heads(Draw(), attn_mask=Draw(seed=1).normal(70, 70))
        arguments["key"] = arguments["key"].to(half)
        cast = Trial("attention", {name: Draw(half).leaf(tensor) for name, tensor in arguments.items()})
        with torch.autocast("cpu", half):
            assert functional.scaled_dot_product_attention(**arguments).dtype == half
            results = evaluate(ortops.torch.attention, arguments, cast.grad)
        assert_same_bits({name: result.to(half) for name, result in results.items()}, cast.run())
        assert results["query"].dtype == torch.float32

    @pytest.mark.parametrize("name", ["kl_div-batchmean", "kl_div_logits-none-at-4"])
    def test_losses_are_float32(self, name, half):
        trial = BY_NAME[name].trial(half)
        wide = {key: tensor.float() for key, tensor in learned(trial.arguments).items()}
        with torch.autocast("cpu", half):
            loss = trial.function(**trial.arguments)
        assert_same_bits(loss, trial.function(**{**trial.arguments, **wide}))

    @pytest.mark.parametrize("name", ["deformable_attention-ragged", "softmax_dropout-everything", "dropout-p-0.1"])
    def test_the_others_keep_their_type(self, name, half, dtype):
        trial = BY_NAME[name].trial(dtype)
        with torch.autocast("cpu", half):
            results = trial.run()
        assert_same_bits(results, trial.run())

    @each_function
    def test_float64_is_left_alone(self, case, half):
        trial = case.trial()
        with torch.autocast("cpu", half):
            output = trial.function(**in_float64(trial.arguments))
        assert_same_bits(output, trial.function(**in_float64(trial.arguments)))


@pytest.mark.parametrize("function", [ortops.torch.kl_div, ortops.torch.kl_div_logits])
@pytest.mark.parametrize(
    "types", list(itertools.permutations([torch.half, torch.bfloat16, torch.float, torch.double], 2))
)
def test_the_losses_promote_mixed_types(function, types):
    pair = [Draw(kind).leaf(Draw(seed=seed).uniform(3, 9)) for seed, kind in enumerate(types)]
    loss = function(*pair)
    assert_same_bits(loss, function(*(tensor.to(torch.promote_types(*types)) for tensor in pair)))
    assert tuple(grad.dtype for grad in torch.autograd.grad(loss, pair)) == types


@each_function
def test_inference_mode_changes_no_bit(case, dtype):
    trial = case.trial(dtype)
    with torch.inference_mode():
        arguments = {name: v.clone() if isinstance(v, torch.Tensor) else v for name, v in trial.arguments.items()}
        output = trial.function(**arguments)
    assert_same_bits(output, trial.run()["output"])


@each_function
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_forward_with_its_dropout(case, reentrant):
    trial = case.trial()
    fixed = {name: value for name, value in trial.arguments.items() if name != "seed"}
    names = list(learned(fixed))

    def function(*tensors):
        return trial.function(**{**fixed, **dict(zip(names, tensors, strict=True))})

    def gradients(form):
        torch.manual_seed(0)
        leaves = {name: Draw().leaf(fixed[name]) for name in names}
        form(*leaves.values()).backward(trial.grad)
        return {name: leaf.grad for name, leaf in leaves.items()}

    assert_same_bits(gradients(lambda *t: checkpoint(function, *t, use_reentrant=reentrant)), gradients(function))


@each_function
def test_double_backward_is_right_or_refused(case):
    trial = case.trial()

    def second_derivative(arguments, grad):
        input = next(iter(learned(arguments).values()))
        (first,) = torch.autograd.grad(trial.function(**arguments), input, grad, create_graph=True)
        return torch.autograd.grad(first.square().sum(), grad)[0]

    exact = second_derivative(in_float64(trial.arguments), Draw(torch.float64).leaf(trial.grad))
    if case.function == "dropout":
        torch.testing.assert_close(second_derivative(trial.arguments, Draw().leaf(trial.grad)), exact.float())
    else:
        with pytest.raises(RuntimeError, match="double backward is not supported"):
            second_derivative(trial.arguments, Draw().leaf(trial.grad))


@each_function
def test_float64_has_right_second_derivatives(case):
    arguments = in_float64(case.trial().arguments)
    inputs = learned(arguments)

    def function(*tensors):
        return case.trial().function(**{**arguments, **dict(zip(inputs, tensors, strict=True))})

    torch.manual_seed(0)
    assert torch.autograd.gradgradcheck(function, tuple(inputs.values()), eps=1e-8, fast_mode=True)


@each_function
def test_forward_mode_is_refused(case):
    """A tangent that is silently dropped would read as a derivative of zero."""
    trial = case.trial()
    name, input = next(iter(learned(trial.arguments).items()))
    frozen = {
        key: value.detach() if isinstance(value, torch.Tensor) else value for key, value in trial.arguments.items()
    }
    with pytest.raises(NotImplementedError, match="forward"):
        torch.func.jvp(lambda x: trial.function(**{**frozen, name: x}), (input.detach(),), (torch.ones_like(input),))


_ALONE = [*TYPICAL, BY_NAME["attention-bands-bias"], BY_NAME["deformable_attention-discrete-many-queries"]]


@pytest.mark.parametrize("case", [case for case in _ALONE if case.function != "dropout"], ids=str)
def test_only_the_gradients_that_are_needed_are_computed(case, dtype):
    trial = case.trial(dtype)
    everything = trial.run()
    for name in learned(trial.arguments):
        frozen = {key: tensor.detach() for key, tensor in learned(trial.arguments).items() if key != name}
        with Recorder() as recorder:
            results = evaluate(trial.function, {**trial.arguments, **frozen}, trial.grad)
        assert_same_bits(results[name], everything[name], name)
        assert recorder.calls[-1][2]["wanted"].bit_count() == 1


def test_attention_keeps_no_statistics_when_nothing_trains():
    with torch.no_grad(), Recorder() as recorder:
        ortops.torch.attention(**heads(Draw()))
    assert [attributes["wanted"] for _, _, attributes in recorder.calls] == [0b1]


def test_alibi_slopes_get_no_gradient():
    arguments = heads(Draw(), alibi_slopes=torch.ones(2, requires_grad=True))
    ortops.torch.attention(**arguments).sum().backward()
    assert arguments["alibi_slopes"].grad is None
    assert arguments["query"].grad is not None


@pytest.mark.parametrize("name", ["attention-64x65", "kl_div-none", "deformable_attention-listed-shapes"])
def test_a_default_device_and_type_do_not_reach_the_kernels(name):
    trial = BY_NAME[name].trial()
    usual = trial.run()
    try:
        torch.set_default_dtype(torch.float64)
        with torch.device("meta"):
            results = trial.run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(results, usual)
