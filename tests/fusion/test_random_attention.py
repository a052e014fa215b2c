"""Compares random attention with what `fuse` makes of it, also at sizes that its axis names rule out."""

import re
from collections import Counter

import numpy as np
import onnxruntime
import pytest

import ortops
from tests.fusion.random_attention import RandomAttention

RUNS = 12
# Sums near 3e4 round in steps of 2e-3.
TOLERANCE = 1e-2
NAMES_ITS_CAUSE = re.compile(r"ortops check: \w+|(Attention|SoftmaxDropout): .*: expected")


def _as_it_is(model, kind=onnxruntime.InferenceSession):
    """The optimiser and the reuse of buffers are off, because they do trust axis names."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False
    return kind(model.SerializeToString(), options)


def _compare(original, fused, feeds, breaks_sizes):
    try:
        (expected,) = original.run(None, feeds)
    except Exception:
        return "the original fails"
    try:
        (actual,) = fused.run(None, feeds)
    except Exception as error:
        if not breaks_sizes or not NAMES_ITS_CAUSE.search(str(error)):
            raise
        return "refused"
    assert actual.shape == expected.shape
    # A row that is all -inf gives NaN in the original, and zeros in our node.
    np.testing.assert_allclose(actual, np.where(np.isnan(expected), actual, expected), rtol=0, atol=TOLERANCE)
    return "equal at odd sizes" if breaks_sizes else "equal"


def outcomes_of(seed):
    attention = RandomAttention(seed)
    model, report = ortops.fuse(attention.model)
    outcomes = Counter([*report.counts, *(feature for fused in report.fused for feature in fused.absorbed)])
    original, fused = _as_it_is(attention.model), _as_it_is(model, ortops.InferenceSession)
    for run in range(RUNS):
        feeds = attention.feeds(breaks_sizes=run >= RUNS / 3)
        try:
            outcomes[_compare(original, fused, feeds, breaks_sizes=run >= RUNS / 3)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, {report}, { {name: array.shape for name, array in feeds.items()} }")
            raise
    return outcomes


@pytest.mark.parametrize(
    "seeds", [pytest.param(range(60), id="few"), pytest.param(range(60, 2000), id="many", marks=pytest.mark.large)]
)
def test_a_run_gives_the_original_answer_or_names_the_cause(seeds):
    outcomes = sum(map(outcomes_of, seeds), Counter())
    assert outcomes["Attention"] > 0.9 * len(seeds)
    assert min(outcomes[feature] for feature in ("causal", "window", "padding", "sinks")) > 0
    assert outcomes["equal at odd sizes"] > 10 * outcomes["refused"] > 0
