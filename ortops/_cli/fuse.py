"""`ortops fuse`."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from ortops._cli.display import print_json
from ortops._cli.fuse_folder import fuse_folder
from ortops._cli.rewriting import rewrite
from ortops._fusion import fuse_model
from ortops._operators.bodies import our_nodes
from ortops._options import Options
from ortops._text import printable

_NOTHING_FUSED = 1
_NOT_WRITTEN = "Nothing was fused, so nothing was written, as --require asks."


def run(arguments: argparse.Namespace) -> int:
    options = Options(arguments.unpad, arguments.precision)
    return (_folder if Path(arguments.model).is_dir() else _file)(arguments, options)


def _file(arguments: argparse.Namespace, options: Options) -> int:
    rewritten = rewrite(
        partial(fuse_model, options=options),
        arguments.model,
        arguments.output,
        is_wanted=lambda report: bool(report.fused) or not arguments.require,
    )
    if arguments.json:
        print_json({**rewritten.result.to_dict(), **rewritten.files()})
    else:
        print(rewritten.result)
        print(f"\n{_NOT_WRITTEN if rewritten.output is None else rewritten}")
        if rewritten.output is not None and any(our_nodes(rewritten.model)):
            print("The fused nodes run on the CPU. To run the model:\n")
            print("import ortops")
            print(f"session = ortops.InferenceSession({arguments.output!r})")
    return _NOTHING_FUSED if rewritten.output is None else 0


def _folder(arguments: argparse.Namespace, options: Options) -> int:
    source, output = Path(arguments.model), Path(arguments.output)
    outcome = fuse_folder(source, output, options, require=arguments.require, echo=not arguments.json)
    is_written = outcome.has_fused or not arguments.require
    if arguments.json:
        print_json(
            {
                "models": {name.as_posix(): report.to_dict() for name, report in outcome.reports.items()},
                "copied": [name.as_posix() for name in outcome.copied],
                "notes": outcome.notes,
                "output": arguments.output if is_written else None,
            }
        )
    elif is_written:
        counts = f"{len(outcome.reports)} .onnx and {len(outcome.copied)} other files"
        print("", *map(printable, (f"Wrote {output}, with {counts}.", *outcome.notes)), sep="\n")
        if outcome.needing_the_library:
            print("The fused nodes run on the CPU. Before a Python tool loads the folder:\n")
            print("import ortops")
            print("ortops.enable()")
    else:
        print(f"\n{_NOT_WRITTEN}")
    return 0 if is_written else _NOTHING_FUSED
