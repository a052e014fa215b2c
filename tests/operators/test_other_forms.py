"""What stands in for the kernels must compute the same: standard ONNX, and plain PyTorch."""

import pytest
import torch

from tests.operators.case import Trial, evaluate, in_float64, learned
from tests.operators.cases import CASES, TYPICAL
from tests.support.accuracy import DTYPES
from tests.support.front_ends import Bodies, Lowered, Recorder, plain_forms

# These forms have no tiles, so a case that only varies a size tells nothing new.
_SIZES = ("width", "channels", "unpacked", "queries", "points", "row", "terms", "sum-", "classes", "bands", "blocks")
_VARIED = [case for case in CASES if not case.label[0].isdigit() and not case.label.startswith(_SIZES)]
# Every case in float32; in the half types, every fifth.
_TRIALS = [
    pytest.param(case, dtype, id=f"{case}-{str(dtype)[6:]}")
    for index, case in enumerate(_VARIED)
    for dtype in (DTYPES if index % 5 == 0 or case in TYPICAL else DTYPES[:1])
]


def _without_drawn_bits(trial):
    """No standard form draws dropout bits."""
    if "seed" not in trial.arguments:
        return trial
    return type(trial)(trial.name, {k: v for k, v in trial.arguments.items() if k not in ("seed", "p", "dropout_p")})


@pytest.mark.parametrize("form", [Bodies, Lowered])
@pytest.mark.parametrize(
    ("case", "dtype"), [t for t in _TRIALS if t.values[0].function != "dropout" or "given-mask" in t.values[0].label]
)
def test_standard_onnx(case, dtype, form):
    trial = _without_drawn_bits(case.trial(dtype))
    expected = trial.expected["output"]
    with torch.no_grad(), form():
        expected.check(trial.function(**trial.arguments))


@pytest.mark.parametrize("form", [Bodies, Lowered])
def test_standard_onnx_keeps_large_equal_logits_equal(form):
    """Every key gives the same whole number in any order of summing, unless the query is rounded first."""
    product = 45045
    query = torch.tensor([[n for n in range(1, product + 1) if product % n == 0]], dtype=torch.float32)
    arguments = {"query": query, "key": torch.diag(product // query[0]), "value": torch.eye(query.numel())}
    with form():
        Trial("attention", arguments).check_forward()


@pytest.mark.parametrize(("case", "dtype"), _TRIALS)
def test_the_form_for_other_devices(case, dtype):
    with plain_forms():
        case.trial(dtype).check()


@pytest.mark.parametrize("case", _VARIED, ids=str)
def test_float64_has_float64_accuracy(case):
    trial = case.trial()
    for name, result in evaluate(trial.function, in_float64(trial.arguments), trial.grad).items():
        expected = trial.expected[name]
        assert result.dtype == torch.float64
        error = (result - expected.exact).masked_fill(torch.as_tensor(expected.exempt), 0)
        assert error.abs().max() <= expected.bound * 2**-20, name


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_meta_tensors_get_the_shapes_and_types(case, dtype):
    trial = case.trial(dtype)
    arguments = {
        name: value.detach().to("meta").requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor) and value.is_floating_point()
        else value
        for name, value in trial.arguments.items()
    }
    results = evaluate(trial.function, arguments, trial.grad.to("meta"))
    assert results.keys() == {"output", *learned(arguments)}
    for name, result in results.items():
        expected = trial.expected[name]
        assert (result.is_meta, result.shape, result.dtype) == (True, expected.exact.shape, expected.dtype)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_cpu_tensors_reach_the_kernels_both_ways(case, dtype):
    with Recorder() as recorder:
        case.trial(dtype).run()
    forward, backward = (name for name, _, _ in recorder.calls)
    assert backward == (forward if forward == "Dropout" else f"{forward}Grad")
