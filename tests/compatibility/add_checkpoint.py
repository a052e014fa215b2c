"""Adds a checkpoint of the present format, unless there is one: `python -m tests.compatibility.add_checkpoint`.

Beside it go its weights and the losses of its next steps. Like the golden models, none is ever changed or removed.
"""

import tempfile
from pathlib import Path

import numpy as np

import ortops
from ortops._training.layout import FORMAT

FOLDER = Path(__file__).parent / "checkpoints"
STEPS = 3


def _export(path):
    import torch

    import ortops.export
    import ortops.torch

    class Student(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.projection = torch.nn.Linear(4, 4)

        def forward(self, x):
            hidden = self.projection(x)
            return ortops.torch.kl_div_logits(ortops.torch.attention(hidden, hidden, hidden, dropout_p=0.3), x)

    torch.manual_seed(0)
    model, x = Student(), torch.randn(2, 2, 5, 4)
    ortops.export.training_step(model, (x,), path, optimizer=torch.optim.AdamW(model.parameters(), lr=0.05))
    return x.numpy()


def add(checkpoint):
    with tempfile.TemporaryDirectory() as folder:
        x = _export(Path(folder, "step.onnx"))
        trainer = ortops.Trainer(Path(folder, "step.onnx"))
    for _ in range(STEPS):
        trainer.step({"x": x})
    trainer.save(checkpoint)
    weights = trainer.state_dict()
    np.savez(checkpoint.with_suffix(".npz"), x=x, losses=[trainer.step({"x": x}) for _ in range(STEPS)], **weights)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    if not (path := FOLDER / f"format-{FORMAT}.onnx").exists():
        add(path)
