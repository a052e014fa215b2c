"""Listing a model's folder, and making a new one that appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from ortops._files.atomic import blaming
from ortops._files.signals import uninterrupted, unwinding_on_signals


def entries_below(folder: Path, _parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file and folder, each folder before its contents. Links are followed, as a download cache needs."""
    if folder.resolve() in _parents:
        raise ValueError(f"{folder} is a link to a folder that holds it")
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise type(error)(f"{folder} cannot be read: {error.strerror}") from None
    for path in entries:
        if not (path.is_dir() or path.is_file()):
            raise ValueError(f"{path} is {'not a regular file' if path.exists() else 'a link to nothing'}")
        yield path
        if path.is_dir():
            yield from entries_below(path, _parents | {folder.resolve()})


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """An empty folder that becomes `path`, with any missing parents, if the block succeeds."""
    target = Path(os.path.realpath(path))
    with blaming(path):
        if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
            raise OSError(errno.EEXIST, "it exists, and is not an empty folder")
        if not Path(target.anchor).exists():
            raise OSError(errno.ENOENT, f"there is no drive {target.anchor}")
    # The first folder that is missing is made under another name, with all below it, and then renamed.
    top = next(folder for folder in (target, *target.parents) if os.path.lexists(folder.parent))
    draft = top.with_name(f".ortops-{secrets.token_hex(8)}.tmp")
    with unwinding_on_signals():
        try:
            with blaming(path):
                (draft / target.relative_to(top)).mkdir(parents=True)
            yield draft / target.relative_to(top)
            with blaming(path):
                if sys.platform == "win32" and top.is_dir():  # It renames over no folder, not even an empty one.
                    top.rmdir()
                draft.rename(top)
        finally:
            with uninterrupted():
                shutil.rmtree(draft, ignore_errors=True)
