"""`ortops.export.gradients` against autograd."""

import copy
import io
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import ortops
import ortops.torch as ot
from ortops.export import gradients
from tests.training import models
from tests.training.models import Loss, feeds_of, varying


class Exported:
    def __init__(self, model, batch, **options):
        stream = io.BytesIO()
        gradients(model, batch, stream, **options)
        self.proto = onnx.load_from_string(stream.getvalue())
        onnx.checker.check_model(self.proto, full_check=True)
        self.session = ortops.InferenceSession(stream.getvalue())
        self.ours = Counter(node.op_type for node in self.proto.graph.node if node.domain == "ortops")

    def run(self, feeds):
        return dict(zip([item.name for item in self.session.get_outputs()], self.session.run(None, feeds), strict=True))

    def assert_matches_autograd(self, model, batch):
        actual = {name: torch.from_numpy(array) for name, array in self.run(feeds_of(batch)).items()}
        batch = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in batch]
        sources = dict(model.named_parameters(remove_duplicate=False)) | dict(zip(feeds_of(batch), batch, strict=True))
        names = list(actual)[1:]
        loss = model(*batch)
        grads = torch.autograd.grad(loss, [sources[name[:-5]] for name in names], materialize_grads=True)
        torch.testing.assert_close(actual, {"loss": loss, **dict(zip(names, grads, strict=True))}, atol=3e-6, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bert", pytest.param("llama", marks=pytest.mark.large)])
def test_language_models_at_other_sizes(kind):
    model, example = models.language_model(kind), models.sentences()
    exported = Exported(model, example, **varying(example, 0, 1))
    assert exported.ours == {"Attention": 2, "AttentionGrad": 2}
    assert list(exported.run(feeds_of(example))) == ["loss", *(f"{name}.grad" for name, _ in model.named_parameters())]
    for sizes in ((3, 9), (1, 4)):
        exported.assert_matches_autograd(model, models.sentences(*sizes))


def test_a_deformable_layer_and_its_inputs():
    model, example = models.deformable_layer(), models.queries(1)
    wrt = [*feeds_of(example), *dict(model.named_parameters())]
    exported = Exported(model, example, wrt=wrt, **varying(example, 0))
    assert exported.ours == {"DeformableAttention": 1, "DeformableAttentionGrad": 1}
    exported.assert_matches_autograd(model, models.queries(3))


def test_row_operators_and_pytorchs_kl_div():
    def loss(net, x, y):
        scores = net(x)
        own = F.kl_div(scores.log_softmax(-1), y.softmax(-1), reduction="batchmean")
        return own + ot.kl_div_logits(scores, y, temperature=2) + (ot.softmax_dropout(scores, y) * x).sum()

    model, batch = Loss(nn.Linear(5, 5), loss), (randn(4, 5), randn(4, 5))
    exported = Exported(model, batch, wrt=["net.weight", "inputs_1"], **varying(batch, 0))
    assert set(exported.ours) == {
        name + end for name in ("KLDiv", "KLDivLogits", "SoftmaxDropout") for end in ("", "Grad")
    }
    exported.assert_matches_autograd(model, (randn(7, 5), randn(7, 5)))


@pytest.mark.parametrize("need_weights", [False, True])
def test_pytorchs_own_layers(need_weights):
    def loss(net, x, labels):
        x = net["encoder"](net["rms"](x), src_key_padding_mask=labels < 0)
        x = net["attention"](x, x, x, need_weights=need_weights)[0]
        x = F.gelu(x, approximate="tanh") + F.silu(x) + F.gelu(x) + F.layer_norm(x, x.shape[1:])
        return F.cross_entropy(x.transpose(1, 2), labels, ignore_index=-1, label_smoothing=0.1)

    net = {
        "rms": nn.RMSNorm(8),
        "encoder": nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
        "attention": nn.MultiheadAttention(8, 2, batch_first=True),
    }
    model, batch = Loss(nn.ModuleDict(net), loss).eval(), (randn(2, 4, 8), torch.tensor([[1, 2, 7, 0], [3, 3, -1, -1]]))
    exported = Exported(model, batch)
    assert exported.ours["Attention"] == exported.ours["AttentionGrad"] == 2 - need_weights
    exported.assert_matches_autograd(model, batch)


def test_indexing_and_reductions_over_a_dynamic_batch():
    def loss(net, x, index):
        y = net(x)
        rotated = torch.cat([-y[..., 2:], y[..., :2]], -1)
        rotated[:, 0] = y[:, -1] * 2
        picked = y.gather(2, index[..., None]).sum() + y.index_select(1, index[0]).square().mean()
        return (rotated[..., ::2] * y[..., 1::2]).sum() + picked + y.var() + y[x[..., 0] > 0].sum()

    def batch(size):
        return randn(size, 3, 4), torch.randint(3, (size, 3))

    model = Loss(nn.Linear(4, 4), loss)
    Exported(model, batch(2), **varying(batch(2), 0)).assert_matches_autograd(model, batch(5))


def test_extremes_over_all_axes_and_some():
    def loss(net, x):
        y = net(x).clamp(-0.3, 0.3) + net.bias.mean()  # ties share the gradient
        whole = [
            y.amax(),
            y.amin(),
            y.max(),
            y.min(),
            y.amax(keepdim=True).sum(),
            y.sum().amax(0),
            *y.detach().aminmax(),
        ]
        return sum(whole) + y.amax(1).square().sum() + y.amin((0, -1)).square().sum() + y.logsumexp((0, 1, 2))

    model, batch = Loss(nn.Linear(4, 4), loss), (randn(2, 3, 4),)
    Exported(model, batch, **varying(batch, 0)).assert_matches_autograd(model, (randn(5, 3, 4),))


def test_autograd_features_keep_their_meaning():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -3 * grad)

    def loss(net, x):
        with torch.no_grad():
            target = net(x).sin()
            target[:, 0], target[1:] = 2, target[0].clone()
        hooked = net(x)
        hooked.register_hook(lambda grad: grad * 5)
        return (Reverse.apply(net(x)) * target + hooked.relu_() * net(x).detach()).sum()

    model, batch = Loss(nn.Linear(3, 3), loss), (randn(4, 3),)
    with torch.no_grad():
        exported = Exported(model, batch)
    exported.assert_matches_autograd(model, batch)


