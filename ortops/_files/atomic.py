"""Files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ortops._files.signals import uninterrupted, unwinding_on_signals

_OPEN_FILES = Path("/proc/self/fd")


def check_replaceable(path: str | os.PathLike[str]) -> None:
    """Raise now, before any long work, if `atomic_write` could not make this file."""
    target = Path(path)
    with blaming(target):
        if target.is_dir() or os.fspath(path).endswith((os.sep, "/")):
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
    check_replaceable(path)
    with drafting(Path(path)) as draft:
        yield draft.stream
        draft.flush_to_disk()
        draft.publish(Path(path))


class Draft:
    """A file that is still being written."""

    def __init__(self, stream: BinaryIO, temporary: Path) -> None:
        self.stream, self._temporary = stream, temporary

    def flush_to_disk(self) -> None:
        self.stream.flush()
        os.fsync(self.stream.fileno())

    def publish(self, path: Path) -> None:
        """Put the flushed file at `path`, in one step."""
        with uninterrupted():
            if not self._temporary.exists():
                self._give_a_name()
            self.stream.close()  # Windows renames no open file,
            try:
                self._temporary.replace(path)
            except PermissionError as error:  # and replaces none.
                if sys.platform != "win32":
                    raise
                raise PermissionError(error.errno, "it is protected, or another program has it open") from error

    def _give_a_name(self) -> None:
        try:
            # With a descriptor Python calls linkat, which follows the link. The absolute path ignores its value.
            os.link(_OPEN_FILES / str(self.stream.fileno()), self._temporary, src_dir_fd=self.stream.fileno())
        except OSError:  # no hard links here
            with self._temporary.open("xb") as copy:
                _copy_mode(os.fstat(self.stream.fileno()), copy)
                self.stream.seek(0)
                shutil.copyfileobj(self.stream, copy)
                Draft(copy, self._temporary).flush_to_disk()


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Draft]:
    """A new file in the folder of `target`, with its permissions, which vanishes unless it is published."""
    temporary = target.with_name(f".ortops-{secrets.token_hex(8)}.tmp")
    with unwinding_on_signals(), blaming(target):
        try:
            with _open_unnamed(target.parent) or temporary.open("xb") as stream:
                if _is_own_file(target):
                    _copy_mode(target.stat(), stream)
                yield Draft(stream, temporary)
        finally:
            temporary.unlink(missing_ok=True)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """On Linux a file can do without a name at first, so that not even SIGKILL leaves it behind."""
    if (unnamed := getattr(os, "O_TMPFILE", None)) is not None and _OPEN_FILES.is_dir():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, unnamed | os.O_RDWR, 0o666), "r+b")
    return None


def _copy_mode(source: os.stat_result, stream: BinaryIO) -> None:
    if sys.platform != "win32":  # There a file takes its permissions from its folder.
        os.fchmod(stream.fileno(), stat.S_IMODE(source.st_mode))


def _is_own_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


@contextlib.contextmanager
def blaming(target: Path) -> Iterator[None]:
    """Name the file that the user asked for in a system error, not our temporary one."""
    try:
        yield
    except OSError as error:
        if error.strerror is None:
            raise
        raise type(error)(f"cannot write {target}: {error.strerror}") from error
