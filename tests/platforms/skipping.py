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


class _WithoutPyTorch:
    """The last finder, so it is asked only for what is not installed."""

    @staticmethod
    def find_spec(name, *_):
        importer = sys._getframe(1)
        while importer.f_code.co_filename.startswith("<frozen"):
            importer = importer.f_back
        # Libraries that merely look for PyTorch must get their usual answer.
        if name in ("torch", "transformers") and importer.f_globals["__name__"].startswith("tests."):
            pytest.skip("needs PyTorch", allow_module_level=True)


def _skipper(what):
    return lambda *_, **__: pytest.skip(f"needs {what}")


def _makes_symbolic_links():
    """Windows asks for a privilege, and Wine reports success but makes none."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        try:
            link.symlink_to("target")
        except OSError:
            return False
        return link.is_symlink()
