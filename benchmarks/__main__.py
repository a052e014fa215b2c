"""`python -m benchmarks`: measure, print, and with `--publish` rewrite the figures in the docs."""

from __future__ import annotations

import argparse
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ortops import _native

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "benchmarks"
SECTIONS = ("operators", "models", "training", "sweep", "avx2", "threads", "growth")


def _jobs(section: str) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    # Imported here because each measuring process imports this module again, and must stay free of PyTorch.
    from benchmarks import attention, contest, deformable_attention, row_operators, scaling, training_step, whole_models

    families = (attention, deformable_attention, row_operators)
    if section in ("operators", "sweep"):
        for family in families:
            for case in family.CASES if section == "operators" else family.SWEEP:
                yield case.name, functools.partial(contest.measure, case)
    elif section == "avx2":
        if _native.instruction_set() == "avx512":
            cases = (case for family in families for case in family.CASES if "training" not in case.name)
            yield from ((case.name, functools.partial(contest.measure_with_avx2, case)) for case in cases)
    elif section == "models":
        yield from ((name, functools.partial(whole_models.measure, name, CACHE)) for name in whole_models.TARGETS)
    elif section == "training":
        yield "distillation step", training_step.measure
    elif section == "threads":
        yield from ((case.name, functools.partial(scaling.measure_threads, case)) for case in scaling.THREAD_CASES)
    else:
        yield from ((name, functools.partial(scaling.measure_growth, name)) for name in scaling.GROWTH)


def main() -> None:
    from tqdm import tqdm

    from benchmarks import machine, publish, tables

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=SECTIONS, help="the sections to measure")
    parser.add_argument("-k", metavar="PATTERN", default="", help="only the rows whose name matches")
    parser.add_argument("--publish", action="store_true", help="write the latest figure of every row into the docs")
    arguments = parser.parse_args()

    CACHE.mkdir(parents=True, exist_ok=True)
    store = CACHE / "results.json"
    results: dict[str, Any] = json.loads(store.read_text()) if store.exists() else {}
    results["machine"] = machine.describe(results.get("machine", {}))
    print(tables.machine(results["machine"]))
    for section in arguments.only:
        jobs = dict(_jobs(section))
        chosen = [name for name in jobs if re.search(arguments.k, name)]
        rows = results.setdefault(section, {})
        for name in tqdm(chosen, section, leave=False, disable=None):
            rows[name] = jobs[name]()
            results[section] = {known: rows[known] for known in jobs if known in rows}
            store.write_text(json.dumps(results, indent=1))
        if chosen:
            print(f"\n{tables.section(section, [rows[name] for name in chosen], results['machine'])}")
    if arguments.publish:
        if missing := [name for name in SECTIONS if name not in results or len(results[name]) < len(dict(_jobs(name)))]:
            parser.error(f"some rows have not been measured in {', '.join(missing)}")
        publish.write(results, SECTIONS, ROOT)


if __name__ == "__main__":
    main()
