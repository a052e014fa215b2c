"""`ortops fuse DIR`: every model below a folder is fused, and the rest is copied."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path

from ortops._cli import genai
from ortops._cli.display import progress_bar
from ortops._files import load_model, save_model
from ortops._files.data_files import data_paths
from ortops._files.folders import atomic_folder, entries_below
from ortops._files.reading import DATA_LOCATIONS
from ortops._fusion import Report, fuse_model
from ortops._operators.bodies import our_nodes
from ortops._options import Options
from ortops._text import printable


@dataclass
class Outcome:
    """Paths are relative to the folder."""

    reports: dict[Path, Report] = field(default_factory=dict)
    needing_the_library: set[Path] = field(default_factory=set)
    copied: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_fused(self) -> bool:
        return any(report.fused for report in self.reports.values())


class _NothingFusedError(Exception):
    """Discards the new folder."""


def fuse_folder(source: Path, output: Path, options: Options, *, require: bool, echo: bool) -> Outcome:
    """With `require`, nothing is written unless something is fused. With `echo`, each report is printed at once."""
    entries = [path.relative_to(source) for path in entries_below(source)]
    sizes = {name: (source / name).stat().st_size for name in entries if (source / name).is_file()}
    # macOS keeps a file's attributes in "._" and its name.
    models = [name for name in sizes if name.suffix.lower() == ".onnx" and not name.name.startswith("._")]
    if not models:
        raise ValueError(f"{source} is a folder with no .onnx file below it")
    outcome, pending = Outcome(), dict(sizes)
    with (
        contextlib.suppress(_NothingFusedError),
        atomic_folder(output) as draft,
        progress_bar(total=sum(sizes.values()), unit="B", unit_scale=True) as progress,
    ):
        for name in (name for name in entries if name not in sizes):
            (draft / name).mkdir()
        for number, name in enumerate(models, 1):
            progress.set_description(printable(f"{name} ({number} of {len(models)})"))
            used = _fuse(source, name, draft, options, sizes.keys(), outcome)
            progress.update(sum(pending.pop(file, 0) for file in (name, *used)))
            if echo:
                progress.write(_indented(name, outcome.reports[name]))
        if require and not outcome.has_fused:
            raise _NothingFusedError
        progress.set_description("copying")
        for name, size in pending.items():
            _copy(source / name, draft / name)
            progress.update(size)
        outcome.copied = list(pending)
        fused = {draft / name for name in outcome.needing_the_library}
        notes = (genai.add_library(draft / name, fused) for name in pending if name.name == genai.CONFIG)
        outcome.notes = list(dict.fromkeys(filter(None, notes)))
    return outcome


def _fuse(source: Path, name: Path, draft: Path, options: Options, files: Set[Path], outcome: Outcome) -> list[Path]:
    """Returns the data files whose weights have gone along."""
    model = load_model(source / name)
    try:
        outcome.reports[name] = fuse_model(model, options)
    except ValueError as error:
        raise ValueError(f"{source / name}: {error}") from error
    if any(our_nodes(model)):
        outcome.needing_the_library.add(name)
    used = [Path(os.path.normpath(name.parent / location)) for location in model.meta[DATA_LOCATIONS]]
    data_file = next(path for path in _data_names(name, used, files) if not (draft / path).exists())
    save_model(model, draft / name, data_name=data_file.name)
    return used


def _data_names(model: Path, used: list[Path], files: Set[Path]) -> Iterator[Path]:
    """First the name that it had, which tools that download or copy a model look for."""
    if len(used) == 1 and used[0].parent == model.parent:
        yield used[0]
    yield from (name for name in data_paths(model) if name not in files)


def _copy(source: Path, target: Path) -> None:
    try:
        shutil.copy(source, target)
    except OSError as error:
        raise type(error)(f"cannot copy {source}: {error.strerror or error}") from error


def _indented(name: Path, report: Report) -> str:
    return "\n  ".join([f"{printable(name.as_posix())}:", *str(report).splitlines()])