@pytest.mark.parametrize("rows", [4, 100])
def test_repeated_indices_add_up_exactly(rows):
    def loss(table, ids):
        return table(ids).sum() + table.weight[ids - 4, ids].sum()

    model, batch = Loss(nn.Embedding(rows, 64, padding_idx=0), loss), (torch.randint(4, (20000,)),)
    actual = Exported(model, batch).run(feeds_of(batch))["net.weight.grad"]
    np.testing.assert_array_equal(actual, torch.autograd.grad(model(*batch), model.net.weight)[0])


DROPPERS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "in place": lambda x: F.dropout(x * 1, 0.5, inplace=True),
    "checkpointed": lambda x: checkpoint(lambda y: F.dropout(y, 0.5) * torch.rand_like(y), x, use_reentrant=False),
    "attention": lambda x: F.scaled_dot_product_attention(x.detach(), x.detach(), x, dropout_p=0.5),
}


@pytest.mark.parametrize("name", DROPPERS)
def test_both_passes_share_one_mask_that_is_fresh_on_each_run(name):
    # Each loss is linear in x, so it equals the sum of x times its gradient only if the masks agree.
    x = torch.rand(2, 16, 16)
    exported = Exported(Loss(nn.Identity(), lambda _, x: DROPPERS[name](x).sum()), (x,), wrt=["inputs_0"])
    assert exported.ours and "Dropout" not in [node.op_type for node in exported.proto.graph.node if not node.domain]
    runs = [exported.run(feeds_of([x])) for _ in range(2)]
    for run in runs:
        assert (run["inputs_0.grad"] * x.numpy()).sum() == pytest.approx(run["loss"], rel=1e-5)
    assert not np.array_equal(runs[0]["inputs_0.grad"], runs[1]["inputs_0.grad"])


