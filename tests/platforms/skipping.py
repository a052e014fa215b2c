"""A plugin for `make test-windows` and `make test-arm`: a test is skipped when it reaches for what the system lacks."""

import os
import sys
import tempfile
from pathlib import Path

import pytest


def pytest_configure():
    sys.meta_path.append(_WithoutPyTorch)
    for name, what in {"mkfifo": "named pipes", "openpty": "pseudo-terminals"}.items():
        if not hasattr(os, name):
            setattr(os, name, _skipper(what))
    if not _makes_symbolic_links():
        os.symlink = _skipper("symbolic links")


def pytest_collectreport(report):
    """pytest keeps a module that was skipped halfway, and another that imports from it must be skipped too."""
    if report.skipped:
        sys.modules.pop(report.nodeid.removesuffix(".py").replace("/", "."), None)


class _WithoutPyTorch:
    """The last finder, so it is asked only for what is not installed."""

    @staticmethod
    def find_spec(name, *_):
        if name in ("torch", "transformers") and _is_asked_by_a_test():
            pytest.skip("needs PyTorch", allow_module_level=True)


def _skipper(what):
    def lacking(*_, **__):
        if _is_asked_by_a_test():
            pytest.skip(f"needs {what}")
        raise OSError(f"this system has no {what}")

    return lacking


def _is_asked_by_a_test():
    """Libraries look for PyTorch, and pytest tries a link for each `tmp_path`. They must get an ordinary refusal."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith("<frozen") or frame.f_globals["__name__"].startswith("pathlib"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("tests.")


def _makes_symbolic_links():
    """Windows asks for a privilege, and Wine reports success but makes none."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        try:
            link.symlink_to("target")
        except OSError:
            return False
        return link.is_symlink()
