"""Fixtures for any test. They import PyTorch only when used, because parts of the suite run without it."""

import logging
import os

import pytest

from ortops import _native

# Tests ask for more threads than there are cores, and idle ones that spin would starve the rest.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
pytest.register_assert_rewrite("tests.support")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """PyTorch records a stack for each traced step if this logger has a handler, and pytest has just given it two."""
    logging.getLogger("torch.__trace").handlers.clear()
    return (yield)


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    import torch

    return getattr(torch, request.param)


@pytest.fixture(params=_native.instruction_sets())
def isa(request):
    """Runs the test on each instruction set that this machine has."""
    from tests.support.front_ends import instruction_set

    with instruction_set(request.param):
        yield request.param


@pytest.fixture(params=["torch", "onnxruntime"])
def front_end(request):
    """`with front_end():` sends calls of `ortops.torch` to PyTorch's operators, or to sessions."""
    from tests.support.front_ends import FRONT_ENDS

    return FRONT_ENDS[request.param]