def test_keyword_arguments_names_and_unused_parameters():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Parameter(randn(3), requires_grad=False), nn.Parameter(randn(2))

        def forward(self, x, factor, *, extra):
            return (x * self.used).sum() * factor + extra["y"].sum()

    options = {"kwargs": {"extra": {"y": randn(2)}}, "input_names": ["features"], "dynamic_axes": {"features": [0]}}
    exported = Exported(Model(), (randn(2, 3), 2.0), wrt=["used", "unused", "extra_y"], **options)
    result = exported.run({"features": np.ones((5, 3), np.float32), "extra_y": np.zeros(2, np.float32)})
    assert [result[f"{name}.grad"].tolist() for name in ("used", "unused", "extra_y")] == [[10] * 3, [0] * 2, [1] * 2]


def test_the_model_and_pytorch_are_left_as_found():
    model, batch = models.classifier(nn.BatchNorm1d(8), nn.Dropout()), models.labelled()
    model.net.register_forward_hook(lambda module, _, output: setattr(module, "cache", output))
    before, parameters, generator = copy.deepcopy(model.state_dict()), list(model.parameters()), torch.get_rng_state()
    Exported(model, batch)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(now is was and now.grad is None for now, was in zip(model.parameters(), parameters, strict=True))
    assert model.training and not hasattr(model.net, "cache") and torch.equal(torch.get_rng_state(), generator)
    assert not torch.compiler.is_compiling()
    assert "ortops" not in str(torch.export.export(model.net[2], (randn(3),)).run_decompositions())


def test_a_dict_in_place_of_args_is_refused():
    with pytest.raises(TypeError, match=r"args: .* `kwargs`"):
        gradients(nn.Linear(3, 1), {"input": randn(3)}, io.BytesIO())


def test_a_write_to_a_plain_attribute_is_refused_and_undone():
    model = Loss(nn.Linear(3, 3), lambda net, x: net(x).sum() / net.calls.add_(1))
    model.net.calls = torch.zeros(())
    with pytest.raises(ValueError, match=r"net\.calls.* register them as buffers"):
        gradients(model, (randn(3),), io.BytesIO())
    assert model.net.calls == 0


def sampling():
    return Loss(
        nn.Linear(3, 2), lambda net, x: F.grid_sample(x[None, None], net(x)[None, None], align_corners=False).sum()
    )


def hidden_in_a_list():
    net = nn.Linear(3, 3)
    held = [net.weight]
    return Loss(net, lambda net, x: (net(x) @ held[0]).sum())


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (Loss(nn.Linear(3, 3), lambda net, x: net(x)), {}, ValueError, r"scalar floating loss.*\[2, 3\]"),
        (Loss(nn.Linear(3, 3), lambda net, x: (net(x).sum(),)), {}, TypeError, "scalar loss, got tuple"),
        (Loss(nn.Linear(3, 3), lambda net, x: x.sum()), {}, ValueError, "does not depend"),
        (Loss(nn.Linear(3, 3), None), {"wrt": ["net.wieght"]}, ValueError, "wrt: .*'net.wieght'"),
        (Loss(nn.Linear(3, 3), None), {"dynamo": False}, TypeError, "got dynamo"),
        (Loss(nn.Linear(3, 3), None), {"input_names": ["net.bias"]}, ValueError, "net.bias"),
        (nn.Linear(3, 1), {"dynamic_shapes": ["batch"]}, TypeError, "axes of 'input': expected a dict"),
        (nn.Linear(3, 1), {"dynamic_shapes": [torch.export.Dim("b")]}, TypeError, "axes of 'input': expected a dict"),
        (sampling(), {}, NotImplementedError, "grid_sampler_2d_backward"),
        (Loss(nn.Linear(3, 3), lambda net, x: net(x).sum() / len(x)), varying([0], 0), ValueError, "needs it to be 2"),
        (Loss(nn.Linear(3, 3), lambda net, x: net(x).sum() if x.any() else x), {}, NotImplementedError, "control flow"),
        (hidden_in_a_list(), {}, ValueError, "net.weight"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(model, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        gradients(model, (randn(2, 3),), tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())
