"""Run clang-tidy on each C++ source once: a kernel is compiled for every instruction set, but linted for the last."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main() -> int:
    database = max(Path("build").glob("cp*/compile_commands.json"), key=lambda path: path.stat().st_mtime)
    # Clang has no use for g++'s own options, and cannot read its precompiled headers.
    entries = json.loads(re.sub(r"-m8bit-idiv|-include \S+cmake_pch\.hxx", "", database.read_text()))
    commands = {entry["file"]: entry for entry in entries if entry["file"].endswith(".cc")}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(folder, database.name).write_text(json.dumps(list(commands.values())))

        def is_clean(source: str) -> bool:
            result = subprocess.run(["clang-tidy", "--quiet", "-p", folder, source], capture_output=True, text=True)
            if result.returncode:
                print(result.stdout, result.stderr)
            return result.returncode == 0

        failures = list(pool.map(is_clean, commands)).count(False)
    print(f"clang-tidy: {len(commands) - failures} of {len(commands)} sources are clean")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
