"""The eight seeded models that the whole-model benchmark and the fusion tests export: `build(name).export(path)`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

# RT-DETRv2 and D-FINE otherwise trace an assertion that has no ONNX form.
os.environ.setdefault("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")

Exporter = Literal["dynamo", "script", "opset23"]
_EXPORT_OPTIONS: dict[Exporter, dict[str, Any]] = {
    "dynamo": {"dynamo": True, "verbose": False, "external_data": False},
    "opset23": {"dynamo": True, "verbose": False, "external_data": False, "opset_version": 23},
    "script": {"dynamo": False, "opset_version": 17},
}
_PYRAMID = [2, 3, 4]


@dataclass(frozen=True)
class Example:
    """A `transformers` model, inputs for it, and the fields of its result to export.

    A detector's weights are random, so rounding can reorder its top-k queries. Only its first output, which is
    taken before top-k, can be compared element by element.
    """

    network: nn.Module
    inputs: Mapping[str, Tensor]
    outputs: tuple[str, ...]
    # Axes of every input that stay dynamic, with their names.
    dynamic: Mapping[int, str] | None = None
    options: Mapping[str, Any] | None = None

    @property
    def module(self) -> nn.Module:
        """The model as exporters want it: tensors in by position, a tuple of tensors out."""
        return _Positional(self).eval()

    @property
    def feeds(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.numpy() for name, tensor in self.inputs.items()}

    def export(self, path: str | os.PathLike[str], exporter: Exporter = "dynamo") -> None:
        """Write the file that plain `torch.onnx.export` gives."""
        options = dict(_EXPORT_OPTIONS[exporter])
        if self.dynamic and options["dynamo"]:
            options["dynamic_shapes"] = {"tensors": tuple(dict(self.dynamic) for _ in self.inputs)}
        elif self.dynamic:
            options["dynamic_axes"] = {name: dict(self.dynamic) for name in self.inputs}
        options.update(input_names=list(self.inputs), output_names=list(self.outputs))
        torch.onnx.export(self.module, tuple(self.inputs.values()), os.fspath(path), **options)


class _Positional(nn.Module):
    def __init__(self, example: Example) -> None:
        super().__init__()
        self.network = example.network
        self.names, self.fields, self.options = list(example.inputs), example.outputs, dict(example.options or {})

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.network(**dict(zip(self.names, tensors, strict=True)), **self.options)
        # Of a feature pyramid, the last map stands for all.
        return tuple(result[name] if torch.is_tensor(result[name]) else result[name][-1] for name in self.fields)


def padded_tokens(lengths: list[int]) -> dict[str, Tensor]:
    """Random sentences of these lengths, padded on the right."""
    real = torch.stack([torch.arange(max(lengths)) < length for length in lengths]).long()
    return {"input_ids": torch.randint(1000, 30000, real.shape) * real, "attention_mask": real}


def _image(height: int, width: int) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(1, 3, height, width)}


def _download(repository: str, small: bool, loader: Any = transformers.AutoModel) -> Any:
    shallow = {"num_hidden_layers": 2} if small else {}
    return loader.from_pretrained(repository, dtype=torch.float32, **shallow)


def _minilm(small: bool) -> Example:
    network = _download("sentence-transformers/all-MiniLM-L6-v2", small)
    tokens = padded_tokens([16, 40, 64] if small else [32 * n for n in range(1, 17)])
    return Example(network, tokens, ("last_hidden_state",), {0: "batch", 1: "sequence"})


def _modernbert(small: bool) -> Example:
    """Three layers are one period of the real model: global, window, window."""
    network = transformers.AutoModel.from_config(transformers.ModernBertConfig(num_hidden_layers=3))  # type: ignore[no-untyped-call]
    return Example(network, padded_tokens([256 if small else 8192]), ("last_hidden_state",), {1: "sequence"})


def _smollm2(small: bool) -> Example:
    network = _download("HuggingFaceTB/SmolLM2-135M-Instruct", small, transformers.AutoModelForCausalLM)
    tokens = padded_tokens([48 if small else 2048])
    return Example(network, tokens, ("logits",), {1: "sequence"}, {"use_cache": False, "logits_to_keep": 1})


def _dinov2_small(small: bool) -> Example:
    side = 112 if small else 518
    return Example(_download("facebook/dinov2-small", small), _image(side, side), ("last_hidden_state",))


def _deformable_detr(small: bool) -> Example:
    layers = 2 if small else 6
    config = transformers.DeformableDetrConfig(
        backbone_config=transformers.ResNetConfig(depths=_resnet_depths(small), out_indices=_PYRAMID),  # type: ignore[call-arg]
        encoder_layers=layers,
        decoder_layers=layers,
    )
    return _as_if_trained(transformers.DeformableDetrForObjectDetection, config, (128, 160) if small else (800, 1066))


def _rt_detr_v2(small: bool) -> Example:
    backbone = transformers.RTDetrResNetConfig(depths=_resnet_depths(small), out_indices=_PYRAMID)  # type: ignore[call-arg]
    return _real_time_detector(transformers.RTDetrV2ForObjectDetection, small, backbone_config=backbone)


def _d_fine(small: bool) -> Example:
    shallow: dict[str, Any] = dict.fromkeys(("stage_num_blocks", "stage_numb_of_layers") if small else (), (1, 1, 1, 1))
    backbone = transformers.HGNetV2Config(out_indices=_PYRAMID, **shallow)  # type: ignore[call-arg]
    return _real_time_detector(
        transformers.DFineForObjectDetection, small, backbone_config=backbone, decoder_n_points=[3, 6, 3]
    )


def _mask2former(small: bool) -> Example:
    backbone = transformers.SwinConfig(depths=[2, 1, 1, 1] if small else [2, 2, 6, 2], out_indices=[1, *_PYRAMID])  # type: ignore[call-arg]
    shallow: dict[str, Any] = {"encoder_layers": 1, "decoder_layers": 3} if small else {}
    return _as_if_trained(
        transformers.Mask2FormerForUniversalSegmentation,
        transformers.Mask2FormerConfig(backbone_config=backbone, **shallow),
        (224, 224) if small else (512, 512),
        ("pixel_decoder_last_hidden_state", "class_queries_logits", "masks_queries_logits"),
    )


def _resnet_depths(small: bool) -> list[int]:
    return [1, 1, 1, 1] if small else [3, 4, 6, 3]


def _real_time_detector(architecture: Any, small: bool, **settings: Any) -> Example:
    config = architecture.config_class(decoder_layers=2 if small else 6, num_labels=80, **settings)
    return _as_if_trained(architecture, config, (160, 160) if small else (640, 640))


@torch.no_grad()
def _as_if_trained(
    architecture: Any,
    config: Any,
    size: tuple[int, int],
    outputs: tuple[str, ...] = ("encoder_last_hidden_state", "logits", "pred_boxes"),
) -> Example:
    """A random detector in which every branch matters. None with deformable attention is small enough to download."""
    network = architecture(config).eval()
    _leave_initial_values(network)
    example = Example(network, _image(*size), outputs)
    # Batch norms without statistics do not normalise, so one pass rescales each convolution in their place.
    convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    handles = [layer.register_forward_hook(_rescale) for layer in convolutions]
    network(**example.inputs)
    for handle in handles:
        handle.remove()
    return example


def _leave_initial_values(network: nn.Module) -> None:
    """Fresh weights sample at fixed places, and hold zeros and ones that an exporter would fold away."""
    for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.reset_parameters()
    for name, weight in network.named_parameters():
        layer_and_kind = ".".join(name.split(".")[-2:])
        if layer_and_kind in ("sampling_offsets.weight", "attention_weights.weight"):
            nn.init.normal_(weight, std=weight.size(1) ** -0.5)
        elif layer_and_kind == "query_position_embeddings.weight":
            nn.init.normal_(weight)
        elif weight.is_floating_point() and (weight.dim() == 1 or weight.count_nonzero() == 0):
            weight.add_(0.02 * torch.randn_like(weight))


def _rescale(layer: nn.Module, _: Any, result: Tensor) -> Tensor:
    """Bring a layer's output near unit variance, by a power of two so that rounding cannot change the factor."""
    factor = torch.exp2(-torch.log2(result.std()).round())
    for weight in layer.parameters():
        weight.mul_(factor)
    return result * factor


_RECIPES: dict[str, Callable[[bool], Example]] = {
    "deformable_detr": _deformable_detr,
    "rt_detr_v2": _rt_detr_v2,
    "d_fine": _d_fine,
    "mask2former": _mask2former,
    "minilm": _minilm,
    "modernbert": _modernbert,
    "smollm2": _smollm2,
    "dinov2_small": _dinov2_small,
}
NAMES = tuple(_RECIPES)


def build(name: str, small: bool = False) -> Example:
    """One of `NAMES`, the same on every call. `small` keeps the architecture, with fewer layers and smaller inputs."""
    if name not in _RECIPES:
        raise ValueError(f"no model is called {name!r}; there are {', '.join(NAMES)}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        example = _RECIPES[name](small)
    example.network.eval().requires_grad_(False)
    return example
