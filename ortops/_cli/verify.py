"""`ortops verify`."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops._cli import noise
from ortops._cli.differences import Arrays, Difference, differences, flattened
from ortops._cli.display import inputs_text, one_line, print_json, print_table, shape_text
from ortops._cli.feeds import USUAL, Feeds, Trial, make_feeds
from ortops._cli.interface import Interface, read_interfaces
from ortops._cli.running import Runner
from ortops._cli.scales import wrongly_scaled
from ortops._cli.verdicts import Judgement, Verdict, within_noise, within_tolerance
from ortops._options import Padding

_TOLERANCE = 1e-3
# For models with weights, inputs or outputs of these types: about ten roundings.
_HALF_TOLERANCES = {ir.DataType.FLOAT16: 1e-2, ir.DataType.BFLOAT16: 8e-2}
# After the usual one. They are small, since a fault in a mask or a size shows at any length.
_FURTHER_TRIALS = (
    Trial({"batch": 3, "sequence": 37, "past": 0, "height": 160, "width": 192, "samples": 4000}, "left", 0.3),
    Trial({"batch": 5, "sequence": 11, "past": 19, "height": 64, "width": 96, "samples": 3200}, "holes", 0.3),
    Trial({"batch": 1, "sequence": 1, "past": 70, "height": 256, "width": 192, "samples": 8000}, padded_share=0),
)
_WORDS = {Verdict.AGREE: "ok", Verdict.UNKNOWN: "NO VERDICT", Verdict.DIFFER: "DIFFERS"}


@dataclass(frozen=True)
class _Case:
    """One set of inputs, in the types of A and of B, and what A makes of it."""

    feeds: Feeds
    feeds_of_b: Feeds
    expected: Arrays

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds.items()}


def run(arguments: argparse.Namespace) -> int:
    a, b = read_interfaces([arguments.reference, arguments.candidate])
    options, paddings = b.options.after(a.options), a.paddings + b.paddings
    is_rounded = options.precision in ("bfloat16", "int8")
    cases = _cases(a, b, arguments)
    found, failure = _run_candidate(Runner(b.path, arguments.threads), cases, paddings)

    halves = (allowed for dtype, allowed in _HALF_TOLERANCES.items() if dtype in a.dtypes | b.dtypes)
    # Whole numbers are labels and indices, where near is wrong.
    tolerances = (max([_TOLERANCE, *halves]), 0.0) if arguments.tolerance is None else (arguments.tolerance,) * 2
    judgements = {name: within_tolerance(difference, *tolerances) for name, difference in found.items()}
    doubtful = [name for name in cases[0].expected if judgements[name].verdict is Verdict.DIFFER]
    if doubtful and arguments.tolerance is None:
        noises = _noises(noise.variants(a.path, options, arguments.threads), cases, paddings)
        for name in doubtful:
            judgements[name] = within_noise(found[name], [one[name] for one in noises], is_rounded)
    verdicts = [judgement.verdict for judgement in judgements.values()]
    if b.options.precision == "int8" and arguments.tolerance is None and Verdict.DIFFER not in verdicts:
        failure = failure or _wrong_scales(a, b)
    verdict = Verdict.DIFFER if failure else max(verdicts, key=list(Verdict).index, default=Verdict.AGREE)

    shapes = {name: array.shape for name, array in cases[0].expected.items()}
    outputs = [_facts(name, shapes.get(name), found[name], judgements[name]) for name in found]
    if arguments.json:
        print_json(
            {
                "agree": verdict is Verdict.AGREE,
                "verdict": verdict.name.lower(),
                "tolerance": tolerances[0],
                "inputs": cases[0].shapes,
                "further_inputs": [case.shapes for case in cases[1:]],
                "failure": failure,
                "outputs": outputs,
            }
        )
        return verdict.value
    for number, case in enumerate(cases):
        print(f"{'   and:' if number else 'Inputs:'} {inputs_text(case.shapes)}")
    if any(padding.outputs for padding in paddings):
        print("Only real tokens are compared, as padding is skipped.")
    _print_outputs(outputs)
    print(one_line(failure) if failure else _conclusion(verdict, judgements, tolerances[0], options.precision))
    return verdict.value


def _cases(a: Interface, b: Interface, arguments: argparse.Namespace) -> list[_Case]:
    """The first must run. A further one that A does not take is none of its inputs, and is dropped."""

    def feeds_for(trial: Trial) -> list[Feeds]:
        feeds = make_feeds((a, b), dict(arguments.shape), arguments.inputs, trial)
        _make_the_same(*feeds)
        return feeds

    first = feeds_for(USUAL)
    reference = Runner(a.path, arguments.threads)
    cases = [_Case(first[0], first[1], dict(flattened(reference.run(first[0]))))]
    for trial in _FURTHER_TRIALS:
        with contextlib.suppress(ValueError):
            feeds, feeds_of_b = feeds_for(trial)
            if not any(all(_same(feeds[name], case.feeds[name]) for name in feeds) for case in cases):
                cases.append(_Case(feeds, feeds_of_b, dict(flattened(reference.run(feeds)))))
    return cases


def _same(a: Any, b: Any) -> bool:
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == "f"))


def _make_the_same(first: Feeds, second: Feeds) -> None:
    """Round an input that has a narrower type in one model in the other too."""
    if first.keys() != second.keys():
        raise ValueError(f"the models take different inputs: A has {', '.join(first)}, and B has {', '.join(second)}")
    for name, a in first.items():
        b = second[name]
        if a.shape != b.shape:
            raise ValueError(f"input {name!r} is {shape_text(a.shape)} in A and {shape_text(b.shape)} in B")
        if a.dtype != b.dtype:
            narrower = min(a, b, key=lambda array: array.itemsize)
            first[name], second[name] = narrower.astype(a.dtype), narrower.astype(b.dtype)


def _run_candidate(
    runner: Runner, cases: Sequence[_Case], paddings: Sequence[Padding]
) -> tuple[dict[str, Difference], str | None]:
    """The differences over all cases, and the error if B refuses a further one."""
    total: dict[str, Difference] = {}
    for case in cases:
        try:
            _add(total, runner.run(case.feeds_of_b), case, paddings)
        except ValueError as error:
            if case is cases[0]:
                raise
            return total, f"The models differ: A runs, but {error}"
    return total, None


def _wrong_scales(a: Interface, b: Interface) -> str | None:
    # B cannot have come from an A that does not fuse.
    with contextlib.suppress(ValueError):
        if names := wrongly_scaled(a.path, b.path, b.options):
            return f"The models differ: B has other scales than A gives for {', '.join(names)}."
    return None


def _noises(
    variants: Iterable[Runner], cases: Sequence[_Case], paddings: Sequence[Padding]
) -> list[dict[str, Difference]]:
    noises = []
    # Some files load only after the optimiser has been over them. What was measured until then stands.
    with contextlib.suppress(ValueError):
        for runner in variants:
            total: dict[str, Difference] = {}
            for case in cases:
                _add(total, runner.run(case.feeds), case, paddings)
            noises.append(total)
            del runner  # before the next one loads its weights
    return noises


def _add(total: dict[str, Difference], outputs: Mapping[str, Any], case: _Case, paddings: Sequence[Padding]) -> None:
    # Left padding hides every key from some rows of a causal model. A NaN there is no answer to keep.
    found = differences(case.expected, dict(flattened(outputs)), case.feeds, paddings, excuses_nan=bool(total))
    total.update({name: total.get(name, Difference()) + difference for name, difference in found.items()})


def _facts(name: str, shape: tuple[int, ...] | None, found: Difference, judgement: Judgement) -> dict[str, Any]:
    has_numbers = found.finite > 0
    return {
        "name": name,
        "agrees": judgement.verdict is Verdict.AGREE,
        "verdict": judgement.verdict.name.lower(),
        "shape": shape,
        "cosine": found.cosine,
        "noise_cosine": None if judgement.noise is None else judgement.noise.cosine,
        "error": found.error if has_numbers else None,
        "largest": found.largest if has_numbers else None,
        "relative": found.relative if has_numbers and math.isfinite(found.relative) else None,
        "note": judgement.note,
    }


def _print_outputs(outputs: Sequence[Mapping[str, Any]]) -> None:
    columns = {"cosine": ".7f", "noise_cosine": ".7f", "error": ".2e", "largest": ".2e", "relative": ".2e"}
    if all(output["noise_cosine"] is None for output in outputs):
        del columns["noise_cosine"]
    rows = [
        (
            output["name"],
            "" if output["shape"] is None else shape_text(output["shape"]),
            *("" if output[key] is None else format(output[key], style) for key, style in columns.items()),
            _WORDS[Verdict[output["verdict"].upper()]] + (f": {output['note']}" if output["note"] else ""),
        )
        for output in outputs
    ]
    header = ("output", "shape", *(key.replace("_", " ") for key in columns), "")
    print_table([header, *rows], range(2, 2 + len(columns)))


def _conclusion(verdict: Verdict, judgements: Mapping[str, Judgement], tolerance: float, precision: str | None) -> str:
    if verdict is Verdict.UNKNOWN:
        return "No verdict is possible on these inputs. Real ones, given with --inputs, may allow one."
    if all(judgement.noise is None for judgement in judgements.values()):
        words = "agree within" if verdict is Verdict.AGREE else "differ; the tolerance is"
        return f"The models {words} {tolerance:g} of each output's largest value."
    words = "agree within" if verdict is Verdict.AGREE else "differ by more than"
    rounding = f"rounding to {precision}" if precision in ("bfloat16", "int8") else "rounding"
    return f"The models {words} the noise that {rounding} makes in A."
