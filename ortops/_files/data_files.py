"""The file of weights beside a model: its name, and how the two replace an older pair.

Two files cannot be renamed at once. So the new weights first take a name that nothing uses, and the one rename of the
model file switches from the old pair to the new.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import re
from collections.abc import Callable, Iterator, Set
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ortops._files.atomic import Draft, atomic_write
from ortops._files.signals import uninterrupted
from ortops._files.tensors import tensor_protos

# What some reader of a location takes for a drive, a folder, a way out of the folder or, with "#", data in memory.
_UNPORTABLE = re.compile(r"[:\\\x00-\x1f]|^#|\.(?=\.|\Z)")
_LONGEST_STEM = 230  # bytes, which leaves room for a suffix in the usual 255
# A model whose weights are in a data file is far smaller, and searching larger files would be slow.
_LARGEST_GRAPH = 2**28
_IR_VERSION_FIELD = b"\x08"


def publish_pair(target: Path, data: Draft, model_naming: Callable[[str], bytes], protected: Set[Path]) -> Path:
    """Put `data` beside `target` and `model_naming(its name)` at `target`. Returns the data's path."""

    def write_model(data_file: Path) -> None:
        content = model_naming(data_file.name)
        with atomic_write(target) as stream:
            stream.write(content)

    outdated = own_data_files(target) - protected
    unclaimed = (p for p in data_paths(target) if p.resolve() not in protected and not _is_used_by_another(p, target))
    data_file = next(path for path in unclaimed if not os.path.lexists(path))
    with uninterrupted():
        data.publish(data_file)
        try:
            write_model(data_file)
        except BaseException:
            data_file.unlink(missing_ok=True)
            raise
        remove(outdated)
        usual = next(data_paths(target))
        if usual.parent.resolve() / usual.name in outdated:
            # Move back to the usual name, through a hard link so that the pair is whole at every step.
            with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
                usual.hardlink_to(data_file)
                undo.callback(usual.unlink)
                write_model(usual)
                undo.pop_all()
                data_file, spare = usual, data_file
                spare.unlink()
    return data_file


def own_data_files(model: Path) -> set[Path]:
    """The real paths of the data files that were written for `model`, and that no model beside it shares."""
    if model.is_symlink():
        return set()  # They belong to the model behind the link.
    names = re.compile(rf"{re.escape(_stem(model))}(\.\d+)?\.data")
    paths = (model.parent.resolve() / location for location in _locations(model) if names.fullmatch(location))
    return {path for path in paths if path.is_file() and not path.is_symlink() and not _is_used_by_another(path, model)}


def remove(outdated: Set[Path]) -> None:
    for path in outdated:
        with contextlib.suppress(OSError):  # The new model is in place, so this is no reason to fail.
            path.unlink()


def _stem(model: Path) -> str:
    return _UNPORTABLE.sub("_", model.name.encode()[:_LONGEST_STEM].decode(errors="ignore"))


def data_paths(model: Path) -> Iterator[Path]:
    return (model.with_name(f"{_stem(model)}{f'.{n}' if n else ''}.data") for n in itertools.count())


def _locations(model: Path) -> set[str]:
    if not _mentions(model, b"location"):
        return set()
    try:
        proto = onnx.ModelProto.FromString(model.read_bytes())
    except (OSError, DecodeError):
        return set()
    entries = (entry for tensor in tensor_protos(proto) for entry in tensor.external_data)
    # Text that is not UTF-8 comes as bytes.
    return {os.path.normpath(e.value) for e in entries if e.key == "location" and isinstance(e.value, str)}


def _is_used_by_another(data_file: Path, model: Path) -> bool:
    """Whether a copy of `model`, or any other model in its folder, refers to `data_file`."""
    try:
        neighbours = [path for path in model.parent.iterdir() if _mentions(path, data_file.name.encode())]
    except OSError:  # A folder that cannot be listed may hold one.
        return os.path.lexists(data_file)
    replaced = model.parent.resolve() / model.name
    others = (path for path in neighbours if path.name != model.name and path.resolve() != replaced)
    return any(data_file.name in _locations(path) for path in others)


def _mentions(path: Path, text: bytes) -> bool:
    """Whether `path` may be a model that holds `text`. Far cheaper than parsing it."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= _LARGEST_GRAPH:
            with path.open("rb") as stream:
                if stream.read(1) == _IR_VERSION_FIELD:
                    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                        return content.find(text) >= 0
    return False
