"""Run `mypy --strict` on all source. mypy names modules after folders, so it gets a tree laid out as installed."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDERS = {
    "ortops": "ortops",
    "export": "ortops/export",
    "benchmarks": "benchmarks",
    "examples": "examples",
    "tools": "tools",
    "cpp/cmake": "cmake",
}


def main() -> int:
    root = Path(__file__).resolve().parents[1]
    with tempfile.TemporaryDirectory() as tree:
        for source, target in FOLDERS.items():
            shutil.copytree(root / source, Path(tree, target))
        settings = ["--config-file", root / "pyproject.toml", "--cache-dir", root / ".mypy_cache"]
        command = [sys.executable, "-m", "mypy", "--strict", "--explicit-package-bases", *settings, "."]
        return subprocess.run(list(map(str, command)), cwd=tree).returncode


if __name__ == "__main__":
    sys.exit(main())
