"""onnxruntime-genai makes its own sessions. It loads the library that its configuration names, from that folder."""

from __future__ import annotations

import json
import shutil
from collections.abc import Set
from pathlib import Path

import ortops

CONFIG = "genai_config.json"
_KEY = "custom_ops_library"


def add_library(config: Path, fused: Set[Path]) -> str | None:
    """Name the library for each of the `fused` files that `config` lists, and put it there. Says what was done."""
    try:
        content = json.loads(config.read_bytes())
        parts = [part for part in content["model"].values() if isinstance(part, dict)]
        stages = [stage for part in parts for step in part.get("pipeline", ()) for stage in step.values()]
        users = [part for part in (*parts, *stages) if config.parent / part.get("filename", "") in fused]
        # A part with no options of its own takes the decoder's, and would lose them to new ones.
        decoder = content["model"].get("decoder", {})
        options = [(part if "session_options" in part else decoder).setdefault("session_options", {}) for part in users]
        library = Path(ortops.get_library_path())
        others = {one[_KEY] for one in options if Path(one.get(_KEY, library)).name != library.name}
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{CONFIG} is not as expected and was copied as it is, so onnxruntime-genai will not use the kernels."
    if not options:
        return None
    if others:
        return f"{CONFIG} has room for one library and names {min(others)}, so the kernels will not be used."
    for one in options:
        one[_KEY] = library.name
    config.unlink()  # Copies keep a read-only mode.
    config.write_text(json.dumps(content, indent=4) + "\n")
    (config.parent / library.name).unlink(missing_ok=True)
    shutil.copyfile(library, config.parent / library.name)
    return f"Added {library.name} beside {CONFIG} and named it there, for onnxruntime-genai."
