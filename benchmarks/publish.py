"""Writes results between the markers `<!-- name -->` and `<!-- /name -->` of the docs, and draws the chart."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import tables
from benchmarks.serving import chart

# Each group names its own machine in the docs, and is published as a whole.
_SERVING = ("serving", "generation", "prepared", "costs", "products")
_SERVING_WITHOUT_VNNI = ("serving", "costs", "products")
_PLAIN_FUSE = ("operators", "models", "training", "sweep", "avx2", "threads", "growth")


def sections_with(chosen: Sequence[str], machine: Mapping[str, Any]) -> list[str]:
    """All that must be published together with the chosen sections."""
    groups = (_SERVING if machine["features"]["VNNI"] else _SERVING_WITHOUT_VNNI, _PLAIN_FUSE)
    return [name for group in groups if set(group) & set(chosen) for name in group]


def write(results: Mapping[str, Any], sections: Sequence[str], root: Path) -> None:
    """Rewrite these sections. For serving, a processor without VNNI has tables of its own."""
    rows = {name: list(results[name].values()) for name in sections}
    blocks = {name: tables.section(name, rows[name], results["machine"]) for name in sections}
    if "serving" in rows and not results["machine"]["features"]["VNNI"]:
        blocks |= {f"{name}_without_vnni": blocks.pop(name) for name in _SERVING_WITHOUT_VNNI}
        blocks["machine_without_vnni"] = tables.machine(results["machine"])
    elif "serving" in rows:
        blocks["serving_machine"] = tables.machine(results["machine"])
        blocks["serving_headline"] = tables.serving_headline(rows["serving"])
        first_work = [row for row in rows["serving"] if row["work"] == rows["serving"][0]["work"]]
        chart.draw(first_work, results["machine"], root / "docs" / "serving.svg")
    if "models" in rows:
        blocks["machine"] = tables.machine(results["machine"])
        _chart(rows["models"], rows["operators"], root / "docs" / "benchmarks.png")

    def renewed(block: re.Match[str]) -> str:
        return f"{block[1]}{blocks[block[2]]}\n{block[3]}" if block[2] in blocks else block[0]

    for page in (root / "README.md", root / "docs" / "benchmarks.md"):
        page.write_text(re.sub(r"(<!-- (\w+) -->\n).*?(<!-- /\2 -->)", renewed, page.read_text(), flags=re.DOTALL))


def _chart(models: Sequence[tables.Row], operators: Sequence[tables.Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [*models, *operators]
    ratios = [tables.fastest_peer(row)[1] for row in rows]
    kinds = ["Whole model"] * len(models) + [
        "Training" if "training" in row["name"] else "Inference" for row in operators
    ]
    figure = Figure(figsize=(13, 0.26 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for kind, colour in (("Whole model", "#009e73"), ("Inference", "#0072b2"), ("Training", "#e69f00")):
        places = [place for place, own in enumerate(kinds) if own == kind]
        bars = axes.barh(places, [ratios[place] - 1 for place in places], left=1, color=colour, label=kind)
        axes.bar_label(bars, [tables.peer_text(rows[place]) for place in places], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in (1, 2, 5, 10, 20, 50)])
    axes.minorticks_off()
    axes.set_xlim(1 if min(ratios) >= 1 else min(ratios) / 3, max(ratios) * 4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title("How many times faster ortops is than the fastest other engine")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
