"""The process in which `bench` times one model, so that its peak memory and its threads are that model's alone.

Reads a pickled job from standard input and writes one JSON object a line: `seconds` and `runs` after each run, then
`peak_bytes`; or `error`.
"""

from __future__ import annotations

import ctypes
import json
import pickle
import re
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ortops._cli.running import Runner

_SECONDS = 3.0
_FEWEST_RUNS, _MOST_RUNS = 3, 1000


def _measure(
    path: str, feeds: Mapping[str, NDArray[Any]], threads: int | None, runs: int | None
) -> Iterator[dict[str, float]]:
    runner = Runner(path, threads)

    def timed() -> float:
        start = time.perf_counter()
        runner.run(feeds)
        return time.perf_counter() - start

    # ONNX Runtime plans its memory in the first run and allocates by that plan in the second.
    warm = min(timed(), timed())
    runs = runs or min(max(int(_SECONDS / warm), _FEWEST_RUNS), _MOST_RUNS)
    for _ in range(runs):
        yield {"seconds": timed(), "runs": runs}
    yield {"peak_bytes": peak_bytes()}


def peak_bytes() -> int:
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak working set
        this_process = ctypes.c_void_p(-1)
        if not ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters)):
            raise ctypes.WinError()
        return counters[1]
    import resource

    # On Linux `ru_maxrss` starts at the parent's peak.
    status = Path("/proc/self/status")
    if status.exists() and (match := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    try:
        for event in _measure(*pickle.load(sys.stdin.buffer)):
            print(json.dumps(event), flush=True)
    except (ValueError, OSError, ImportError) as error:
        print(json.dumps({"error": str(error)}))
