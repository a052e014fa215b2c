"""Clipping, accumulation and evaluation, and `transformers` models as they are."""

import copy
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortops
from ortops.export import gradients, training_step
from tests.compatibility.add_checkpoint import FOLDER
from tests.export.test_examples import EXAMPLES, run
from tests.training import models
from tests.training.models import Loss, arrays_of, assert_same_weights, feeds_of

MODELS = {
    "bert": (models.sentence_classifier, models.labelled_sentences),
    "vit": (models.image_classifier, models.labelled_images),
}


@pytest.mark.parametrize("kind", ["bert", pytest.param("vit", marks=pytest.mark.large)])
def test_fifty_steps_with_clipping_and_accumulation(kind, tmp_path):
    model, batch_of = MODELS[kind][0]().eval(), MODELS[kind][1]
    # With a tiny `eps`, Adam would blow up the rounding noise that is the whole gradient of a key's bias.
    optimizer, example = torch.optim.AdamW(model.parameters(), lr=0.002, eps=1e-4), batch_of()
    axes = {name: {0: "batch", 1: "tokens"} if item.dim() == 2 else {0: "batch"} for name, item in example.items()}
    options = {"optimizer": optimizer, "max_grad_norm": 2.0, "accumulate": 3}
    training_step(model, (), tmp_path / "step.onnx", kwargs=example, dynamic_shapes=axes, **options)
    trainer, norms = ortops.Trainer(tmp_path / "step.onnx"), []
    for step in range(50):
        optimizer.zero_grad()
        for batch in map(batch_of, (1, 2, 5)):
            assert trainer.steps == step
            loss = model(**batch).loss
            (loss / 3).backward()
            assert trainer.step(arrays_of(batch)) == pytest.approx(loss.item(), rel=1e-4)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 2.0))
        optimizer.step()
    assert min(norms) < 2.0 < max(norms) and trainer.steps == 50
    assert_same_weights(trainer, model)
    assert trainer.evaluate(arrays_of(example)) == pytest.approx(model(**example).loss.item(), rel=1e-4)


@pytest.mark.large
def test_the_example_lowers_the_loss_and_int8_keeps_the_accuracy(tmp_path):
    printed = run(EXAMPLES / "fine_tune.py", tmp_path).stdout
    first, last = map(float, re.search(r"Loss.*: (\S+) -> (\S+)", printed).groups())
    untrained, trained, int8 = map(float, re.findall(r"(\S+)% right", printed))
    assert last < first / 2 and untrained < 80 < trained and abs(int8 - trained) < 3


@pytest.fixture(scope="module")
def accumulating(tmp_path_factory):
    """Its two modes differ, and each batch changes its running statistics."""
    torch.manual_seed(0)
    model, path = models.classifier(nn.BatchNorm1d(8), nn.Dropout(0.3)), tmp_path_factory.mktemp("step") / "step.onnx"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    training_step(model, models.labelled(), path, optimizer=optimizer, max_grad_norm=0.5, accumulate=3)
    assert all(module.training for module in model.modules())
    return path, model


def test_a_checkpoint_between_updates_resumes_exactly(accumulating, tmp_path):
    steady, stopped = ortops.Trainer(accumulating[0]), ortops.Trainer(accumulating[0])
    for count in range(1, 8):
        batch, before = feeds_of(models.labelled()), steady.state_dict()
        assert stopped.step(batch) == steady.step(batch)
        stopped.save(tmp_path / "checkpoint.onnx")
        stopped = ortops.Trainer(tmp_path / "checkpoint.onnx")
        assert stopped.steps == steady.steps == count // 3
        changed = {name for name, array in steady.state_dict().items() if not np.array_equal(array, before[name])}
        assert "net.1.running_mean" in changed and ("net.0.weight" in changed) == (count % 3 == 0)
    np.testing.assert_equal(stopped.state_dict(), steady.state_dict())


def test_the_batches_of_one_update_have_other_masks(accumulating):
    trainer, batch = ortops.Trainer(accumulating[0]), feeds_of(models.labelled())
    assert len({trainer.step(batch) for _ in range(3)}) == 3


def test_evaluation_and_failed_steps_change_nothing(accumulating):
    upset, steady = ortops.Trainer(accumulating[0]), ortops.Trainer(accumulating[0])
    model = copy.deepcopy(accumulating[1]).eval()
    for batch in (models.labelled() for _ in range(5)):
        model.load_state_dict({name: torch.from_numpy(array) for name, array in steady.state_dict().items()})
        assert upset.evaluate(feeds_of(batch)) == pytest.approx(model(*batch).item(), rel=1e-5)
        with pytest.raises(RuntimeError, match=r"range|bounds"):
            upset.step(feeds_of([batch[0], batch[1] + 9]))
        assert upset.step(feeds_of(batch)) == steady.step(feeds_of(batch))
    np.testing.assert_equal(upset.state_dict(), steady.state_dict())
    with pytest.raises(ValueError, match="expected the keys"):
        upset.evaluate({})


def test_clipping_alone_and_a_model_with_no_loss_in_evaluation_mode(tmp_path):
    def loss(net, x):
        return {"loss": net(x).square().sum()} if net.training else {"boxes": net(x)}

    model, x = Loss(nn.Linear(3, 2), loss), torch.randn(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    training_step(model, (x,), tmp_path / "step.onnx", optimizer=optimizer, max_grad_norm=0.1)
    trainer = ortops.Trainer(tmp_path / "step.onnx")
    trainer.step(feeds_of([x]))
    model(x)["loss"].backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
    optimizer.step()
    assert_same_weights(trainer, model)
    with pytest.raises(ValueError, match=r"cannot evaluate: .*evaluation mode: .*no tensor named `loss`"):
        trainer.evaluate(feeds_of([x]))


def test_a_result_with_a_loss_attribute(tmp_path):
    model = Loss(nn.Linear(3, 3), lambda net, x: SimpleNamespace(loss=F.mse_loss(net(x), x)))
    x = torch.randn(3)
    gradients(model, (x,), tmp_path / "m.onnx")
    (loss,) = ortops.InferenceSession(tmp_path / "m.onnx").run(["loss"], feeds_of([x]))
    assert loss == pytest.approx(model(x).loss.item(), rel=1e-5)


def test_a_checkpoint_of_format_1_needs_a_new_export_to_evaluate(tmp_path):
    ortops.Trainer(FOLDER / "format-1.onnx").save(tmp_path / "again.onnx")
    with pytest.raises(ValueError, match="needs a new export"):
        ortops.Trainer(tmp_path / "again.onnx").evaluate({"x": np.load(FOLDER / "format-1.npz")["x"]})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("max_grad_norm", value, ValueError) for value in (0, -1.0, math.nan)),
        *(("max_grad_norm", value, TypeError) for value in ("1", True)),
        *(("accumulate", value, ValueError) for value in (0, -2)),
        *(("accumulate", value, TypeError) for value in (2.0, None, True)),
    ],
)
def test_wrong_options(name, value, error, tmp_path):
    model = models.classifier()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(error, match=f"{name}: expected"):
        training_step(model, models.labelled(), tmp_path / "m.onnx", optimizer=optimizer, **{name: value})
    assert not list(tmp_path.iterdir())
