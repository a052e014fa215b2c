"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from benchmarks.whole_models import STOCK

Row = Mapping[str, Any]
_OVER_THE_FASTEST = "Speed-up over the fastest other engine"


def fastest_peer(row: Row) -> tuple[str, float]:
    """Its name, and how many times faster ortops is."""
    seconds = row["seconds"]
    peer = min((name for name in seconds if name != "ortops"), key=seconds.get)
    return peer, seconds[peer] / seconds["ortops"]


def over_stock(row: Row) -> float:
    return float(row["seconds"][STOCK] / row["seconds"]["ortops"])


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 3 else f"{ratio:.1f}x"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def machine(facts: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    features = ", ".join(f"{'' if has else 'no '}{name}" for name, has in facts["features"].items())
    dots = f"{facts['dot_product_gops']:.0f} GOP/s of VNNI, " if facts["dot_product_gops"] else ""
    return (
        f"{facts['processor']}, {facts['instruction_set']}, {features}; {facts['threads']} threads. Measured peaks: "
        f"{facts['gflops']:.0f} GFLOP/s of FMA, {dots}{facts['gigabytes_per_second']:.0f} GB/s of reads. {versions}."
    )


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def _mib(size: float) -> str:
    return f"{size / 2**20:.0f}"


def shortfalls(rows: Sequence[Row]) -> Iterator[str]:
    """The rows under the speed-up that the project aims for. That is for whoever tunes them, and is not published."""
    rows = [*rows, *(row["options"] for row in rows if "options" in row)]
    for row in (row for row in rows if row.get("target") and len(row["seconds"]) > 1):
        if (ratio := fastest_peer(row)[1]) < row["target"]:
            yield f"{row['name']}: {times(ratio)}, under the aim of {row['target']:g}x"
        if (aim := row.get("stock_target")) and over_stock(row) < aim:
            yield f"{row['name']}: {times(over_stock(row))} over the unfused file, under the aim of {aim:g}x"


def _error(error: float) -> str:
    return f"{error:.0e}".replace("e-0", "e-") if 0 < error < 1e-4 else f"{error:.2g}"


def _work(row: Row) -> str:
    has_padding = row["tokens"] != row["real_tokens"]
    return str(row["work"]) + (f" ({1 - row['real_tokens'] / row['tokens']:.0%} padding)" if has_padding else "")


def _cell(row: Row, engine: str) -> str:
    if engine not in row["seconds"]:
        return "fails" if engine in row.get("failures", ()) else "-"
    error = f", error {_error(row['errors'][engine])}" if engine in row["errors"] else ""
    return f"{_ms(row['seconds'][engine])} ms{error}"


def _serving(rows: Sequence[Row], _: Row) -> str:
    tables = []
    for precision in dict.fromkeys(row["precision"] for row in rows):
        chosen = [row for row in rows if row["precision"] == precision]
        engines = dict.fromkeys(engine for row in chosen for engine in (*row["seconds"], *row["failures"]))
        cells = ([_work(row), *(_cell(row, name) for name in engines), times(fastest_peer(row)[1])] for row in chosen)
        tables.append(table((f"In {precision}", *engines, _OVER_THE_FASTEST), cells))
    return "\n\n".join(tables)


def _generation(rows: Sequence[Row], facts: Row) -> str:
    def cells(row: Row) -> list[str]:
        share = row["bytes"] / row["seconds"]["ortops"] / 1e9 / facts["gigabytes_per_second"]
        return [row["name"], *(_cell(row, name) for name in engines), times(fastest_peer(row)[1]), f"{share:.0%}"]

    engines = dict.fromkeys(engine for row in rows for engine in row["seconds"])
    return table(("From", *engines, _OVER_THE_FASTEST, "Share of memory bandwidth"), map(cells, rows))


def _prepared(rows: Sequence[Row], _: Row) -> str:
    def cells(row: Row) -> list[str]:
        against_export = row["seconds"]["both"] / row["seconds"]["export"]
        return [row["name"], *(_cell(row, way) for way in ("original", "plain", "both")), times(against_export)]

    header = ("File", "As it comes", "`fuse`", "`--unpad --precision int8`", "That time over the plain export's")
    return table(header, map(cells, rows))


def _costs(rows: Sequence[Row], _: Row) -> str:
    def cells(row: Row) -> list[str]:
        memory = " / ".join(map(_mib, row["resident_bytes"]))
        if row["file_bytes"]:
            memory += f"; the int8 file has {_mib(row['file_bytes'])}"
        first, second = row["seconds"]
        return [row["name"], f"{_ms(first)} / {_ms(second)}", times(first / second), memory]

    return table(("Two runs", "ms", "Ratio", "MiB beyond an empty session"), map(cells, rows))


def serving_headline(rows: Sequence[Row]) -> str:
    """How many times faster than the fastest other engine in the same precision."""
    precisions = list(dict.fromkeys(row["precision"] for row in rows))
    works: dict[str, dict[str, str]] = {}
    for row in rows:
        works.setdefault(_work(row), {})[row["precision"]] = peer_text(row)
    cells = ([work, *(ratios.get(precision, "-") for precision in precisions)] for work, ratios in works.items())
    return table((_OVER_THE_FASTEST, *precisions), cells)


def peer_text(row: Row) -> str:
    peer, ratio = fastest_peer(row)
    return f"{times(ratio)} ({peer})"


def _operators(rows: Sequence[Row], facts: Row) -> str:
    def cells(row: Row) -> list[str]:
        seconds, (peer, ratio) = row["seconds"], fastest_peer(row)
        work, peak, kind = (
            (row["flops"], "gflops", "FMA") if row["flops"] else (row["bytes"], "gigabytes_per_second", "memory")
        )
        return [
            row["name"] + (f" ({row['note']})" if row["note"] else ""),
            _ms(seconds["ortops"]),
            f"{_ms(seconds[peer])} ({peer})",
            times(ratio),
            f"{work / seconds['ortops'] / 1e9 / facts[peak]:.0%} {kind}",
        ]

    return table(("Job", "ortops, ms", "Fastest other engine, ms", "Speed-up", "Share of peak"), map(cells, rows))


def _products(rows: Sequence[Row], facts: Row) -> str:
    def cells(row: Row) -> list[str]:
        seconds = row["seconds"]
        has_dots = row["precision"] == "int8" and facts["dot_product_gops"]
        shares = {
            "dot products" if has_dots else "FMA": row["operations"]
            / facts["dot_product_gops" if has_dots else "gflops"],
            "memory": row["bytes"] / facts["gigabytes_per_second"],
        }
        limit = max(shares, key=shares.__getitem__)
        return [
            row["name"],
            *(_ms(seconds.get(engine)) for engine in engines),
            times(fastest_peer(row)[1]) if len(seconds) > 1 else "-",
            f"{shares[limit] / seconds['ortops'] / 1e9:.0%} {limit}",
        ]

    engines = ("ortops", "oneDNN", "ONNX Runtime")
    header = ("Rows, depth x width", *(f"{engine}, ms" for engine in engines), "Speed-up", "Share of peak")
    return table(header, map(cells, rows))


def _avx2(rows: Sequence[Row], facts: Row) -> str:
    return (
        _operators(rows, facts)
        if rows
        else f"This run has no such rows: it used `{facts['instruction_set']}` throughout."
    )


def _model(row: Row) -> str:
    return str(row["name"].split(",")[0])


def _models(rows: Sequence[Row], _: Row) -> str:
    engines = ("ortops", STOCK, "ONNX Runtime, opset 23", "OpenVINO", "PyTorch")
    speed = table(
        (
            "Model",
            *(f"{engine}, ms" for engine in engines),
            "Speed-up over the unfused file",
            _OVER_THE_FASTEST,
            "The same with `--unpad --precision float32`",
        ),
        (
            [
                row["name"],
                *(_ms(row["seconds"].get(engine)) for engine in engines),
                times(over_stock(row)),
                times(fastest_peer(row)[1]),
                times(fastest_peer(row["options"])[1]),
            ]
            for row in rows
        ),
    )
    division = table(
        ("Fused model", "Our nodes", "Copies and masks around them", "The rest", "Peak MiB", "Unfused, peak MiB"),
        (
            [
                row["name"],
                *(f"{share:.1%}" for share in row["division"].values()),
                *(_mib(row["peak_bytes"][engine]) for engine in ("ortops", STOCK)),
            ]
            for row in rows
        ),
    )
    short_runs = table(
        ("One short sentence", "ortops, ms", f"{STOCK}, ms", "Speed-up"),
        (
            [f"{_model(row)}, {run['tokens']} tokens", *map(_ms, run["seconds"].values()), times(over_stock(run))]
            for row in rows
            if (run := row.get("short"))
        ),
    )
    long_runs = [
        f"Fused {_model(row)} runs {run['tokens']} tokens "
        f"in {_ms(run['seconds'])} ms and {_mib(run['peak_bytes'])} MiB."
        for row in rows
        if (run := row.get("long"))
    ]
    return "\n\n".join([speed, short_runs, division, *long_runs])


def _training(rows: Sequence[Row], _: Row) -> str:
    return table(
        ("Job", "ortops, ms", "PyTorch, ms", "Speed-up", "ortops peak MiB", "PyTorch peak MiB"),
        (
            [
                row["name"],
                *map(_ms, row["seconds"].values()),
                times(fastest_peer(row)[1]),
                *map(_mib, row["peak_bytes"].values()),
            ]
            for row in rows
        ),
    )


def _threads(rows: Sequence[Row], facts: Row) -> str:
    def cells(row: Row) -> list[str]:
        every, free = row["all"], row["free"] or {"rounds": 0}
        return [
            row["name"],
            _ms(free.get("seconds")),
            times(free["gain"]) if free["rounds"] else "-",
            f"{free['rounds']} of {every['rounds']}",
            times(every["gain"]),
        ]

    header = ("Job", f"{facts['threads']} threads, ms", "Speed-up over one", "Rounds with free cores", "In all rounds")
    return table(header, map(cells, rows))


def _growth(rows: Sequence[Row], _: Row) -> str:
    return table(
        ("Job", "ms", "Growth (by the formula)", "Rise of peak memory, MiB"),
        (
            [
                row["name"],
                " to ".join(map(_ms, row["seconds"])),
                f"{times(row['seconds'][1] / row['seconds'][0])} ({10 ** row['power']}x)",
                " to ".join(map(_mib, row["rise_bytes"])),
            ]
            for row in rows
        ),
    )


_SECTIONS: dict[str, Callable[[Sequence[Row], Row], str]] = {
    "serving": _serving,
    "generation": _generation,
    "prepared": _prepared,
    "costs": _costs,
    "products": _products,
    "operators": _operators,
    "sweep": _operators,
    "avx2": _avx2,
    "models": _models,
    "training": _training,
    "threads": _threads,
    "growth": _growth,
}


def section(name: str, rows: Sequence[Row], facts: Row) -> str:
    return _SECTIONS[name](rows, facts)
