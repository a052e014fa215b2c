"""What the command line accepts. Each command is run by the module of the same name."""

from __future__ import annotations

import argparse
import contextlib
import math
import re
from collections.abc import Sequence
from typing import NoReturn

import ortops
from ortops._options import PRECISIONS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")


class _Version(argparse.Action):
    """Unlike argparse's own, looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"ortops {ortops.__version__}")
        parser.exit()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="ortops", description="Make ONNX models faster on the CPU with fused operators.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        added.add_argument("--json", action="store_true", help="print the result as JSON")
        return added

    fuse = command("fuse", "replace a model's attention, and with options more of it, by ortops operators")
    fuse.add_argument("model", metavar="IN", help="the .onnx file to read, or a folder that holds some")
    fuse.add_argument(
        "-o", "--output", metavar="OUT", required=True, help="the file to write (may be IN) or a new folder"
    )
    fuse.add_argument("--unpad", action="store_true", help="do no work for padding; it gets zeros in the outputs")
    fuse.add_argument("--precision", choices=PRECISIONS, help="take over the linear layers too, in this arithmetic")
    fuse.add_argument("--require", action="store_true", help="if nothing is fused, write nothing and exit 1")

    lower = command("lower", "replace a model's ortops operators by standard ONNX")
    lower.add_argument("model", metavar="IN", help="the .onnx file to read")
    lower.add_argument("-o", "--output", metavar="OUT", required=True, help="the .onnx file to write; may be IN")

    verify = command(
        "verify", "run two models on the same inputs; exit 0 if they agree, 1 if not, 2 if there is no verdict"
    )
    verify.add_argument("reference", metavar="A", help="the model that is taken to be right")
    verify.add_argument("candidate", metavar="B", help="the model to compare with it")
    verify.add_argument(
        "--tolerance",
        type=_tolerance,
        help="the error allowed, as a share of each output's largest value (default: 1e-3 or the measured noise)",
    )
    _add_run_options(verify)

    bench = command("bench", "measure the time and peak memory of models, each against the first")
    bench.add_argument("models", metavar="MODEL", nargs="+")
    bench.add_argument("--runs", type=_count, help="timed runs of each model (default: a few seconds' worth)")
    bench.add_argument(
        "--padding", type=_share, metavar="SHARE", help="of an invented mask, from 0 to 1 (default: 0.2)"
    )
    _add_run_options(bench)

    command("info", "print the versions, the library's path and the instruction set in use")
    return parser.parse_args(argv)


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=SIZES",
        help="an input's shape (input_ids=4x128) or a named dimension's size (batch=4); may be repeated",
    )
    parser.add_argument("--inputs", metavar="FILE.npz", help="arrays by input name; missing inputs are invented")
    parser.add_argument("--threads", type=_count, help="ONNX Runtime's intra-op threads (default: one per core)")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)[=:]\[?([0-9]+(?:[x,] ?[0-9]+)*)\]?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected the likes of input_ids=4x128 or batch=4, got {text!r}")
    return match[1], tuple(map(int, re.split("[x,]", match[2])))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 to under 1, got {text!r}")


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, got {text!r}")
