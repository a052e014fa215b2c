"""Gradients through convolution and pooling, at other sizes than the example's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import ortops.torch
from tests.training.models import Loss, varying
from tests.training.test_gradients import Exported

# Layers for 4 channels, by their number of spatial axes.
LAYERS = {
    1: lambda: [
        nn.Conv1d(4, 3, 3, stride=2, padding=2, dilation=2),
        nn.Conv1d(4, 4, 4, groups=4, padding="same"),
        nn.ConvTranspose1d(4, 2, 3, stride=3, dilation=2, output_padding=2),
        nn.MaxPool1d(3, 2, 1, ceil_mode=True),
        nn.AvgPool1d(4, 3, 1, ceil_mode=True),
        nn.AdaptiveAvgPool1d(4),
    ],
    2: lambda: [
        nn.Conv2d(4, 3, 3, padding=1),
        nn.Conv2d(4, 6, (2, 3), stride=(3, 2), padding=(0, 2), dilation=(2, 1), groups=2, bias=False),
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.MaxPool2d(3, 2, 1, dilation=(1, 2)),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d((2, 3), divisor_override=5),
        nn.AdaptiveAvgPool2d((3, None)),
        nn.AdaptiveMaxPool2d((4, 3)),
    ],
    3: lambda: [
        nn.Conv3d(4, 2, (1, 2, 3), stride=(1, 2, 3)),
        nn.MaxPool3d(2, ceil_mode=True),
        nn.AvgPool3d(3, 1, 1),
        nn.AdaptiveAvgPool3d(3),
        nn.AdaptiveMaxPool3d(2),
    ],
}


def each_layer(layers, x):
    """Sines make each output's gradient its own."""
    return sum((3 * layer(x)).sin().mean() for layer in layers)


@pytest.mark.parametrize(
    "axes", [pytest.param(1, marks=pytest.mark.large), 2, pytest.param(3, marks=pytest.mark.large)]
)
def test_layers(axes):
    model, example = Loss(nn.ModuleList(LAYERS[axes]()), each_layer), (randn(2, 4, *[12, 6, 9][:axes]),)
    wrt = ["inputs_0", *dict(model.named_parameters())]
    exported = Exported(model, example, wrt=wrt, **varying(example, 0, *range(2, axes + 2)))
    for sizes in ((3, 4, 7, 11, 5), (1, 4, 8, 6, 4), (2, 4, 12, 7, 6)):
        exported.assert_matches_autograd(model, (randn(sizes[: axes + 2]),))


@pytest.mark.large
def test_no_batch_axis_ties_and_other_padding():
    layers = [
        nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 3, 3, padding=1, padding_mode="replicate"),
        nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular"),
        nn.MaxPool2d(3, 1),
        nn.AdaptiveMaxPool2d(2),
        nn.AvgPool2d(2, 3, 1, ceil_mode=True),
        nn.MaxPool2d(2, 3, 1, ceil_mode=True),
        nn.AdaptiveAvgPool2d(1),
        nn.LPPool2d(2, 3),
    ]
    model, batch = Loss(nn.ModuleList(layers), each_layer), (torch.randint(1, 3, (4, 7, 6)).float(),)
    Exported(model, batch, wrt=["inputs_0", *dict(model.named_parameters())]).assert_matches_autograd(model, batch)


def test_rounding_up_that_the_trace_would_fix_is_refused():
    model, batch = Loss(nn.ModuleList([nn.AvgPool1d(2, 3, ceil_mode=True)]), each_layer), (randn(2, 4, 12),)
    with pytest.raises(NotImplementedError, match=r"ceil_mode=True .* needs fixed sizes"):
        Exported(model, batch, wrt=["inputs_0"], **varying(batch, 2))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.down = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU())
        self.queries, self.boxes = nn.Parameter(randn(5, 8)), nn.Linear(8, 4)
        self.attention = ortops.torch.MultiScaleDeformableAttention(8, 2, 2, 2)

    def forward(self, *inputs):
        images, points, boxes = inputs
        fine = self.stem(images)
        coarse = self.down(fine)
        fine = fine + F.interpolate(coarse, scale_factor=2) + F.interpolate(coarse, size=(4, 6), mode="bilinear")
        pixels = torch.cat([fine.flatten(2), coarse.flatten(2)], 2).transpose(1, 2)
        found = self.attention(self.queries.expand(images.shape[0], -1, -1), points, pixels, [[4, 6], [2, 3]])
        return F.smooth_l1_loss(self.boxes(found).sigmoid(), boxes)


@pytest.mark.large
def test_a_small_detector():
    def batch(size):
        return randn(size, 3, 16, 24), torch.rand(size, 5, 2, 2), torch.rand(size, 5, 4)

    model = Detector()
    Exported(model, batch(2), **varying(batch(2), 0)).assert_matches_autograd(model, batch(3))
