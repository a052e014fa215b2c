import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortops
from ortops import _native
from tests.files.models import assert_close, contents, count, encoder, parse, run, save, tokens

RELU = "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"


def test_fuse_ends_with_two_lines_that_run_the_result(cli):
    result = cli("fuse", "model.onnx", "-o", ".\\it's é.onnx" if os.name == "nt" else 'it\'s "é".onnx')
    assert (result.status, result.err) == (0, "")
    assert "1 x Attention" in result.out
    assert "CPU" in result.out
    namespace = {}
    exec("\n".join(result.out.splitlines()[-2:]), namespace)
    assert_close(namespace["session"].run(None, tokens()), run(encoder(), tokens()))


def test_fuse_and_lower_speak_json(cli):
    fused = json.loads(cli("fuse", "model.onnx", "-o", "fast.onnx", "--json").out)
    assert (fused["counts"], fused["output"]) == ({"Attention": 1}, "fast.onnx")
    assert json.loads(cli("lower", "fast.onnx", "-o", "plain.onnx", "--json").out)["lowered"] == {"Attention": 1}
    assert count(onnx.load("plain.onnx"), "Attention") == 0


@pytest.mark.parametrize("command", ["fuse", "lower"])
def test_nothing_to_do_is_a_success(cli, command):
    result = cli(command, save(parse(RELU), Path("relu.onnx")), "-o", "out.onnx")
    assert result.status == 0
    assert f"Nothing to {command}" in result.out
    assert count(onnx.load("out.onnx"), "Relu") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "COMMAND"),
        ("fuse model.onnx", "-o"),
        ("fuse gone.onnx -o out.onnx", "gone.onnx is missing"),
        ("fuse model.onnx -o no/out.onnx", "cannot write no/out.onnx"),
        ("lower text.onnx -o model.onnx", "not an ONNX model"),
        ("verify model.onnx text.onnx", "not an ONNX model"),
        ("verify model.onnx relu.onnx", "different inputs"),
        ("verify model.onnx model.onnx --tolerance nan", "--tolerance"),
        ("verify model.onnx model.onnx --shape nonsense", "input_ids=4x128"),
        ("verify model.onnx model.onnx --shape ids=2x3", "the inputs are input_ids, attention_mask"),
        ("verify model.onnx model.onnx --shape input_ids=2x3x4", "[batch, length], got 2x3x4"),
        ("verify model.onnx model.onnx --inputs text.onnx", "not an .npz"),
        ("verify model.onnx model.onnx --inputs stray.npz", "'pixels', which is not an input"),
        ("verify model.onnx model.onnx --inputs fractions.npz", "cannot hold"),
        ("verify model.onnx model.onnx --inputs beyond.npz", "failed on the inputs input_ids 1x1"),
        ("verify unknown.onnx unknown.onnx", "cannot load"),
        ("bench unknown.onnx", "cannot load"),
        ("bench model.onnx --runs 0", "--runs"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(cli, tmp_path, arguments, cause):
    Path("text.onnx").write_text("hello")
    save(parse(RELU), Path("relu.onnx"))
    save(parse(RELU.replace("Relu", "Unknown")), Path("unknown.onnx"))
    np.savez("stray.npz", pixels=np.ones(3))
    np.savez("fractions.npz", input_ids=[[0.5]])
    np.savez("beyond.npz", input_ids=[[999]])
    before = contents(tmp_path)
    result = cli(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err.replace(os.sep, "/")
    assert contents(tmp_path) == before


def test_names_cannot_steer_the_terminal(cli):
    model = parse(RELU)
    model.graph.output[0].name = model.graph.node[0].output[0] = "y\x1b[2J\n"
    save(model, Path("odd.onnx"))
    for result in (cli("verify", "odd.onnx", "odd.onnx"), cli("verify", "odd.onnx", "\x1b[2J")):
        assert "\x1b" not in result.out + result.err
        assert "\\x1b[2J" in result.out + result.err


def test_bench_reports_each_model_against_the_first(cli):
    cli("fuse", "model.onnx", "-o", "fast.onnx")
    result = cli("bench", "model.onnx", "fast.onnx", "--runs", 3, "--shape", "length=16", "--threads", 1, "--json")
    first, second = json.loads(result.out)["models"]
    assert result.err == "", "progress is for terminals"
    assert (second["runs"], second["inputs"]["input_ids"]) == (3, [2, 16])
    assert second["speedup"] == first["median_ms"] / second["median_ms"]


def test_bench_charges_memory_to_the_model_that_used_it(cli):
    hungry = "g (float[1] x) => (float[N] y) <int64[1] size = {SIZE}> { y = Expand(x, size) }"
    for name, size in {"large.onnx": 2**25, "small.onnx": 1}.items():
        save(parse(hungry.replace("SIZE", str(size))), Path(name))
    rows = cli("bench", "large.onnx", "small.onnx", "--runs", 1).out.splitlines()[-2:]
    large, small = (int(row.split(" MiB")[0].split()[-1]) for row in rows)
    assert large - small > 100


@pytest.mark.usefixtures("cli")
def test_bench_shows_progress_on_a_terminal():
    ours, theirs = os.openpty()
    subprocess.run([sys.executable, "-m", "ortops", "bench", "model.onnx", "--runs", "1"], stderr=theirs, check=True)
    os.write(theirs, b"end")
    assert b"model.onnx" in os.read(ours, 4096)
    os.close(ours), os.close(theirs)


def python_m_ortops(*arguments, **environment):
    command = [sys.executable, "-m", "ortops", *arguments]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, check=False)


def test_info_names_the_library_and_the_instruction_set():
    result = python_m_ortops("info", ORTOPS_ISA="baseline")
    assert ortops.get_library_path() in result.stdout
    assert ["instruction", "set", _native.instruction_sets()[0]] in map(str.split, result.stdout.splitlines())


def test_an_unknown_instruction_set_is_bad_input():
    result = python_m_ortops("info", ORTOPS_ISA="mmx")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "mmx" in result.stderr


@pytest.mark.usefixtures("cli")
def test_no_command_needs_pytorch():
    script = """if True:
        import sys
        sys.modules["torch"] = None
        from ortops._cli import main
        lines = "fuse model.onnx -o a.onnx", "lower a.onnx -o b.onnx", "verify a.onnx b.onnx", "info"
        sys.exit(max(main(line.split()) for line in lines))"""
    subprocess.run([sys.executable, "-c", script], check=True)
