"""`ortops.export.training_step`, run by `ortops.Trainer`, against PyTorch's optimizers."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

import ortops
from ortops.export import training_step
from tests.training import models
from tests.training.models import Loss, assert_same_weights, feeds_of, step_in_pytorch, varying


@pytest.fixture
def trainer_for(tmp_path):
    def export(model, batch, optimizer, **options):
        training_step(model, batch, tmp_path / "step.onnx", optimizer=optimizer, **options)
        onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
        return ortops.Trainer(tmp_path / "step.onnx")

    return export


def assert_same_course(trainer, model, optimizer, batches, tolerance=1e-5):
    for batch in batches:
        assert trainer.step(feeds_of(batch)) == pytest.approx(step_in_pytorch(model, optimizer, batch), rel=tolerance)
    assert_same_weights(trainer, model, tolerance)


# Each has four groups, one for each parameter of the classifier.
OPTIMIZERS = {
    SGD: [
        {"lr": 0.1},
        {"lr": 0.05, "momentum": 0.9, "dampening": 0.3},
        {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
        {"lr": 0.01, "momentum": 0.5, "maximize": True, "weight_decay": 0.3},
    ],
    Adam: [
        {"lr": 0.01},
        {"lr": 0.02, "betas": (0.0, 0.5), "amsgrad": True},
        {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-2},
        {"lr": 0.01, "maximize": True, "weight_decay": 0.1, "decoupled_weight_decay": True},
    ],
    AdamW: [{"lr": 0.01}, {"weight_decay": 0.0}, {"lr": 0.03, "weight_decay": 0.5}, {"lr": torch.tensor(0.01)}],
}


@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_twenty_steps_with_groups_and_a_changing_rate(trainer_for, kind, earlier_steps):
    model, example = models.classifier(), models.labelled()
    pairs = zip(model.parameters(), OPTIMIZERS[kind], strict=True)
    optimizer = kind([{"params": [parameter], **options} for parameter, options in pairs])
    for _ in range(earlier_steps):
        step_in_pytorch(model, optimizer, example)
    trainer = trainer_for(model, example, optimizer, **varying(example, 0))
    assert_same_course(trainer, model, optimizer, [models.labelled(size) for size in range(1, 11)])
    trainer.set_learning_rate(0.003, group=2)
    optimizer.param_groups[2]["lr"] = 0.003
    assert trainer.learning_rates == tuple(float(group["lr"]) for group in optimizer.param_groups)
    assert_same_course(trainer, model, optimizer, [models.labelled() for _ in range(10)])
    assert trainer.steps == 20


def test_float64(trainer_for):
    model, (x, labels) = models.classifier(nn.LayerNorm(8)).double(), models.labelled()
    optimizer, batch = Adam(model.parameters()), (x.double(), labels)
    assert_same_course(trainer_for(model, batch, optimizer), model, optimizer, [batch] * 3, tolerance=1e-10)


@pytest.mark.large
def test_tied_frozen_and_unused_parameters(trainer_for):
    model, example = models.language_model("llama"), models.sentences()
    model.net.model.layers[0].requires_grad_(False)
    model.unused = nn.Parameter(torch.randn(300))
    optimizer = AdamW(model.parameters(), lr=0.003, weight_decay=0.1, eps=1e-4)
    trainer = trainer_for(model, example, optimizer, **varying(example, 0, 1))
    assert_same_course(trainer, model, optimizer, [models.sentences(1 + step % 3, 4 + step % 5) for step in range(20)])
    weights = trainer.state_dict()
    np.testing.assert_array_equal(weights["net.lm_head.weight"], weights["net.model.embed_tokens.weight"])


def test_buffers_that_change_are_carried_along(trainer_for):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(8), persistent=False)
            self.register_buffer("has_run", torch.tensor(False))
            self.average = nn.Parameter(torch.zeros(8), requires_grad=False)

        def forward(self, x):
            self.mean = 0.5 * self.mean + x.detach().mean(0)
            self.average.add_(self.mean, alpha=0.1)
            self.has_run.fill_(True)
            return x - self.average

    model, example = models.classifier(nn.BatchNorm1d(8), Centre()), models.labelled()
    optimizer = SGD(model.parameters(), lr=0.1)
    trainer = trainer_for(model, example, optimizer, **varying(example, 0))
    assert_same_course(trainer, model, optimizer, [models.labelled(4 + step) for step in range(6)])


def test_every_kind_of_draw_comes_from_the_state(trainer_for, tmp_path):
    def loss(net, x):
        draws = [F.dropout(x, 0.25), F.dropout(x, 0.25), torch.rand_like(x), torch.randn_like(x)]
        net.drawn.copy_(torch.stack([*draws, torch.empty_like(x).bernoulli_(0.3), torch.bernoulli(x * 0.6)]))
        return net(x[:1]).sum()

    model, batch = Loss(nn.Linear(1, 1), loss), (torch.ones(20000),)
    model.net.register_buffer("drawn", torch.zeros(6, 20000))
    trainer = trainer_for(model, batch, SGD(model.parameters()))

    def draw(trainer):
        trainer.step(feeds_of(batch))
        return trainer.state_dict()["net.drawn"]

    first, second = draw(trainer), draw(trainer)
    np.testing.assert_allclose(first.mean(1), [1, 1, 0.5, 0, 0.3, 0.6], atol=0.03)
    np.testing.assert_allclose(first.var(1), [1 / 3, 1 / 3, 1 / 12, 1, 0.21, 0.24], rtol=0.06)
    np.testing.assert_allclose(np.corrcoef(np.concatenate([first, second])), np.eye(12), atol=0.04)
    np.testing.assert_array_equal(draw(ortops.Trainer(tmp_path / "step.onnx")), first)


def with_hook(optimizer):
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    ("optimizer", "error", "message"),
    [
        (lambda model: torch.optim.RMSprop(model.parameters()), TypeError, "got RMSprop"),
        (lambda model: type("Lion", (SGD,), {})(model.parameters()), TypeError, "got Lion"),
        (lambda model: Adam(model.parameters(), differentiable=True), NotImplementedError, "differentiable"),
        (lambda model: with_hook(SGD(model.parameters())), NotImplementedError, "hooks"),
        (lambda model: SGD(nn.Linear(2, 5).parameters()), ValueError, r"\[5, 2\] that is not in the model"),
        (lambda model: SGD(model.requires_grad_(False).parameters()), ValueError, "none of its parameters"),
        (lambda model: SGD(model.half().parameters()), TypeError, r"net.0.weight.*float16"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(optimizer, error, message, tmp_path):
    model = models.classifier()
    with pytest.raises(error, match=message):
        training_step(model, models.labelled(), tmp_path / "m.onnx", optimizer=optimizer(model))
    assert not list(tmp_path.iterdir())
