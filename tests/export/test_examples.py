"""The scripts in examples/, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.large


def run(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_offline_the_demo_says_so_and_runs_its_second_part(tmp_path):
    done = run(EXAMPLES / "demo.py", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "Skipped: offline" in done.stdout and not done.stderr
    stock, fused, int8 = map(float, re.findall(r"\dx +(\S+)", done.stdout))
    assert max(stock, fused) < 1e-9 and int8 < 1e-3


def test_distillation_lowers_the_loss_without_pytorch(tmp_path):
    run(EXAMPLES / "distil_export.py", tmp_path)
    done = run("-X", "importtime", EXAMPLES / "distil_train.py", tmp_path, "--steps", "20")
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    first, last = map(float, re.search(r"Loss: (\S+) -> (\S+)", done.stdout).groups())
    assert last < first / 2
