"""Where the custom-op library is."""

from pathlib import Path

import ortops


def get_library_path() -> str:
    """The path of the shared library that ONNX Runtime loads, from any language."""
    for folder in ortops.__path__:
        library = Path(folder, "libortops.so")
        if library.is_file():
            return str(library.resolve())
    raise FileNotFoundError("the ortops library has not been built; run `pip install .` in the checkout")
