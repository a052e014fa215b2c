import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import ortops
from tests.files.models import assert_close, contents, count, encoder, parse, run, save, tokens

LIBRARY = Path(ortops.get_library_path()).name
RELU = "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"


@pytest.fixture
def repository(cli):
    Path("repo/onnx").mkdir(parents=True)
    Path("repo/empty").mkdir()
    Path("repo/config.json").write_text("{}")
    save(encoder(), Path("repo/model.onnx"))
    onnx.save(encoder(1), "repo/onnx/large.onnx", save_as_external_data=True, location="large.onnx_data")
    save(parse(RELU), Path("repo/onnx/relu.onnx"))
    return Path("repo")


def listing(folder):
    return sorted(path.relative_to(folder) for path in Path(folder).rglob("*"))


def assert_fused(path, seed):
    assert count(onnx.load(path), "Attention") == 1
    assert_close(run(path, tokens(), ortops.InferenceSession), run(encoder(seed), tokens()))


def test_models_are_fused_and_the_rest_is_copied_under_the_same_names(cli, repository):
    before = contents(repository)
    result = cli("fuse", "repo", "-o", "new/parents/fast", "--require")
    assert (result.status, result.err) == (0, "")
    assert "onnx/large.onnx:\n  Fused 1 x Attention" in result.out
    assert listing("new/parents/fast") == listing("repo")
    assert_fused("new/parents/fast/model.onnx", 0)
    assert_fused("new/parents/fast/onnx/large.onnx", 1)
    assert Path("new/parents/fast/config.json").read_text() == "{}"
    assert contents(repository) == before


def test_the_links_of_a_download_cache_are_followed(cli, repository):
    Path("blobs").mkdir()
    for number, path in enumerate(contents(repository)):
        path.symlink_to(path.rename(f"blobs/{number}").resolve())
    Path("repo/onnx").symlink_to(Path("repo/onnx").rename("elsewhere").resolve())
    result = json.loads(cli("fuse", "repo", "-o", "fast", "--json").out)
    assert (list(result["models"]), result["copied"]) == (
        ["model.onnx", "onnx/large.onnx", "onnx/relu.onnx"],
        ["config.json"],
    )
    assert not any(path.is_symlink() for path in Path("fast").rglob("*"))
    assert_fused("fast/onnx/large.onnx", 1)


def test_models_that_share_weights_get_their_own_beside_any_stale_file(cli, repository):
    Path("repo/onnx/twin.onnx").write_bytes(Path("repo/onnx/large.onnx").read_bytes())
    Path("repo/onnx/twin.onnx.data").write_text("stale")
    assert cli("fuse", "repo", "-o", "repo/fast").status == 0
    for name in ("large", "twin"):
        assert_fused(f"repo/fast/onnx/{name}.onnx", 1)
    assert Path("repo/fast/onnx/twin.onnx.data").read_text() == "stale"


@pytest.mark.parametrize(
    ("spoil", "output", "cause"),
    [
        (lambda: Path("repo/onnx/z.onnx").write_text("hello"), "a/b", "repo/onnx/z.onnx is not an ONNX model"),
        (lambda: Path("repo/onnx/large.onnx_data").unlink(), "a/b", "'large.onnx_data' is missing"),
        (lambda: Path("repo/gone").symlink_to("nowhere"), "a/b", "repo/gone is a link to nothing"),
        (lambda: Path("repo/onnx/up").symlink_to(".."), "a/b", "a link to a folder that holds it"),
        (lambda: os.mkfifo("repo/pipe"), "a/b", "not a regular file"),
        (lambda: [path.unlink() for path in Path("repo").rglob("*.onnx")], "a/b", "no .onnx file"),
        (lambda: None, "repo", "cannot write repo: it exists"),
        (lambda: None, "model.onnx", "cannot write model.onnx: it exists"),
        (lambda: None, "model.onnx/a/b", "cannot write model.onnx/a/b"),
    ],
)
def test_a_failure_leaves_nothing(cli, repository, spoil, output, cause):
    spoil()
    before = listing(".")
    result = cli("fuse", "repo", "-o", output)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert cause in result.err.replace(os.sep, "/")
    assert listing(".") == before


def test_sigterm_leaves_nothing_and_a_terminal_has_seen_progress(repository):
    program = """if True:
        import runpy, shutil, signal
        shutil.copy = lambda *_: signal.raise_signal(signal.SIGTERM)
        runpy.run_module("ortops", run_name="__main__")"""
    before, (ours, theirs) = listing("."), os.openpty()
    done = subprocess.run([sys.executable, "-c", program, "fuse", "repo", "-o", "a/b"], stderr=theirs, check=False)
    assert (done.returncode, listing(".")) == (-15, before)
    assert b"model.onnx (1 of 3)" in os.read(ours, 4096)
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize("source", ["plain", "plain/relu.onnx"])
def test_require_fails_and_writes_nothing_when_nothing_fuses(cli, source):
    Path("plain").mkdir()
    save(parse(RELU), Path("plain/relu.onnx"))
    before = listing(".")
    result = cli("fuse", source, "-o", "out", "--require")
    assert (result.status, "Nothing to fuse" in result.out, listing(".")) == (1, True, before)
    assert json.loads(cli("fuse", source, "-o", "out", "--require", "--json").out)["output"] is None
    assert cli("fuse", source, "-o", "out").status == 0
    assert cli("fuse", "model.onnx", "-o", "fast.onnx", "--require").status == 0


@pytest.mark.parametrize(
    ("decoder", "library"),
    [
        ({"filename": "model.onnx", "session_options": {"log_id": "x"}}, LIBRARY),
        ({"pipeline": [{"first": {"filename": "onnx/large.onnx"}}]}, LIBRARY),
        ({"filename": "onnx/relu.onnx"}, None),
        ({"filename": "model.onnx", "session_options": {"custom_ops_library": "theirs.so"}}, "theirs.so"),
    ],
)
def test_a_folder_for_genai_gets_the_library(cli, repository, decoder, library):
    Path("repo/genai_config.json").write_text(json.dumps({"model": {"type": "llama", "decoder": decoder}}))
    result = cli("fuse", "repo", "-o", "fast")
    options = json.loads(Path("fast/genai_config.json").read_text())["model"]["decoder"].get("session_options", {})
    assert options.get("custom_ops_library") == library
    assert options.items() >= decoder.get("session_options", {}).items()
    assert Path("fast", LIBRARY).exists() == (library == LIBRARY)
    assert ("will not be used" in result.out) == (library == "theirs.so")
