"""Where the custom-op library is."""

import sys
from pathlib import Path

import ortops

_FILE_NAME = {"win32": "ortops.dll", "darwin": "libortops.dylib"}.get(sys.platform, "libortops.so")


def get_library_path() -> str:
    """The path of the shared library that ONNX Runtime loads, from any language."""
    for folder in ortops.__path__:
        library = Path(folder, _FILE_NAME)
        if library.is_file():
            return str(library.resolve())
    raise FileNotFoundError("the ortops library has not been built; run `pip install .` in the checkout")
