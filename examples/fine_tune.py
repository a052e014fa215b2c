"""Fine-tune all-MiniLM-L6-v2 as a sentence classifier, evaluate it, and turn it into an int8 file for serving.

The task is to tell what a line of Python's own documentation is about. PyTorch and transformers serve the export alone:
`train` and `deploy` need neither.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tqdm import trange

import ortops
import ortops.export

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The label of a docstring is the subject of its module.
SUBJECTS = {
    "numbers": ("math", "cmath", "statistics", "decimal", "random"),
    "files": ("os.path", "pathlib", "shutil", "tarfile", "zipfile", "tempfile"),
    "networks": ("socket", "http.client", "ftplib", "smtplib", "imaplib"),
    "threads": ("threading", "queue", "concurrent.futures.thread", "asyncio.locks", "asyncio.tasks"),
}
INPUTS = ("input_ids", "attention_mask")
BATCH, ACCUMULATE, LONGEST = 8, 2, 32
RATE = 2e-4

Arrays = Mapping[str, NDArray[Any]]


def summaries_in(name: str) -> Iterator[str]:
    """The first paragraph of the docstring of each public function and method in a module."""
    module = importlib.import_module(name)
    for owner in (module, *filter(inspect.isclass, vars(module).values())):
        for key, member in vars(owner).items():
            words = str(member.__doc__).strip().split("\n\n")[0].split()
            if inspect.isroutine(member) and not key.startswith("_") and len(words) >= 5:
                yield " ".join(words)


def read_data() -> tuple[Arrays, Arrays]:
    """Four fifths of the sentences to train on, and one to test."""
    labels = {
        text: label for label, names in enumerate(SUBJECTS.values()) for name in names for text in summaries_in(name)
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(list(labels), padding=True, truncation=True, max_length=LONGEST, return_tensors="np")
    data = {**{name: tokens[name] for name in INPUTS}, "labels": np.array(list(labels.values()), np.int64)}
    order = np.random.default_rng(0).permutation(len(labels))
    return rows_of(data, order[len(order) // 5 :]), rows_of(data, order[: len(order) // 5])


def rows_of(data: Arrays, rows: NDArray[Any]) -> Arrays:
    longest = data["attention_mask"][rows].sum(1).max()
    return {**{name: data[name][rows, :longest] for name in INPUTS}, "labels": data["labels"][rows]}


def export(data: Arrays, folder: Path) -> None:
    """Write the training step, and the inference file from the same weights."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(SUBJECTS))
    example = {name: torch.from_numpy(array[:2]) for name, array in data.items()}
    axes = {name: {0: "batch", 1: "tokens"} for name in INPUTS}
    ortops.export.training_step(
        model.train(),
        (),
        folder / "step.onnx",
        kwargs=example,
        dynamic_shapes={**axes, "labels": {0: "batch"}},
        optimizer=torch.optim.AdamW(model.parameters(), lr=RATE),
        max_grad_norm=1.0,
        accumulate=ACCUMULATE,
    )
    inputs = {name: example[name] for name in INPUTS}
    torch.onnx.export(model.eval(), (), folder / "untrained.onnx", kwargs=inputs, dynamic_shapes=axes, verbose=False)


def train(trainer: ortops.Trainer, data: Arrays, test: Arrays, steps: int) -> None:
    before, random = trainer.evaluate(test), np.random.default_rng(0)
    for step in trange(steps, desc="training", unit="step", disable=None):
        trainer.set_learning_rate(RATE * (1 - step / steps))
        for _ in range(ACCUMULATE):
            trainer.step(rows_of(data, random.choice(len(data["labels"]), BATCH, replace=False)))
    print(f"Loss on {len(test['labels'])} other sentences: {before:.3f} -> {trainer.evaluate(test):.3f}")


def deploy(trainer: ortops.Trainer, test: Arrays, folder: Path) -> None:
    trainer.update_model(folder / "untrained.onnx", folder / "trained.onnx")
    ortops.fuse(folder / "trained.onnx", folder / "int8.onnx", unpad=True, precision="int8")
    for path in (folder / name for name in ("untrained.onnx", "trained.onnx", "int8.onnx")):
        (logits,) = ortops.InferenceSession(path).run(None, {name: test[name] for name in INPUTS})
        print(f"{np.mean(logits.argmax(1) == test['labels']):6.1%} right: {path}")


def main(folder: Path, steps: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    data, test = read_data()
    print("Exporting the training step and the inference file ...")
    export(data, folder)
    trainer = ortops.Trainer(folder / "step.onnx")
    train(trainer, data, test, steps)
    deploy(trainer, test, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("--steps", type=int, default=60, help="how many updates to make (default: 60)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps: expected 1 or more, got {options.steps}")
    warnings.simplefilter("ignore")  # the notes of the exporter and of transformers
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(0)
    main(options.folder, options.steps)
