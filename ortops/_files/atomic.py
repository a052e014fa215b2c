"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now, before any long work, if `atomic_write` could not make this file."""
    target = Path(path)
    with _blaming(target):
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise OSError(errno.EISDIR, "it is a folder")
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "it is not a regular file")
        if not target.parent.is_dir():
            raise OSError(errno.ENOENT, f"there is no folder {target.parent}")
        if not os.access(target.parent, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, "permission denied in its folder")
        if _is_own_file(target) and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose bytes take the place of `path` if the block succeeds; otherwise nothing changes.

    A link at `path` is replaced, never written through: a download cache shares the file behind it.
    """
    check_writable(path)
    target = Path(path)
    temporary = target.with_name(f".ortops-{secrets.token_hex(8)}.tmp")
    try:
        with _blaming(target):
            with temporary.open("xb") as stream:
                if _is_own_file(target):
                    shutil.copymode(target, temporary)
                yield stream
                flush_to_disk(stream)
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def flush_to_disk(stream: BinaryIO) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _is_own_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


@contextlib.contextmanager
def _blaming(target: Path) -> Iterator[None]:
    """Name the file that the user asked for in a system error, not our temporary one."""
    try:
        yield
    except OSError as error:
        if error.strerror is None:
            raise
        raise type(error)(f"cannot write {target}: {error.strerror}") from error
