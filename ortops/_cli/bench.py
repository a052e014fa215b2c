"""`ortops bench`."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from ortops._cli.display import inputs_text, print_json, print_table, progress_bar
from ortops._cli.feeds import USUAL, Feeds, Trial, make_feeds
from ortops._cli.interface import Interface, Role, read_interfaces
from ortops._text import printable


def run(arguments: argparse.Namespace) -> int:
    interfaces = read_interfaces(arguments.models)
    trial = USUAL if arguments.padding is None else Trial(padded_share=arguments.padding)
    feeds = make_feeds(interfaces, dict(arguments.shape), arguments.inputs, trial)
    results = [_bench(path, inputs, arguments) for path, inputs in zip(arguments.models, feeds, strict=True)]
    for result, interface, inputs in zip(results, interfaces, feeds, strict=True):
        result["speedup"] = results[0]["median_ms"] / result["median_ms"]
        result["real_tokens"], result["tokens"] = _token_counts(interface, inputs)
    if arguments.json:
        print_json({"models": results})
        return 0
    if all(result["inputs"] == results[0]["inputs"] for result in results):
        print(f"Inputs: {inputs_text(results[0]['inputs'])}")
    else:
        for result in results:
            print(f"Inputs of {printable(result['model'])}: {inputs_text(result['inputs'])}")
    if counted := next((result for result in results if result["tokens"]), None):
        real, tokens = counted["real_tokens"], counted["tokens"]
        print(f"{real} of {tokens} tokens are real ({real / tokens:.0%}); --padding or --inputs changes that.")
    print_table([("model", "median", "fastest", "runs", "peak memory", "speed-up"), *map(_row, results)], range(1, 6))
    return 0


def _token_counts(interface: Interface, feeds: Feeds) -> tuple[int, int] | tuple[None, None]:
    """How many positions are real, and how many there are, if an input tells."""
    padded = next((array for array in feeds.values() if array.ndim >= 2), None)
    for item in interface.inputs:
        array = feeds[item.name]
        if item.role is Role.LENGTHS and padded is not None and array.shape == padded.shape[:1]:
            return int(array.clip(0, padded.shape[1]).sum()), padded.shape[0] * padded.shape[1]
        if array.ndim != 2:
            continue
        if item.role is Role.MASK:
            real = array == 0 if item.marks_padding else array != 0
            return int(real.sum()), array.size
        if item.padding_id is not None:
            return int((array != item.padding_id).sum()), array.size
    return None, None


def _bench(path: str, feeds: Feeds, arguments: argparse.Namespace) -> dict[str, Any]:
    milliseconds, peak = [], 0
    with progress_bar(desc=printable(path), unit="run") as progress:
        for event in _events(path, (path, feeds, arguments.threads, arguments.runs)):
            if "error" in event:
                raise ValueError(event["error"])
            if "peak_bytes" in event:
                peak = event["peak_bytes"]
            else:
                milliseconds.append(1e3 * event["seconds"])
                progress.total = event["runs"]
                progress.update()
    return {
        "model": path,
        "inputs": {name: array.shape for name, array in feeds.items()},
        "median_ms": statistics.median(milliseconds),
        "fastest_ms": min(milliseconds),
        "runs": len(milliseconds),
        "peak_bytes": peak,
    }


def _events(path: str, job: object) -> Iterator[dict[str, Any]]:
    """What `timing` reports from a process of its own."""
    command = [sys.executable, "-P", "-m", "ortops._cli.timing"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        pickle.dump(job, request)
        request.seek(0)
        with subprocess.Popen(command, stdin=request, stdout=subprocess.PIPE, stderr=log, env=environment) as child:
            assert child.stdout is not None
            try:
                yield from (json.loads(line) for line in child.stdout if line.startswith(b"{"))
            except BaseException:
                child.kill()
                raise
        if sys.platform != "win32" and child.returncode == -signal.SIGKILL:
            raise ValueError(f"{path}: its process was killed, most likely for lack of memory; try a smaller --shape")
        if child.returncode != 0:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ValueError(f"{path}: its process ended with status {child.returncode}: {last_words}")


def _row(result: dict[str, Any]) -> tuple[str, ...]:
    return (
        result["model"],
        *(f"{result[key]:.{3 if result[key] < 1 else 1}f} ms" for key in ("median_ms", "fastest_ms")),
        str(result["runs"]),
        f"{result['peak_bytes'] / 2**20:.0f} MiB",
        f"{result['speedup']:.2f}x",
    )
