"""Importing the package, registering the library, and choosing an instruction set."""

import os
import subprocess
import sys

import onnx_ir as ir
import onnxruntime
import pytest

import ortops
from ortops import _native
from tests.operators.examples import examples
from tests.support.accuracy import assert_same_bits
from tests.support.front_ends import INSTRUCTION_SETS, instruction_set
from tests.support.nodes import node_model, open_session, run_session


@pytest.fixture(scope="module")
def example():
    name, feeds, attributes = examples()["Attention-bias"]
    return ir.to_proto(node_model(name, feeds, attributes)), feeds


def _python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, **environment}, capture_output=True, text=True, timeout=300
    )


def test_sessions_need_no_pytorch_and_its_absence_is_explained(tmp_path):
    name, feeds, attributes = examples()["DropoutMask-seeded"]
    ir.save(node_model(name, {}, attributes, constants=feeds), tmp_path / "mask.onnx")
    result = _python(
        "import sys; sys.modules['torch'] = None\n"
        "import ortops; ortops.fuse, ortops.lower\n"
        f"print(ortops.InferenceSession({str(tmp_path / 'mask.onnx')!r}).run(None, {{}})[0].tolist())\n"
        "import ortops.torch"
    )
    assert result.stdout == f"{run_session(open_session(node_model(name, feeds, attributes)), feeds)[0].tolist()}\n"
    assert 'pip install "ortops[torch]"' in result.stderr


def test_asking_for_the_library_imports_nothing_heavy():
    result = _python(
        "import sys, ortops; print(ortops.get_library_path(), {'torch', 'onnx', 'onnxruntime'} & sys.modules.keys())"
    )
    assert result.stdout == f"{ortops.get_library_path()} set()\n"


def _by_path(options):
    options.register_custom_ops_library(ortops.get_library_path())
    return options


@pytest.mark.parametrize("first", [ortops.register, _by_path])
@pytest.mark.parametrize("second", [ortops.register, _by_path])
def test_registering_twice_is_safe(first, second, example):
    model, feeds = example
    options = onnxruntime.SessionOptions()
    assert second(first(options)) is options
    for kind in (onnxruntime.InferenceSession, ortops.InferenceSession):
        output = run_session(kind(model.SerializeToString(), options), feeds)[0]
        assert_same_bits(output, run_session(open_session(model), feeds)[0])


def test_an_unknown_instruction_set_is_an_error(example, monkeypatch):
    before = _native.instruction_set()
    with monkeypatch.context() as patch:
        patch.setenv("ORTOPS_ISA", "avx1024")
        for attempt in (lambda: open_session(example[0]), _native.choose_instruction_set):
            with pytest.raises(Exception, match=r"ORTOPS_ISA.*baseline.*avx1024"):
                attempt()
    assert _native.instruction_set() == before


def test_an_unknown_instruction_set_fails_the_import_for_pytorch():
    result = _python("import ortops.torch", ORTOPS_ISA="avx1024")
    assert result.returncode == 1
    assert "avx1024" in result.stderr.splitlines()[-1]


def test_a_session_keeps_the_instruction_set_that_it_was_made_with(example):
    """Sums are ordered by the width of a vector, so the last bits tell which kernel ran."""
    model, feeds = example
    sessions, outputs = [], []
    for name in INSTRUCTION_SETS:
        with instruction_set(name):
            sessions.append(open_session(model))
            outputs.append(run_session(sessions[-1], feeds)[0])
    for session, output in zip(sessions, outputs, strict=True):
        assert_same_bits(run_session(session, feeds)[0], output)
    assert len(sessions) == 1 or not outputs[0].equal(outputs[-1])
