"""`ortops fuse`."""

from __future__ import annotations

import argparse
from functools import partial

from ortops._cli.display import print_json
from ortops._cli.rewriting import rewrite
from ortops._fusion import fuse_model
from ortops._operators.bodies import our_nodes
from ortops._options import Options


def run(arguments: argparse.Namespace) -> int:
    options = Options(arguments.unpad, arguments.precision)
    rewritten = rewrite(partial(fuse_model, options=options), arguments.model, arguments.output)
    if arguments.json:
        print_json({**rewritten.result.to_dict(), **rewritten.files()})
        return 0
    print(rewritten.result)
    print(f"\n{rewritten}")
    if any(our_nodes(rewritten.model)):
        print("The fused nodes run on the CPU. To run the model:\n")
        print("import ortops")
        print(f"session = ortops.InferenceSession({arguments.output!r})")
    return 0
