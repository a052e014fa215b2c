"""Distillation, part two: train what distil_export.py wrote, without PyTorch. Run it again to go on."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import trange

import ortops

BATCH = 32
STEPS_BETWEEN_CHECKPOINTS = 50

Arrays = Mapping[str, NDArray[Any]]


def batch_for(step: int, data: Arrays) -> Arrays:
    """It depends on the step alone, so a resumed run sees the batches that it would have seen."""
    rows = np.random.default_rng(step).choice(len(data["target"]), BATCH, replace=False)
    longest = data["attention_mask"][rows].sum(1).max()
    tokens = {name: data[name][rows, :longest] for name in ("input_ids", "attention_mask")}
    return {**tokens, "target": data["target"][rows]}


def agreement(model: Path, data: Arrays) -> float:
    """The mean cosine between the model's embeddings and the teacher's, on some of the training sentences."""
    inputs = {name: data[name][::8] for name in ("input_ids", "attention_mask")}
    (embeddings,) = ortops.InferenceSession(model).run(None, inputs)
    return float((embeddings * data["target"][::8]).sum(1).mean())


def main(folder: Path, steps: int) -> None:
    data, checkpoint = dict(np.load(folder / "data.npz")), folder / "checkpoint.onnx"
    trainer = ortops.Trainer(checkpoint if checkpoint.exists() else folder / "step.onnx")
    losses = []
    for step in (progress := trange(trainer.steps, trainer.steps + steps, desc="training", unit="step")):
        losses.append(trainer.step(batch_for(step, data)))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if trainer.steps % STEPS_BETWEEN_CHECKPOINTS == 0 or len(losses) == steps:
            trainer.save(checkpoint)
    trainer.update_model(folder / "untrained.onnx", folder / "student.onnx", prefix="student.")
    before, after = (agreement(folder / name, data) for name in ("untrained.onnx", "student.onnx"))
    print(f"Loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(f"Cosine to the teacher on training sentences: {before:.3f} -> {after:.3f}")
    print(f"The trained model is {folder / 'student.onnx'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that distil_export.py filled")
    parser.add_argument("--steps", type=int, default=100, help="how many more steps to take (default: 100)")
    options = parser.parse_args()
    if not (options.folder / "step.onnx").is_file():
        parser.error(f"{options.folder} has no step.onnx; run distil_export.py first")
    if options.steps < 1:
        parser.error(f"--steps: expected 1 or more, got {options.steps}")
    main(options.folder, options.steps)
