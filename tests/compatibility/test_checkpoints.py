"""Checkpoints that earlier releases wrote must resume for ever."""

import numpy as np
import pytest

import ortops
from ortops._training.layout import FORMAT
from tests.compatibility.add_checkpoint import FOLDER, STEPS


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_checkpoint_of_each_format_goes_on_as_it_did(version):
    trainer, stored = ortops.Trainer(FOLDER / f"format-{version}.onnx"), dict(np.load(FOLDER / f"format-{version}.npz"))
    x, losses = stored.pop("x"), stored.pop("losses")
    assert trainer.steps == STEPS
    np.testing.assert_equal(trainer.state_dict(), stored)
    # These depend on the optimizer's state and on the dropout seed too.
    np.testing.assert_allclose([trainer.step({"x": x}) for _ in losses], losses, rtol=1e-4)
