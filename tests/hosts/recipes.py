"""The commands and scripts of docs/serving.md, and how to run them."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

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
        # genai's builder needs the transformers 5 of the main environment, which is where PyTorch lies.
        main = Path(importlib.util.find_spec("torch").origin).parents[1]
        search = {"PYTHONPATH": str(main)} if name == "genai" else {}
        succeeded(execute(["sh", "-c", FOLDERS[name][0]], draft, **search))
        (draft / name).rename(EXPORTS / name)
    return EXPORTS / name
