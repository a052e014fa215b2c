"""Distillation, part one: export a two-layer student of all-MiniLM-L6-v2, with its loss and its optimizer.

    python examples/distil_export.py FOLDER    # needs PyTorch and transformers
    python examples/distil_train.py FOLDER     # needs neither

The student learns which sentences the teacher finds similar. The text is the Python reference that `help` shows.
"""

from __future__ import annotations

import argparse
import copy
import logging
import re
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from tqdm import tqdm

import ortops.export
import ortops.torch

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, LONGEST = 1024, 48
TEMPERATURE = 0.1


class Embedder(nn.Module):
    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return F.normalize((tokens * attention_mask[..., None]).sum(1), dim=-1)


class Distillation(nn.Module):
    """Student and teacher each rank the whole corpus by its similarity to a sentence. The loss is how they differ."""

    corpus: Tensor

    def __init__(self, student: Embedder, corpus: Tensor) -> None:
        super().__init__()
        self.student = student
        self.register_buffer("corpus", corpus)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, target: Tensor) -> Tensor:
        student, teacher = (F.linear(found, self.corpus) for found in (self.student(input_ids, attention_mask), target))
        return ortops.torch.kl_div_logits(student, teacher, temperature=TEMPERATURE)


def read_sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    found = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z]*(?: [\w,\"()’-]+){5,}\.", text))  # noqa: RUF001
    return list(found)[:SENTENCES]


def prepare() -> tuple[Distillation, dict[str, Tensor]]:
    """The model to train, with dropout on, and its data. The teacher's part is over after this."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEACHER)
    tokens = tokenizer(read_sentences(), padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
    data = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    bert = transformers.AutoModel.from_pretrained(TEACHER, add_pooling_layer=False)
    with torch.no_grad():
        batches = list(zip(*(tensor.split(64) for tensor in data.values()), strict=True))
        data["target"] = torch.cat([Embedder(bert)(*batch) for batch in tqdm(batches, "teacher", disable=None)])
    small = copy.deepcopy(bert)
    small.encoder.layer = nn.ModuleList([small.encoder.layer[0], small.encoder.layer[-1]])
    small.config.num_hidden_layers = 2
    return Distillation(Embedder(small), data["target"].clone()).train(), data


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=2e-4)


def export_step(model: Distillation, data: dict[str, Tensor], folder: Path) -> None:
    tokens = {0: "batch", 1: "tokens"}
    ortops.export.training_step(
        model,
        tuple(tensor[:2] for tensor in data.values()),
        folder / "step.onnx",
        optimizer=optimizer_for(model),
        dynamic_shapes=(tokens, tokens, {0: "batch"}),
    )
    np.savez(folder / "data.npz", allow_pickle=False, **{name: tensor.numpy() for name, tensor in data.items()})


def hush() -> None:
    """Silence the notes of the exporter and of `transformers`."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, data = prepare()
    print("Exporting the training step and the student ...")
    export_step(model, data, folder)
    ortops.export.to_onnx(
        model.student.eval(),
        (data["input_ids"][:2], data["attention_mask"][:2]),
        folder / "untrained.onnx",
        dynamic_shapes=[{0: "batch", 1: "tokens"}] * 2,
        optimize=False,  # keeps the weights' names, by which the trained ones find their places
    )
    print(f"Now run: python {Path(__file__).with_name('distil_train.py')} {folder}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the graphs and the data go")
    hush()
    torch.manual_seed(0)
    main(parser.parse_args().folder)
