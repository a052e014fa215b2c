"""`ortops info`."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import platform

import onnxruntime

import ortops
from ortops._cli.display import print_json, print_table


def run(arguments: argparse.Namespace) -> int:
    native = importlib.import_module("ortops._native")
    facts = {
        "ortops": ortops.__version__,
        "onnxruntime": onnxruntime.__version__,  # It is published under several package names.
        **{package: _version(package) for package in ("onnx", "onnx-ir", "onnxscript", "numpy", "torch")},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "library": ortops.get_library_path(),
        "instruction_set": native.instruction_set(),
        "instruction_sets": list(native.instruction_sets()),
        "matmul": native.tile_set(),
        "matmuls": list(native.tile_sets()),
    }
    if arguments.json:
        print_json(facts)
        return 0
    del facts["instruction_sets"], facts["matmuls"]  # So that the only set named in the text is the one in use.
    print_table([(name.replace("_", " "), str(fact or "not installed")) for name, fact in facts.items()])
    return 0


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
