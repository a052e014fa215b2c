"""`ortops.Trainer`: checkpoints, bad input, and getting the weights out."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import ortops
from ortops._training.layout import FORMAT
from ortops.export import to_onnx, training_step
from tests.training import models
from tests.training.models import feeds_of, varying


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A training step with dropout on and a frozen layer."""
    torch.manual_seed(0)
    model, example = models.language_model("bert", dropout=0.2), models.sentences()
    model.net.bert.encoder.layer[0].output.requires_grad_(False)
    path = tmp_path_factory.mktemp("bert") / "step.onnx"
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    training_step(model, example, path, optimizer=optimizer, **varying(example, 0, 1))
    return path, model


def batches(count):
    return [feeds_of(models.sentences(2 + step % 2)) for step in range(count)]


def threads(count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count
    return options


def test_resuming_gives_the_same_bits_as_not_stopping(bert, tmp_path):
    steady, stopped, course = ortops.Trainer(bert[0]), ortops.Trainer(bert[0]), batches(6)
    for index, batch in enumerate(course):
        if index == 2:
            steady.set_learning_rate(0.003)
            stopped.set_learning_rate(0.003)
        stopped.save(tmp_path / "checkpoint")
        stopped = ortops.Trainer(tmp_path / "checkpoint")
        assert stopped.step(batch) == steady.step(batch)
    np.testing.assert_equal(stopped.state_dict(), steady.state_dict())
    assert (stopped.steps, stopped.learning_rates) == (6, (0.003,))
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint"]


@pytest.mark.parametrize("copied", [lambda trainer: pickle.loads(pickle.dumps(trainer)), copy.deepcopy])
def test_a_copy_goes_on_like_the_original_and_apart_from_it(bert, copied):
    original, (first, second) = ortops.Trainer(bert[0], threads(1)), batches(2)
    original.step(first)
    original.set_learning_rate(0.003)
    twin = copied(original)
    loss = twin.step(second)
    assert (original.steps, twin.steps) == (1, 2)
    assert original.step(second) == loss
    np.testing.assert_equal(twin.state_dict(), original.state_dict())


def test_each_step_has_other_masks(bert):
    trainer, (batch,) = ortops.Trainer(bert[0], threads(1)), batches(1)
    trainer.set_learning_rate(0)
    before = trainer.state_dict()
    assert len({trainer.step(batch) for _ in range(5)}) == 5
    np.testing.assert_equal(trainer.state_dict(), before)


def test_the_state_dict_is_a_copy(bert):
    trainer = ortops.Trainer(bert[0])
    for array in trainer.state_dict().values():
        array[...] = 7
    models.assert_same_weights(trainer, bert[1], tolerance=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda feeds: list(feeds.values()), TypeError, "expected a dict"),
        (lambda feeds: {"inputs_0": feeds["inputs_0"]}, ValueError, "expected the keys.*inputs_2"),
        (lambda feeds: {**feeds, "ortops/steps": np.array(9)}, ValueError, "expected the keys"),
        (lambda feeds: {**feeds, "inputs_1": feeds["inputs_1"] * 1.0}, TypeError, "inputs_1.*int64, got float64"),
        (lambda feeds: {**feeds, "inputs_1": feeds["inputs_1"][0]}, ValueError, "inputs_1.*expected shape"),
        (lambda feeds: {**feeds, "inputs_2": feeds["inputs_2"][:1]}, ValueError, "inputs_2.*'axis0' to be 2"),
        (lambda feeds: {**feeds, "inputs_0": feeds["inputs_0"] + 99}, RuntimeError, "out of data bounds"),
    ],
)
def test_a_wrong_feed_leaves_the_state_as_it_was(bert, change, error, message):
    upset, steady, (batch,) = ortops.Trainer(bert[0]), ortops.Trainer(bert[0]), batches(1)
    assert upset.step(batch) == steady.step(batch)
    with pytest.raises(error, match=message):
        upset.step(change(batch))
    assert upset.step({name: np.asfortranarray(array) for name, array in batch.items()}) == steady.step(batch)
    np.testing.assert_equal(upset.state_dict(), steady.state_dict())


@pytest.mark.parametrize(
    ("rate", "group", "error", "message"),
    [
        (-1, None, ValueError, "rate: expected a finite"),
        (float("nan"), None, ValueError, "rate: expected a finite"),
        ("0.1", None, TypeError, "rate: expected a number, got str"),
        ([0.1], None, TypeError, "rate: expected a number, got list"),
        (0.1, 1, ValueError, "group: expected 0 to 0"),
        (0.1, 0.0, TypeError, "group: expected an integer or None, got float"),
    ],
)
def test_a_wrong_learning_rate(bert, rate, group, error, message):
    trainer = ortops.Trainer(bert[0])
    with pytest.raises(error, match=message):
        trainer.set_learning_rate(rate, group)
    assert trainer.learning_rates == (0.01,)


