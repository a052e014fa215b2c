"""The `ortops` command."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from ortops._cli.arguments import parse
from ortops._cli.display import one_line

BAD_INPUT = 2
_BROKEN_PIPE = 141  # what a shell reports for SIGPIPE, which Windows lacks


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal cannot encode is no failure.
    try:
        arguments = parse(argv)
        # Imported late, so that `--help` does not wait for onnx.
        status: int = importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        return _BROKEN_PIPE
    except Exception as error:
        if os.environ.get("ORTOPS_TRACEBACK"):
            raise
        message = str(error)
        if not isinstance(error, ValueError | OSError | ImportError):
            message = f"{type(error).__name__}: {message} (set ORTOPS_TRACEBACK=1 to see where)"
        print(f"ortops: {one_line(message)}", file=sys.stderr)
        return BAD_INPUT
    return status
