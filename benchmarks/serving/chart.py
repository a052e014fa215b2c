"""Speed against error: one point for each engine in each precision."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.engines import OURS
from benchmarks.tables import Row

_COLOURS = {
    OURS: "#d55e00",
    "ONNX Runtime": "#0072b2",
    "ONNX Runtime, opset 23": "#56b4e9",
    "ONNX Runtime, MatMulNBits": "#cc79a7",
    "OpenVINO": "#009e73",
    "CTranslate2": "#555555",
}
_MARKERS = {"float32": "o", "bfloat16": "s", "int8": "^"}
_ROUNDING = 1e-7  # Smaller errors are all drawn here.


def draw(rows: Sequence[Row], facts: Row, path: Path) -> None:
    """`rows` are of one work that embeds sentences."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        for engine, seconds in row["seconds"].items():
            point = max(row["errors"][engine], _ROUNDING), row["items"] / seconds
            size, marker = (130 if engine == OURS else 60), _MARKERS[row["precision"]]
            axes.scatter(*point, size, _COLOURS[engine], marker=marker, edgecolors="white", linewidths=0.6, zorder=3)
            if engine == OURS:
                label, colour = f"{OURS}, {row['precision']}", _COLOURS[OURS]
                axes.annotate(
                    label, point, (9, 0), textcoords="offset points", va="center", color=colour, weight="bold"
                )
    engines = [engine for engine in _COLOURS if any(engine in row["seconds"] for row in rows)]
    key = [Line2D([], [], color=_COLOURS[engine], linewidth=6, label=engine) for engine in engines]
    key += [
        Line2D([], [], color="black", marker=_MARKERS[name], linestyle="", fillstyle="none", label=name)
        for name in (row["precision"] for row in rows)
    ]
    figure.legend(handles=key, frameon=False, loc="outside right center", fontsize=9, handlelength=1)
    axes.set_xscale("log")
    worst = max(error for row in rows for error in row["errors"].values())
    axes.set_xlim(_ROUNDING / 2, max(worst * 3, 1e-2))
    axes.xaxis.set_major_formatter(lambda error, _: "rounding" if error < 2 * _ROUNDING else f"{error:.0e}")
    axes.minorticks_off()
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.set_xlabel("Error: 1 - cosine to the float32 embedding (left is better)")
    axes.set_ylabel("Sentences a second (up is better)")
    axes.set_title(f"{rows[0]['work']} of news\n{facts['processor']}, {facts['threads']} threads", fontsize=10)
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