def test_damaged_files_are_refused(bert, tmp_path):
    content, path = bert[0].read_bytes(), tmp_path / "checkpoint"
    weights = bert[1].net.bert.embeddings.word_embeddings.weight.detach().numpy().tobytes()
    flipped = content.replace(weights, weights[:-1] + bytes([weights[-1] ^ 1]))
    rewired = content.replace(b"\x22\x03Sub", b"\x22\x03Add", 1)
    for damaged in (b"", content[: len(content) // 2], content[:-1], flipped, rewired):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="checkpoint"):
            ortops.Trainer(path)


def test_other_files_are_told_apart(bert, tmp_path):
    proto, path = onnx.load(bert[0]), tmp_path / "m.onnx"
    (header,) = (entry for entry in proto.metadata_props if entry.key == "ortops.training")
    header.value = json.dumps({"format": FORMAT + 1})
    onnx.save(proto, path)
    with pytest.raises(ValueError, match=f"format version {FORMAT + 1}.* upgrade"):
        ortops.Trainer(path)
    del proto.metadata_props[:]
    onnx.save(proto, path)
    with pytest.raises(ValueError, match="not a training step"):
        ortops.Trainer(path)


def test_a_failed_save_keeps_the_old_checkpoint(bert, tmp_path, monkeypatch):
    trainer, path = ortops.Trainer(bert[0]), tmp_path / "checkpoint"
    trainer.save(path)
    trainer.step(*batches(1))

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        trainer.save(path)
    assert ortops.Trainer(path).steps == 0 and list(tmp_path.iterdir()) == [path]


def test_a_checkpoint_of_two_files_never_overwrites_its_data(bert, tmp_path, monkeypatch):
    trainer = ortops.Trainer(bert[0])
    monkeypatch.setattr("ortops._files.writing._LIMIT", 1000)
    for data in ("run.data", "run.1.data", "run.data"):
        trainer.step(*batches(1))
        trainer.save(tmp_path / "run")
        assert {file.name for file in tmp_path.iterdir()} == {"run", data}
    np.testing.assert_equal(ortops.Trainer(tmp_path / "run").state_dict(), trainer.state_dict())


def test_a_renamed_checkpoint_keeps_its_data(bert, tmp_path, monkeypatch):
    trainer = ortops.Trainer(bert[0])
    monkeypatch.setattr("ortops._files.writing._LIMIT", 1000)
    trainer.save(tmp_path / "run")
    (tmp_path / "run").rename(tmp_path / "best")
    for data in ("run.1.data", "run.2.data", "run.1.data"):
        trainer.step(*batches(1))
        trainer.save(tmp_path / "run")
        assert {file.name for file in tmp_path.iterdir()} == {"best", "run.data", "run", data}
    assert [ortops.Trainer(tmp_path / name).steps for name in ("best", "run")] == [0, 3]


def test_training_needs_no_pytorch(bert, tmp_path):
    np.savez(tmp_path / "batch.npz", **batches(1)[0])
    script = (
        "import sys; sys.modules['torch'] = None; import numpy, ortops; trainer = ortops.Trainer(sys.argv[1]);"
        "trainer.step(numpy.load('batch.npz')); trainer.save('checkpoint')"
    )
    subprocess.run([sys.executable, "-c", script, bert[0]], cwd=tmp_path, check=True)
    assert ortops.Trainer(tmp_path / "checkpoint").steps == 1


def test_trained_weights_go_into_an_inference_model(tmp_path):
    model, batch = models.classifier(nn.BatchNorm1d(8), nn.LayerNorm(8)), models.labelled()
    training_step(model, batch, tmp_path / "step", optimizer=torch.optim.SGD(model.parameters(), lr=0.5))
    for name, optimize in {"named": False, "merged": True}.items():
        to_onnx(model.net.eval(), batch[:1], tmp_path / name, input_names=["x"], optimize=optimize)
    trainer = ortops.Trainer(tmp_path / "step")
    for _ in range(3):
        trainer.step(feeds_of(batch))

    trainer.update_model(tmp_path / "named", tmp_path / "trained", prefix="net.")
    model.load_state_dict({name: torch.from_numpy(array) for name, array in trainer.state_dict().items()})
    (output,) = ortops.InferenceSession(tmp_path / "trained").run(None, {"x": batch[0].numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model.net(batch[0]))

    # The optimizer keeps one copy of the two norms' equal weights, so they could not be told apart afterwards.
    for source, prefix in (("merged", "net."), ("named", "")):
        with pytest.raises(ValueError, match="optimize=False"):
            trainer.update_model(tmp_path / source, tmp_path / "wrong", prefix=prefix)
    assert not (tmp_path / "wrong").exists()
