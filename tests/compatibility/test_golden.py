"""Models that earlier releases wrote must run for ever."""

import onnx
import pytest
import torch

import ortops
from ortops._operators import SIGNATURES
from tests.compatibility.add_golden import FOLDER, add_missing
from tests.operators.case import Draw, Trial
from tests.operators.examples import calls
from tests.support.accuracy import Expected, assert_same_bits, ulp
from tests.support.nodes import open_session, run_session

MODELS = {path.stem: onnx.load(path) for path in sorted(FOLDER.glob("*.onnx"))}
WITH_BODIES = [name for name, model in MODELS.items() if model.functions]


def _check(session):
    """The order of sums may change between releases and instruction sets; dropout's bits may not."""
    outputs = dict(zip((output.name for output in session.get_outputs()), run_session(session, {}), strict=True))
    computed = [name for name in outputs if not name.endswith(".expected")]
    assert computed
    for name in computed:
        stored = outputs[f"{name}.expected"]
        if not stored.is_floating_point() or not stored.numel():
            assert_same_bits(outputs[name], stored, name)
            continue
        largest = float(stored.abs().max())
        bound = 2 * ulp(largest, stored.dtype) + 32 * ulp(largest, torch.float32)
        Expected(stored.double(), stored.dtype, bound).check(outputs[name], name)


@pytest.mark.parametrize("name", MODELS)
def test_a_golden_model_gives_its_stored_outputs(name, isa):
    _check(open_session(MODELS[name]))


@pytest.mark.parametrize("name", WITH_BODIES)
def test_a_golden_model_with_a_body_runs_without_the_library_and_lowers(name):
    onnx.checker.check_model(MODELS[name])
    _check(open_session(MODELS[name], library=False))
    _check(open_session(ortops.lower(MODELS[name]), library=False))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in WITH_BODIES])
def test_gradients_and_drawn_dropout_do_not_load_without_the_library(name):
    with pytest.raises(Exception, match="not a registered function/op"):
        open_session(MODELS[name], library=False)


def test_every_operator_has_a_golden_model():
    operators = {node.op_type for model in MODELS.values() for node in model.graph.node if node.domain == "ortops"}
    assert operators == SIGNATURES.keys()


def test_the_calls_that_golden_models_are_made_from_are_accurate(dtype):
    for call in calls(Draw(dtype)).values():
        Trial(*call).check()


def test_adding_writes_what_is_missing_and_overwrites_nothing(tmp_path):
    existing = tmp_path / "r1-KLDiv-mean-float32.onnx"
    existing.write_bytes(b"earlier")
    add_missing(tmp_path)
    assert existing.read_bytes() == b"earlier"
    assert existing.stem in {path.stem for path in tmp_path.iterdir()} <= MODELS.keys(), "run add_golden"
    _check(open_session(onnx.load(next(tmp_path.glob("*-KLDiv-log-*")))))
