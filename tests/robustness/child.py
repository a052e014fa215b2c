"""Runs part of a test in a forked child, so that a crash, a hang or a flood of memory fails that test alone."""

import multiprocessing
import resource
from pathlib import Path

import torch


def _memory(field):
    return int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize()


def resident_bytes():
    return _memory(1)


def in_child(function, patience=300):
    """`patience` is in seconds, and far more than is needed: only a hang should use it up."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(patience)
    hung = child.is_alive()
    child.kill()
    child.join()
    assert not hung, "the child hung"
    assert child.exitcode == 0, f"the child ended with {child.exitcode}; see what it printed"


def in_confined_child(function, spare_bytes=2**30, processor_seconds=100):
    """On one thread, with little memory to spare, and killed if it computes for too long."""

    def confined():
        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_AS, (_memory(0) + spare_bytes,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (processor_seconds,) * 2)
        function()

    in_child(confined)
