"""`python -m benchmarks`: measure, print, and with `--publish` rewrite the figures in the docs."""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ortops import _native
from ortops._options import PRECISIONS

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "benchmarks"
_SERVING_MODULES = {
    "serving": "serving.measuring",
    "generation": "serving.generation",
    "prepared": "serving.prepared",
    "costs": "serving.costs",
    "products": "products",
}
SECTIONS = (*_SERVING_MODULES, "operators", "models", "training", "sweep", "avx2", "threads", "growth")


def _jobs(section: str) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    # Imported here because each measuring process imports this module again, and must stay free of PyTorch.
    if module := _SERVING_MODULES.get(section):
        yield from importlib.import_module(f"benchmarks.{module}").jobs(CACHE)
        return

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


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--only", nargs="*", default=[], help=argparse.SUPPRESS)  # the same as SECTION
    parser.add_argument("-k", metavar="PATTERN", default="", help="only the rows whose name matches")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, help="only these rows of serving and products")
    parser.add_argument("--prepare", action="store_true", help="only make the other engines' files for serving")
    parser.add_argument("--publish", action="store_true", help="write the latest figure of every row into the docs")
    arguments = parser.parse_args()
    arguments.sections = [*arguments.sections, *arguments.only] or list(SECTIONS)
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(sorted(unknown))}")
    return arguments


def _is_chosen(section: str, row: str, arguments: argparse.Namespace) -> bool:
    has_precision = section not in ("serving", "products") or row.rpartition(" ")[2] in (
        arguments.precision or PRECISIONS
    )
    return has_precision and re.search(arguments.k, row) is not None


def main() -> None:
    arguments = _arguments()

    from tqdm import tqdm

    from benchmarks import machine, publish, tables
    from benchmarks.serving import measuring

    CACHE.mkdir(parents=True, exist_ok=True)
    if arguments.prepare:
        for name, work, precision in measuring.rows():
            if _is_chosen("serving", name, arguments):
                measuring.prepare(work, precision, CACHE)
        return
    store = CACHE / "results.json"
    results: dict[str, Any] = json.loads(store.read_text()) if store.exists() else {}
    results["machine"] = machine.describe(results.get("machine", {}))
    print(tables.machine(results["machine"]))
    for section in arguments.sections:
        jobs = dict(_jobs(section))
        chosen = [name for name in jobs if _is_chosen(section, name, arguments)]
        rows = results.setdefault(section, {})
        for name in tqdm(chosen, section, leave=False, disable=None):
            rows[name] = jobs[name]()
            results[section] = {known: rows[known] for known in jobs if known in rows}
            store.write_text(json.dumps(results, indent=1))
        if measured := [rows[name] for name in chosen]:
            print(f"\n{tables.section(section, measured, results['machine'])}")
            print(*tables.shortfalls(measured), sep="\n", file=sys.stderr)
    if arguments.publish:
        sections = publish.sections_with(arguments.sections, results["machine"])
        if missing := [name for name in sections if dict(_jobs(name)).keys() - results.get(name, {}).keys()]:
            sys.exit(f"Nothing was published: some rows have not been measured in {', '.join(missing)}")
        publish.write(results, sections, ROOT)


if __name__ == "__main__":
    main()
