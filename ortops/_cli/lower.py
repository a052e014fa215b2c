"""`ortops lower`."""

from __future__ import annotations

import argparse

from ortops._cli.display import print_json
from ortops._cli.rewriting import rewrite
from ortops._lowering import lower_model


def run(arguments: argparse.Namespace) -> int:
    rewritten = rewrite(lower_model, arguments.model, arguments.output)
    if arguments.json:
        print_json({"lowered": rewritten.result, **rewritten.files()})
        return 0
    counts = ", ".join(f"{count} {op_type}" for op_type, count in rewritten.result.items())
    print(f"Lowered {counts} to standard ONNX." if counts else "Nothing to lower: the model has no ortops nodes.")
    print(rewritten)
    return 0
