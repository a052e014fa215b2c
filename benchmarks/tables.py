"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from benchmarks.whole_models import STOCK

Row = Mapping[str, Any]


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
    return (
        f"{facts['processor']}, {facts['instruction_set']}, {facts['threads']} threads. Measured peaks: "
        f"{facts['gflops']:.0f} GFLOP/s of FMA, {facts['gigabytes_per_second']:.0f} GB/s of reads. {versions}."
    )


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def _mib(size: float) -> str:
    return f"{size / 2**20:.0f}"


def _against(ratio: float, target: float | None) -> str:
    if target is None:
        return times(ratio)
    return f"**{times(ratio)}** ({target:g}x{'' if ratio >= target else ', missed'})"


def _operators(rows: Sequence[Row], facts: Row) -> str:
    def cells(row: Row) -> list[str]:
        seconds, (peer, ratio) = row["seconds"], fastest_peer(row)
        work, peak, kind = (
            (row["flops"], "gflops", "FMA") if row["flops"] else (row["bytes"], "gigabytes_per_second", "memory")
        )
        return [
            row["name"] + (f" ({row['note']})" if row["note"] else ""),
            _ms(seconds["ortops"]),
            f"{peer}, {_ms(seconds[peer])}",
            _against(ratio, row["target"]),
            f"{work / seconds['ortops'] / 1e9 / facts[peak]:.0%} {kind}",
        ]

    ratio = "Ratio (target)" if any(row["target"] for row in rows) else "Ratio"
    return table(("Job", "ortops, ms", "Fastest peer, ms", ratio, "Share of peak"), map(cells, rows))


def _avx2(rows: Sequence[Row], facts: Row) -> str:
    return (
        _operators(rows, facts)
        if rows
        else f"This run has no such rows: it used `{facts['instruction_set']}` throughout."
    )


def _model(row: Row) -> str:
    return str(row["name"].split(",")[0])


def _models(rows: Sequence[Row], _: Row) -> str:
    engines = ("ortops", STOCK, "opset 23", "OpenVINO", "PyTorch")
    speed = table(
        (
            "Model",
            *(f"{engine}, ms" for engine in engines),
            "Over the stock file (target)",
            "Over the fastest peer (target)",
        ),
        (
            [
                row["name"],
                *(_ms(row["seconds"].get(engine)) for engine in engines),
                _against(over_stock(row), row["stock_target"]),
                _against(fastest_peer(row)[1], row["target"]),
            ]
            for row in rows
        ),
    )
    division = table(
        ("Fused model", "Our nodes", "Copies and masks around them", "The rest", "Peak MiB", "Stock peak MiB"),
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
        ("One short sentence", "ortops, ms", f"{STOCK}, ms", "Ratio (target)"),
        (
            [f"{_model(row)}, {run['tokens']} tokens", *map(_ms, run["seconds"].values()), _against(over_stock(run), 1)]
            for row in rows
            if (run := row.get("short"))
        ),
    )
    long_runs = [
        f"Fused `{_model(row)}` runs {run['tokens']} tokens "
        f"in {_ms(run['seconds'])} ms and {_mib(run['peak_bytes'])} MiB."
        for row in rows
        if (run := row.get("long"))
    ]
    return "\n\n".join([speed, short_runs, division, *long_runs])


def _training(rows: Sequence[Row], _: Row) -> str:
    return table(
        ("Job", "ortops, ms", "PyTorch, ms", "Ratio (target)", "ortops peak MiB", "PyTorch peak MiB"),
        (
            [
                row["name"],
                *map(_ms, row["seconds"].values()),
                _against(fastest_peer(row)[1], row["target"]),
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
            _against(free["gain"], 1.7) if free["rounds"] else "-",
            f"{free['rounds']} of {every['rounds']}",
            times(every["gain"]),
        ]

    header = ("Job", f"{facts['threads']} threads, ms", "Over one (target)", "Rounds with free cores", "In all rounds")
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
