"""Exports two models, fuses them, and shows each file's speed and error. `make demo` runs this."""

from __future__ import annotations

import functools
import logging
import statistics
import tempfile
import time
import timeit
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import onnxruntime
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import ortops

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
SHORT_TEXTS = [
    "How do I keep bread from going stale?",
    "The ferry is late again.",
    "Why does the sea rise and fall twice a day?",
    "Please send me the invoice for March.",
    "A heron stood in the shallows for an hour without moving, and then it caught two fish in a minute.",
    "If the printer shows a paper jam and there is no paper in it, clean the rollers behind the rear door.",
]
PASSAGE = """
The tide is the sea's answer to the pull of the Moon and, less strongly, of the Sun. The water on the side of the Earth
that faces the Moon is drawn a little harder than the planet's centre, and the water on the far side a little less, so
there are two bulges, and most coasts pass through both of them in a day. Because the Moon moves on while the Earth
turns, high water comes about fifty minutes later each day. At new and full moon the Sun pulls along the same line, and
the range between high and low water is at its greatest. A week later the two pull at right angles, and the range is
small. The shape of the coast matters as much as the sky does. In the open ocean the surface rises by less than a metre,
but a bay that narrows towards its head gathers the same water into ever less room, and there the range can exceed ten
metres. Some enclosed seas have almost no tide at all. Wind and air pressure add their own share, which no table can
foretell: a deep low that arrives together with a spring tide may lift the sea over walls that have stood for a century.
People who live from the shore plan their days around all this. Fishing boats leave a drying harbour on the ebb and
cannot return until the flood. Oyster growers walk out to their racks in the two hours around low water. Pilots bring
the deepest ships upriver on the top of the tide, with little more than a metre under the keel. Wading birds follow the
edge of the water out and in, and sleep when the mud is covered, whether it is noon or midnight. Anyone who walks out
over the sands should know when the water turns, because it comes back along the hidden channels first, and closes the
way home long before it reaches their feet.
"""
# Questions and passages of many lengths, as a search index gets them.
TEXTS = [*SHORT_TEXTS, *(". ".join(PASSAGE.split(". ")[:count]) for count in (1, 2, 3, 4, 5, 7, 9, 11, 13, 15))]
# The feature maps that Deformable DETR makes of an 800 x 1066 image.
LEVELS = [(100, 134), (50, 67), (25, 34), (13, 17)]
ROUNDS = 5
STOCK = "the plain export"


class Embedder(nn.Module):
    """Mean pooling over an unmodified `transformers` model."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return F.normalize((tokens * attention_mask[..., None]).sum(1), dim=-1)


class DeformableLayer(nn.Module):
    """Deformable DETR's attention in plain PyTorch, as detectors spell it: 8 heads, 4 points on each level."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets, self.weights = nn.Linear(256, 8 * len(LEVELS) * 4 * 2), nn.Linear(256, 8 * len(LEVELS) * 4)
        self.values, self.output = nn.Linear(256, 256), nn.Linear(256, 256)
        nn.init.normal_(self.offsets.bias, std=3)  # a trained layer looks a few pixels around

    def forward(self, features: Tensor, centres: Tensor) -> Tensor:
        batch, pixels, _ = features.shape
        sides = torch.tensor([[width, height] for height, width in LEVELS], dtype=torch.float32)
        offsets = self.offsets(features).view(batch, pixels, 8, len(LEVELS), 4, 2)
        grids = 2 * (centres[:, :, None, None, None] + offsets / sides[:, None]) - 1
        weights = self.weights(features).view(batch, pixels, 8, -1).softmax(-1)
        maps = self.values(features).view(batch, pixels, 8, 32).split([h * w for h, w in LEVELS], dim=1)
        samples = [
            F.grid_sample(
                maps[level].flatten(2).transpose(1, 2).reshape(batch * 8, 32, height, width),
                grids[:, :, :, level].transpose(1, 2).flatten(0, 1),
                align_corners=False,
            )
            for level, (height, width) in enumerate(LEVELS)
        ]
        mixed = (torch.cat(samples, -1) * weights.transpose(1, 2).reshape(batch * 8, 1, pixels, -1)).sum(-1)
        result: Tensor = self.output(mixed.view(batch, 256, pixels).transpose(1, 2))
        return result


