"""`Trainer.update_model` on files whose exporter has rearranged the weights: it is right, or it refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import ortops
from ortops.export import to_onnx, training_step
from tests.training import models
from tests.training.models import Loss, arrays_of, feeds_of


def trained(model, folder, args=(), **kwargs):
    model.eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    training_step(model, args, folder / "step.onnx", optimizer=optimizer, kwargs=kwargs)
    trainer = ortops.Trainer(folder / "step.onnx")
    trainer.step(arrays_of(kwargs) or feeds_of(args))
    return trainer


def with_weights_of(trainer, model):
    model.load_state_dict({name: torch.from_numpy(array) for name, array in trainer.state_dict().items()})
    return model


def assert_gives(path, feeds, expected):
    torch.testing.assert_close(torch.from_numpy(ortops.InferenceSession(path).run(None, feeds)[0]), expected)


@pytest.mark.large
@pytest.mark.parametrize("exporter", ["default", "fused", "torchscript"])
def test_a_pretrained_body_with_a_new_head(exporter, tmp_path):
    model, batch, path = models.sentence_classifier(), models.labelled_sentences(), tmp_path / "m.onnx"
    for parameter in model.bert.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    trainer = trained(model, tmp_path, **batch)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    export = to_onnx if exporter == "fused" else torch.onnx.export
    export(model, tuple(inputs.values()), path, input_names=list(inputs), dynamo=exporter != "torchscript")
    for _ in range(2):
        trainer.update_model(path, path)
        assert_gives(path, arrays_of(inputs), with_weights_of(trainer, model)(**inputs).logits)
        trainer.step(arrays_of(batch))


class Net(nn.ModuleDict):
    def __init__(self, function, parameters=(), **modules):
        super().__init__(modules)
        self.function = function
        for name, tensor in dict(parameters).items():
            self.register_parameter(name, nn.Parameter(tensor))

    def forward(self, x):
        return self.function(self, x)


def exported(net, folder, **options):
    """A trainer one step on from the weights in "m.onnx"."""
    x = randn(2, 4, 4)
    torch.onnx.export(net.eval(), (x,), folder / "m.onnx", input_names=["x"], verbose=False, **options)
    return trained(Loss(net, lambda net, x: net(x).sin().mean()), folder, (x,)), x


@pytest.mark.parametrize("dynamo", [True, False])
def test_transposed_reshaped_tied_looked_up_and_dropped_weights(dynamo, tmp_path):
    def forward(net, x):
        rows = torch.tensor([2, 0, 2, 1]) if dynamo else x.argmax(-1)  # only the former says what it looked up
        y = net.wide(net.square(x).tanh() * net.gain.view(1, 4, 1)) + net.table(rows)
        return net.head((y @ net.wide.weight).sum(1))

    layers = {"square": nn.Linear(4, 4), "wide": nn.Linear(4, 6), "head": nn.Linear(4, 3), "table": nn.Embedding(5, 6)}
    net = Net(forward, {"gain": randn(4)}, **layers)
    nn.init.zeros_(net.head.bias)
    (trainer, x), path = exported(net, tmp_path, dynamo=dynamo), tmp_path / "m.onnx"
    for _ in range(2):  # the second update finds what the first wrote
        trainer.update_model(path, path, prefix="net.")
        assert_gives(path, {"x": x.numpy()}, with_weights_of(trainer, Loss(net, None)).net(x))
        trainer.step(feeds_of([x]))


def frozen_norm():
    norm = nn.BatchNorm1d(4).requires_grad_(False)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.uniform_(1, 2)
    return norm


DOUBTFUL = {
    "two new norms of one input": lambda: Net(lambda n, x: n.a(x) * n.b(x).cos(), a=nn.LayerNorm(4), b=nn.LayerNorm(4)),
    "a frozen twin": lambda: Net(
        lambda n, x: n.b(n.a(x).sin()), a=nn.LayerNorm(4), b=nn.LayerNorm(4).requires_grad_(False)
    ),
    "equal to a constant": lambda: Net(
        lambda n, x: (x * n.gain).sin() + torch.full([4], 2.0), {"gain": 2 * torch.ones(4)}
    ),
    "also computed with": lambda: Net(lambda n, x: x * n.gain + n.gain.exp(), {"gain": randn(4)}),
    "a folded batch norm": lambda: Net(lambda n, x: n.norm(n.conv(x)), conv=nn.Conv1d(4, 4, 2), norm=frozen_norm()),
    "symmetric": lambda: Net(lambda n, x: F.linear(x, n.matrix) + n.shift, {"matrix": torch.eye(4), "shift": randn(4)}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.large if index else ()) for index, name in enumerate(DOUBTFUL)]
)
def test_doubt_is_refused_even_if_not_strict_and_the_advice_works(name, tmp_path):
    net, output = DOUBTFUL[name](), tmp_path / "out.onnx"
    trainer, x = exported(net, tmp_path)
    with pytest.raises(ValueError, match="optimize=False"):
        trainer.update_model(tmp_path / "m.onnx", output, prefix="net.", strict=False)
    assert not output.exists()
    to_onnx(net, (x,), tmp_path / "m.onnx", input_names=["x"], optimize=False)
    trainer.update_model(tmp_path / "m.onnx", output, prefix="net.")
    assert_gives(output, {"x": x.numpy()}, with_weights_of(trainer, Loss(net, None)).net(x))


@pytest.mark.large
def test_a_weight_that_torchscript_has_also_computed_with_is_refused(tmp_path):
    trainer, _ = exported(Net(lambda n, x: x * n.gain + n.gain * 2, {"gain": randn(4)}), tmp_path, dynamo=False)
    with pytest.raises(ValueError, match=r"may have computed .* from 'gain'"):
        trainer.update_model(tmp_path / "m.onnx", tmp_path / "out.onnx", prefix="net.")


def test_a_file_with_repacked_weights_is_refused(tmp_path):
    trainer, _ = exported(Net(lambda n, x: n.a(x), a=nn.Linear(4, 4)), tmp_path)
    with pytest.raises(ValueError, match=r"precision 'int8'.* fuse that again"):
        trainer.update_model(
            ortops.fuse(tmp_path / "m.onnx", precision="int8")[0], tmp_path / "out.onnx", prefix="net."
        )
