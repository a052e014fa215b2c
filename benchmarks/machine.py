"""What the benchmarks ran on."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.timing import THREADS
from ortops import _native

_FEATURES = {
    "VNNI": {"avx512_vnni", "avx_vnni", "asimddp"},
    "bfloat16": {"avx512_bf16", "bf16"},
    "AMX": {"amx_int8"},
}
_PACKAGES = ("ortops", "onnxruntime", "torch", "openvino", "nncf", "ctranslate2")


def features() -> list[str]:
    """Which instructions for low precisions the processor has. Arm's dot products count as VNNI."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, spellings in _FEATURES.items() if flags & spellings]


def describe(earlier: dict[str, Any]) -> dict[str, Any]:
    """The processor, its measured peaks, and the versions of every engine.

    A busy neighbour can only lower a peak, so a higher one from an `earlier` run stands.
    """
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "peaks")
        flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(
            [os.environ.get("CXX", "c++"), *flags, Path(__file__).with_name("peaks.cc"), "-o", program], check=True
        )
        gflops, gigabytes, gops = map(float, subprocess.check_output([program, str(THREADS)], text=True).split())
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    family = f" (family {fields['cpu family']})" if "cpu family" in fields else ""
    return {
        "processor": fields.get("model name", platform.machine()) + family,
        "instruction_set": _native.instruction_set(),
        "features": {name: name in features() for name in _FEATURES},
        "threads": THREADS,
        "gflops": max(gflops, earlier.get("gflops", 0)),
        "gigabytes_per_second": max(gigabytes, earlier.get("gigabytes_per_second", 0)),
        "dot_product_gops": max(gops, earlier.get("dot_product_gops", 0)),
        "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
    }
