"""Imports and includes run one way, as docs/architecture.md says."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_INCLUDE = {
    "core": {"core"},
    "simd": {"core", "simd", "hwy"},
    "ops": {"core", "simd", "ops"},
    "ort": {"core", "ops", "ort", "onnxruntime_c_api.h"},
    "python": {"core", "ops"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_INCLUDE)
def test_cpp_layers(layer):
    text = "\n".join(path.read_text() for path in (ROOT / "cpp" / layer).rglob("*") if path.is_file())
    included = set(re.findall(r'#include "([^/"]+)', text))
    assert included
    assert included <= MAY_INCLUDE[layer]


@pytest.mark.parametrize(
    ("folder", "excepted", "forbidden"),
    [
        ("ortops", "ortops/torch", r"(torch|transformers|ortops\.torch|ortops\.export)\b"),
        ("ortops/torch", None, r"ortops\.(export|_fusion|_cli|_training)\b"),
        ("ortops/_operators", None, r"ortops\.(?!_operators)"),
    ],
)
def test_python_layers(folder, excepted, forbidden):
    paths = [path for path in (ROOT / folder).rglob("*.py") if not (excepted and path.is_relative_to(ROOT / excepted))]
    assert paths
    assert [(path.name, name) for path in paths for name in imported(path) if re.match(forbidden, name)] == []


def test_no_parts_of_the_package_import_each_other():
    """A part is a module or a folder right inside `ortops`."""
    parts = {path.stem: path for path in (ROOT / "ortops").iterdir() if not path.name.startswith("__")}
    parts["export"] = ROOT / "export"
    uses = {}
    for part, path in parts.items():
        names = [name for file in ([path] if path.suffix == ".py" else path.rglob("*.py")) for name in imported(file)]
        uses[part] = {name.split(".")[1] for name in names if name.startswith("ortops.")} & parts.keys() - {part}
    assert "torch" in uses["export"]
    graphlib.TopologicalSorter(uses).prepare()
