from typing import NamedTuple

import pytest

from ortops._cli import main
from tests.files.models import encoder, save


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds `model.onnx`."""
    monkeypatch.chdir(tmp_path)
    save(encoder(), tmp_path / "model.onnx")

    def run(*arguments):
        capfd.readouterr()
        return Result(main([str(argument) for argument in arguments]), *capfd.readouterr())

    return run
