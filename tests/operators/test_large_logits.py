"""With large logits the rounding of one or two scores decides attention's error, so its bound has a term for them."""

import functools
from dataclasses import replace

import pytest
import torch

from tests.operators import formulas
from tests.operators.attention_cases import heads
from tests.operators.case import Draw, Trial, evaluate, in_float64

DRAWS = 40


def error(result, expected):
    return float((result.double() - expected.exact).abs().max())


@pytest.mark.parametrize("signs", ["mixed", "positive"])
@pytest.mark.parametrize(("queries", "width"), [(1, 24), (1, 512), (12, 512), (70, 128)])
def test_each_draw_keeps_the_bound_and_the_mean_error_is_that_of_the_plain_formula(queries, width, signs):
    ours = plain = 0
    for seed in range(DRAWS):
        arguments = heads(Draw(seed=seed), b=1, h=1, q=queries, k=200, d=width, gain=30)
        if signs == "positive":
            arguments |= {name: Draw().leaf(arguments[name].abs()) for name in ("query", "key")}
        trial, doubles = Trial("attention", arguments), in_float64(arguments)
        terms = evaluate(functools.partial(formulas.attention, terms=True), doubles, trial.grad.abs())
        score_terms = float((doubles["query"].abs() @ doubles["key"].abs().mT).max().detach()) * width**-0.5
        results = trial.run()
        for name, expected in trial.expected.items():
            room = torch.finfo(torch.float32).eps * score_terms * float(terms[name].max())
            replace(expected, bound=expected.bound + room).check(results[name], f"seed {seed}: {name}")
        ours += error(results["output"], trial.expected["output"])
        plain += error(trial.run(formulas.attention)["output"], trial.expected["output"])
    assert ours < 2 * plain
