"""Every case, forward and backward, in every type and on every instruction set."""

import pytest

from tests.operators.cases import CASES
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import INSTRUCTION_SETS, Sessions, instruction_set, torch_threads


@pytest.mark.parametrize("case", CASES, ids=str)
def test_accurate_and_the_same_from_any_threads_and_front_end(case, dtype):
    trial = case.trial(dtype)
    for name in INSTRUCTION_SETS:
        with instruction_set(name):
            with torch_threads(1):
                results = trial.run()
                for key, expected in trial.expected.items():
                    expected.check(results[key], f"{name}: {key}")
            for threads in (2, 5):
                with torch_threads(threads):
                    assert_same_bits(trial.run(), results, f"{name}, {threads} threads")
            with torch_threads(1), Sessions(threads=2):
                assert_same_bits(trial.run(), results, f"{name}, ONNX Runtime")
