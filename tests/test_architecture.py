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
    "gemm": {"core", "simd", "gemm"},
    "ops": {"core", "simd", "gemm", "ops"},
    "ort": {"core", "ops", "ort", "onnxruntime_c_api.h"},
    "python": {"core", "ops", "python"},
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


FUSION = ROOT / "ortops" / "_fusion"
FUSION_ROOMS = ("graph", "editing", "masks", "rules", "passes")


def fusion_imports():
    """For each module of `_fusion`, as the parts of its name, the other ones that it imports, if only for typing."""
    paths = {path.relative_to(FUSION).with_suffix("").parts: path for path in FUSION.glob("*/**/*.py")}
    modules = {parts[:-1] if parts[-1] == "__init__" else parts: path for parts, path in paths.items()}
    uses = {}
    for module, path in modules.items():
        names = [tuple(name.split(".")[2:]) for name in imported(path) if name.startswith("ortops._fusion.")]
        uses[module] = {name if name in modules else name[:-1] for name in names}
    return uses


def test_fusion_rooms_import_one_way():
    uses = fusion_imports()
    assert {module[0] for module in uses} == set(FUSION_ROOMS)
    pairs = [(module, used) for module in uses for used in uses[module]]
    assert ("graph", "facts") in {used for _, used in pairs}
    assert [(a, b) for a, b in pairs if not b or FUSION_ROOMS.index(b[0]) > FUSION_ROOMS.index(a[0])] == []
    assert [(a, b) for a, b in pairs if a[0] == b[0] == "rules" and a[1] != b[1]] == []


def test_no_modules_of_fusion_import_each_other():
    graphlib.TopologicalSorter(fusion_imports()).prepare()