def compare(model: nn.Module, inputs: Mapping[str, Tensor], ways: Mapping[str, Any], **export_options: Any) -> None:
    """`ways` holds the options of each `fuse`, by the command that does the same."""
    with torch.no_grad():
        expected = model.eval()(**inputs)
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
    with tempfile.TemporaryDirectory() as folder:
        stock, fast = Path(folder, "model.onnx"), Path(folder, "fast.onnx")
        torch.onnx.export(model, tuple(inputs.values()), stock, verbose=False, external_data=False, **export_options)
        sessions = {STOCK: onnxruntime.InferenceSession(stock)}
        for label, options in ways.items():
            ortops.fuse(stock, fast, **options)
            sessions[label] = ortops.InferenceSession(fast)
    seconds: dict[str, list[float]] = {label: [] for label in sessions}
    for _ in range(ROUNDS):
        for label, session in sessions.items():
            time.sleep(0.1)  # for the other session's threads to stop spinning
            seconds[label].append(min(timeit.repeat(functools.partial(session.run, None, feeds), number=1, repeat=2)))
    medians = {label: statistics.median(times) for label, times in seconds.items()}
    print(f"  {'':40}{'ms':>6}{'speed':>8}   error against PyTorch (1 - cosine)")
    for label, session in sessions.items():
        actual = torch.from_numpy(session.run(None, feeds)[0])
        error = (1 - F.cosine_similarity(actual.double(), expected.double(), dim=-1)).mean()
        print(f"  {label:40}{1000 * medians[label]:6.0f}{medians[STOCK] / medians[label]:7.1f}x   {error:.0e}")
    print()


def is_cached() -> bool:
    return all(isinstance(huggingface_hub.try_to_load_from_cache(MODEL, name), str) for name in MODEL_FILES)


def can_download() -> bool:
    """One short try. `from_pretrained` would go on trying for minutes."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(MODEL, "config.json"), timeout=5)
    except Exception:  # the types depend on the HTTP client that this version of the library uses
        return False
    return True


def embed_sentences() -> None:
    print(f"1. {MODEL}", flush=True)
    cached = is_cached()
    if not cached and not can_download():
        print("  Skipped: offline. Hugging Face cannot be reached, and the model is not in its cache.\n")
        return
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=cached)(
        TEXTS, padding=True, return_tensors="pt"
    )
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    lengths = inputs["attention_mask"].sum(1)
    print(f"  {len(TEXTS)} texts of {lengths.min()} to {lengths.max()} tokens; exporting ...", flush=True)
    model = Embedder(transformers.AutoModel.from_pretrained(MODEL, local_files_only=cached))
    ways = {
        "ortops fuse": {},
        "ortops fuse --unpad --precision float32": {"unpad": True, "precision": "float32"},
        "ortops fuse --unpad --precision int8": {"unpad": True, "precision": "int8"},
    }
    compare(model, inputs, ways, dynamic_shapes=[{0: "batch", 1: "tokens"}] * 2)


def attend_to_an_image() -> None:
    axes = [[(torch.arange(side) + 0.5) / side for side in level] for level in LEVELS]
    centres = torch.cat([torch.cartesian_prod(rows, columns).flip(1) for rows, columns in axes])[None]
    print("2. A deformable attention layer of a DETR encoder")
    print(f"  {centres.shape[1]} queries over {len(LEVELS)} feature maps; exporting ...", flush=True)
    inputs = {"features": torch.randn(1, centres.shape[1], 256), "centres": centres}
    compare(DeformableLayer(), inputs, {"ortops fuse": {}, "ortops fuse --precision int8": {"precision": "int8"}})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(0)
    embed_sentences()
    attend_to_an_image()
