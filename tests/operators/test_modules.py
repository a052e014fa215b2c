"""The `nn.Module` twins, and a model that trains with them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import ortops.torch
from tests.operators.case import Draw
from tests.operators.cases import REDUCTIONS
from tests.support.accuracy import assert_same_bits
from tests.support.philox import kept


def test_dropout_is_active_only_in_training():
    module, input = ortops.torch.Dropout(0.75), torch.ones(1000)
    assert module(input).unique().tolist() == [0, 4]
    assert module.eval()(input) is input
    assert isinstance(module, nn.Dropout)


def test_dropout_in_place_writes_its_input_and_keeps_the_gradient():
    leaf = torch.ones(7, 30, requires_grad=True)
    input = leaf.clone().T
    assert ortops.torch.dropout(input, inplace=True, seed=5) is input
    input.sum().backward()
    for result in (input, leaf.grad.T):
        assert_same_bits(result, 2.0 * kept((30, 7), 0.5, 5))
    fresh = torch.ones(1000)
    assert ortops.torch.Dropout(inplace=True)(fresh) is fresh
    assert fresh.unique().tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_kl_div_loss_is_pytorchs(reduction, log_target):
    draw = Draw()
    pair = {"input": draw.noise(4, 9).log_softmax(1), "target": draw.noise(4, 9).softmax(1)}
    ours, theirs = (kind(reduction=reduction, log_target=log_target) for kind in (ortops.torch.KLDivLoss, nn.KLDivLoss))
    torch.testing.assert_close(ours(**pair), theirs(**pair))


@pytest.mark.parametrize("coordinates", [2, 4], ids=["points", "boxes"])
def test_the_deformable_layer_takes_the_weights_of_deformable_detr_and_matches_it(coordinates):
    from transformers.models.deformable_detr import modeling_deformable_detr as detr

    torch.manual_seed(0)
    theirs = detr.DeformableDetrMultiscaleDeformableAttention(
        detr.DeformableDetrConfig(d_model=48, num_feature_levels=3), num_heads=3, n_points=2
    )
    ours = ortops.torch.MultiScaleDeformableAttention(48, n_levels=3, n_heads=3, n_points=2)
    ours.load_state_dict(theirs.state_dict())
    draw, levels, starts = Draw(), [(7, 9), (4, 5), (2, 3)], torch.tensor([0, 63, 83])
    query, features, real = draw.noise(2, 11, 48), draw.noise(2, 89, 48), draw.visible(2, 89)
    references, grad = draw.uniform(2, 11, 3, coordinates), draw.noise(2, 11, 48)

    expected, _ = theirs(
        query,
        real,
        features,
        reference_points=references,
        spatial_shapes=torch.tensor(levels),
        spatial_shapes_list=levels,
        level_start_index=starts,
    )
    output = ours(query, references, features, torch.tensor(levels), starts, ~real)
    torch.testing.assert_close(output, expected)
    torch.autograd.backward([output, expected], [grad, grad])
    gradients = [{name: weight.grad for name, weight in layer.named_parameters()} for layer in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_a_new_deformable_layer_looks_around_and_trains_under_autocast():
    layer, draw = ortops.torch.MultiScaleDeformableAttention(16, n_levels=1, n_heads=4, n_points=2), Draw()
    directions = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    torch.testing.assert_close(layer.sampling_offsets.bias.view(4, 2, 2), torch.stack([directions, 2 * directions], 1))
    inputs = draw.noise(2, 5, 16), draw.uniform(2, 5, 1, 2), draw.noise(2, 20, 16), [(4, 5)]
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(*inputs)
    torch.testing.assert_close(output, layer(*inputs).bfloat16(), rtol=0, atol=0.03)
    output.sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in layer.parameters())


class _LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(16, 32), nn.Parameter(torch.randn(70, 32))
        self.projections = nn.ModuleList(nn.Linear(32, 96, bias=False) for _ in range(2))
        self.mixers = nn.ModuleList(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(2))
        self.head = nn.Linear(32, 16)

    def forward(self, tokens, attention):
        x = self.tokens(tokens) + self.positions
        for project, mix in zip(self.projections, self.mixers, strict=True):
            heads = project(functional.layer_norm(x, [32])).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
            x = x + attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
            x = x + mix(functional.layer_norm(x, [32]))
        return self.head(x)


def _train(model, attention):
    """To recall the token before, which only attention can."""
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    tokens = torch.randint(16, (4, 70), generator=torch.Generator().manual_seed(0))
    for _ in range(50):
        losses.append(functional.cross_entropy(model(tokens, attention)[:, 1:].mT, tokens[:, :-1]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def test_training_follows_the_loss_curve_of_pytorchs_attention():
    torch.manual_seed(0)
    ours = _LanguageModel()
    theirs = copy.deepcopy(ours)
    losses = _train(ours, ortops.torch.attention)
    torch.testing.assert_close(losses, _train(theirs, functional.scaled_dot_product_attention), rtol=1e-3, atol=0)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-3)
    assert losses[-1] < losses[0] / 10
