"""Whatever happens while an output is replaced, every model in the folder keeps its own weights."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortops
from tests.files.models import contents, parse, run, save

OLD, NEW = 7, -10


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds two sources, whose graphs and weights give a third result if they are mixed up."""
    monkeypatch.chdir(tmp_path)
    Path("sources").mkdir()
    for name, operator, weight in [("old", "Add", 5), ("new", "Sub", 12)]:
        text = f"g (float[512] x) => (float[512] y) {{ y = {operator}(x, w) }}"
        save(parse(text, w=np.full(512, weight, np.float32)), Path(f"sources/{name}"), external=True)


def answer(path):
    return run(path, {"x": np.full(512, 2, np.float32)})[0][0]


def written():
    return {path.name for path in Path().iterdir()} - {"sources"}


def around_each_step(monkeypatch, action):
    """Call `action` after each change to a folder."""

    def followed(real):
        def step(*arguments, **keywords):
            real(*arguments, **keywords)
            action()

        return step

    for name in ("replace", "link", "unlink"):
        monkeypatch.setattr(os, name, followed(getattr(os, name)))


def test_the_output_is_a_whole_model_at_every_step(monkeypatch):
    ortops.fuse("sources/old", "out")
    seen = []
    around_each_step(monkeypatch, lambda: seen.append(answer("out")))
    ortops.fuse("sources/new", "out")
    assert set(seen) == {OLD, NEW}
    assert written() == {"out", "out.data"}


def test_ctrl_c_waits_for_the_last_rename(monkeypatch):
    ortops.fuse("sources/old", "out")
    around_each_step(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ortops.fuse("sources/new", "out")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (answer("out"), written()) == (NEW, {"out", "out.data"})


@pytest.mark.parametrize("failing", [1, 2])
def test_a_failed_rename_changes_nothing(monkeypatch, failing):
    ortops.fuse("sources/old", "out")
    before, calls, real = contents(Path()), iter(range(1, 9)), os.replace

    def replace(*arguments):
        if next(calls) == failing:
            raise OSError(5, "Input/output error")
        real(*arguments)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="cannot write out: Input/output"):
        ortops.fuse("sources/new", "out")
    assert contents(Path()) == before


def test_a_file_system_without_hard_links(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    for source in ("old", "new"):
        ortops.fuse(f"sources/{source}", "out")
    assert (answer("out"), written()) == (NEW, {"out", "out.1.data"})


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_an_earlier_output_keeps_its_weights(keep):
    ortops.fuse("sources/old", "out")
    keep("out", "kept")
    for _ in range(3):
        ortops.fuse("sources/new", "out")
        assert (answer("kept"), answer("out"), len(written())) == (OLD, NEW, 4)


def test_a_name_that_another_model_misses_is_not_taken():
    ortops.fuse("sources/old", "out")
    Path("out").rename("kept"), Path("out.data").rename("kept.data")
    ortops.fuse("sources/new", "out")
    assert "out.data" not in written()


def test_a_stranger_with_the_name_of_the_data_is_left_alone():
    Path("out.data").write_text("notes")
    ortops.fuse("sources/new", "out")
    assert (answer("out"), Path("out.data").read_text()) == (NEW, "notes")


def test_weights_go_with_the_output_that_they_served():
    ortops.fuse("sources/old", "out")
    ortops.fuse(onnx.load("sources/new"), "out")
    assert (answer("out"), written()) == (NEW, {"out"})


def test_any_thread_can_write():
    with ThreadPoolExecutor() as pool:
        pool.submit(ortops.fuse, "sources/new", "out").result()
    assert answer("out") == NEW


def has_unnamed_files():
    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        return False
    return True


@pytest.mark.parametrize("unnamed", [False, True])
def test_a_process_that_is_stopped_leaves_nothing(unnamed):
    ortops.fuse("sources/old", "out")
    before = contents(Path())
    stop = signal.SIGKILL if unnamed and has_unnamed_files() else signal.SIGTERM
    script = f"""if True:
        import os, signal, ortops
        {"" if unnamed else "vars(os).pop('O_TMPFILE', None)"}
        os.fsync = lambda _: signal.raise_signal({stop:d})
        ortops.lower("sources/new", "out")"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (3 if sys.platform == "win32" else -stop, b"")
    assert contents(Path()) == before


@pytest.mark.parametrize(
    "name", ["d:m.onnx", "\\m.onnx", "..\\m.onnx", "a..b", "m.", "#1.onnx", "a\nb", " m ", "é" * 127], ids=range(9)
)
def test_any_name_can_be_read_back(name):
    if sys.platform == "win32" and name not in ("a..b", "#1.onnx"):
        pytest.skip("needs a name that Windows allows")
    for source in ("old", "new"):
        ortops.fuse(f"sources/{source}", name)
    assert len(written()) == 2
    assert answer(name) == answer(onnx.load(name)) == answer(ortops.fuse(name)[0]) == NEW


@pytest.mark.parametrize(
    ("name", "cause"),
    [("m.ort", "own .ort"), ("M.ORT", "own .ort"), ("m.json", "for text"), ("m\udcff.onnx", "UTF-8")],
    ids=range(4),
)
def test_a_name_that_readers_mistake_is_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        ortops.fuse("sources/old", name)
    assert not written()
