"""What differs on Windows: open files, drives, the console and the environment. Each test holds on Linux too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ortops
from tests.files.models import assert_close, contents, encoder, run, save, tokens

only_on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])
def test_an_output_that_is_open_is_replaced_or_left_whole(external):
    for seed in (0, 1):
        save(encoder(seed), Path(f"{seed}.onnx"), external)
    ortops.fuse("0.onnx", "out.onnx")
    before = contents(Path())
    with Path("out.onnx").open("rb"):
        if sys.platform == "win32":
            with pytest.raises(PermissionError, match=r"cannot write out\.onnx: .*another program has it open"):
                ortops.fuse("1.onnx", "out.onnx")
            assert contents(Path()) == before
        else:
            ortops.fuse("1.onnx", "out.onnx")
    ortops.fuse("1.onnx", "out.onnx")
    assert contents(Path()).keys() == before.keys()
    assert_close(run("out.onnx", tokens(), ortops.InferenceSession), run(encoder(1), tokens()))


def test_a_live_session_keeps_its_weights_when_its_file_is_replaced():
    ortops.fuse(save(encoder(0), Path("0.onnx"), external=True), "out.onnx")
    session = ortops.InferenceSession("out.onnx")
    ortops.fuse(save(encoder(1), Path("1.onnx"), external=True), "out.onnx")
    assert_close(session.run(None, tokens()), run(encoder(0), tokens()))
    assert_close(run("out.onnx", tokens(), ortops.InferenceSession), run(encoder(1), tokens()))


@pytest.mark.parametrize("encoding", ["cp1252", "cp437"])
def test_a_console_that_is_not_utf_8_gets_lines_that_run(encoding):
    save(encoder(), Path("模型.onnx"), external=True)
    command = [sys.executable, "-m", "ortops", "fuse", "模型.onnx", "-o", "快.onnx"]
    done = subprocess.run(command, env={**os.environ, "PYTHONIOENCODING": encoding}, capture_output=True, check=True)
    namespace = {}
    exec("\n".join(done.stdout.decode(encoding).splitlines()[-2:]), namespace)
    assert_close(namespace["session"].run(None, tokens()), run(encoder(), tokens()))


@pytest.mark.parametrize("variable", ["ORTOPS_ISA", "ORTOPS_MATMUL"])
def test_the_library_sees_a_variable_that_is_set_after_it_was_loaded(variable, monkeypatch):
    ortops.register()
    monkeypatch.setenv(variable, "abacus")
    with pytest.raises(Exception, match=f"{variable}.*abacus"):
        ortops.register()


@only_on_windows
def test_paths_may_name_a_drive_in_any_way(tmp_path):
    source = save(encoder(), tmp_path / "m.onnx", external=True)
    for output in (f"{tmp_path.drive}a.onnx", f"{tmp_path.as_posix().lower()}/b.onnx", rf"\\?\{tmp_path}\c.onnx"):
        ortops.fuse(source, output)
    for name in "abc":
        assert_close(run(f"{name}.onnx", tokens(), ortops.InferenceSession), run(encoder(), tokens()))


@only_on_windows
@pytest.mark.parametrize("spelling", [str.upper, r"\\?\{}".format], ids=["capitals", "extended"])
def test_the_weights_of_the_input_are_known_by_any_name(tmp_path, spelling):
    save(encoder(), tmp_path / "m.onnx", external=True)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="weights of the input"):
        ortops.fuse("m.onnx", spelling(str(tmp_path / "m.onnx.data")))
    assert contents(tmp_path) == before
