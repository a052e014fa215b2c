"""The recipes of docs/serving.md, run as they are written. `make test-hosts` installs their tools."""

import functools
import json
import re
import shutil
import sys

import numpy as np
import pytest

from tests.hosts.recipes import CHECK, FOLDERS, RECIPES, execute, exported, python, succeeded

pytestmark = pytest.mark.hosts

GENERATORS = [tool for tool, recipe in RECIPES.items() if "\ntokens = " in recipe]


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


@pytest.fixture(scope="module")
def result(prepared):
    """What the last line of a recipe computes, from the fused folder or from its source."""

    @functools.cache
    def run(tool, is_fused):
        recipe = RECIPES[tool]
        folder, variable = prepared(re.search(r'"fast-(\w+)"', recipe)[1]), recipe.splitlines()[-1].split()[0]
        script = recipe if is_fused else recipe.replace('"fast-', '"').replace("ortops.enable()", "")
        succeeded(python(f"{script}\nimport numpy\nnumpy.save('result.npy', numpy.asarray({variable}))", folder))
        return np.load(folder / "result.npy")

    return run


def test_optimum_and_genai_choose_the_same_tokens_as_their_originals_and_as_each_other(result, prepared):
    answers = [result(tool, is_fused).tolist() for tool in GENERATORS for is_fused in (False, True)]
    assert len(set(answers[0])) > 10
    assert answers == [answers[0]] * 4
    config = json.loads((prepared("genai") / "fast-genai" / "genai_config.json").read_text())
    assert config["search"]["past_present_share_buffer"]


@pytest.mark.parametrize("tool", [tool for tool in RECIPES if tool not in GENERATORS])
def test_a_recipe_runs_the_kernels_and_gives_the_original_embeddings(tool, result):
    original, fused = result(tool, False), result(tool, True)
    cosines = (original * fused).sum(1) / np.linalg.norm(original, axis=1) / np.linalg.norm(fused, axis=1)
    assert 1 - cosines.mean() <= 1e-3


def test_the_check_notices_a_session_without_the_library(prepared):
    result = python(RECIPES["fastembed"].replace("ortops.enable()", ""), prepared("minilm"))
    assert "is not a registered function/op" in result.stderr
