"""The recipes of docs/serving.md, run as they are written. `make test-hosts` installs their tools."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.hosts

ROOT = Path(__file__).parents[2]
EXPORTS = ROOT / "build" / "hosts"  # kept between runs
PAGE = (ROOT / "docs" / "serving.md").read_text()
RECIPES = dict(re.findall(r"^## ([^\n]+)\n.*?^```py\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL))
CHECK = RECIPES.pop("Checking that the kernels run")
# For each folder, the command that exports it and the one that fuses it.
FOLDERS = {name: (export, fuse) for export, fuse, name in re.findall(r"```sh\n(.+)\n(ortops fuse (\S+) .+)\n", PAGE)}
ENVIRONMENT = {
    **os.environ,
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    # No tool reports to its makers, and Ray stays on the loopback address.
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ANONYMIZED_TELEMETRY": "False",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def execute(command, folder, **environment):
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT | environment, capture_output=True, text=True)


def python(script, folder):
    # Without this file in its home, Ray asks the clouds' metadata addresses where it runs, even with statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return execute([sys.executable, "-c", script], folder, HOME=str(folder), HF_HUB_OFFLINE="1")


def succeeded(result):
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]


def exported(name):
    if not (EXPORTS / name).exists():
        draft = EXPORTS / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        succeeded(execute(["sh", "-c", FOLDERS[name][0]], draft))
        (draft / name).rename(EXPORTS / name)
    return EXPORTS / name


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder that holds the one that a recipe loads, without bodies so that it needs the kernels, and its source."""
    folder = tmp_path_factory.mktemp("hosts")

    def prepare(name):
        if not (folder / name).exists():
            (folder / name).symlink_to(exported(name))
            succeeded(execute([sys.executable, "-m", *FOLDERS[name][1].split(), "--require"], folder))
            for model in (folder / f"fast-{name}").rglob("*.onnx"):
                succeeded(python(CHECK.replace("fast-minilm/model.onnx", str(model)), folder))
        return folder

    yield prepare
    shutil.rmtree(folder)


@pytest.mark.parametrize("tool", RECIPES)
def test_a_recipe_runs_the_kernels_and_gives_the_original_result(tool, prepared):
    recipe = RECIPES[tool]
    name, variable = re.search(r'"fast-(\w+)"', recipe)[1], recipe.splitlines()[-1].split()[0]
    folder, results = prepared(name), []
    for script in (recipe.replace('"fast-', '"').replace("ortops.enable()", ""), recipe):
        succeeded(python(f"{script}\nimport numpy\nnumpy.save('result.npy', numpy.asarray({variable}))", folder))
        results.append(np.load(folder / "result.npy"))
    original, fused = results
    if variable == "tokens":
        assert len(original) > 10
        assert fused.tolist() == original.tolist()
    else:
        cosines = (original * fused).sum(1) / np.linalg.norm(original, axis=1) / np.linalg.norm(fused, axis=1)
        assert 1 - cosines.mean() <= 1e-3


def test_the_check_notices_a_session_without_the_library(prepared):
    result = python(RECIPES["fastembed"].replace("ortops.enable()", ""), prepared("minilm"))
    assert "is not a registered function/op" in result.stderr
