"""Inputs to run a model on: the user's arrays, and invented ones for the rest."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortops._cli.interface import Input, Interface, Role
from ortops._cli.sizes import Shape, choose_shapes, length_axis

Feeds = dict[str, NDArray[Any]]

_HIDDEN = -1e4  # in a mask that is added to scores; float16 can hold it


@dataclass(frozen=True)
class Trial:
    """How to fill in what neither the model nor the user has fixed."""

    sizes: Mapping[str, int] = field(default_factory=dict)  # by what an axis counts, as in `sizes`
    # "usual" is on the right, and in a cache on the left.
    padding: Literal["usual", "left", "holes"] = "usual"
    padded_share: float = 0.2


USUAL = Trial()


def make_feeds(
    interfaces: Sequence[Interface], shapes: Mapping[str, Shape], npz: str | None, trial: Trial = USUAL
) -> list[Feeds]:
    """Each model's inputs. The same name and shape gives the same values, in every model and on every call."""
    arrays = {} if npz is None else _read_arrays(npz)
    every = [item for interface in interfaces for item in (*interface.inputs, *interface.optional)]
    names = dict.fromkeys(item.name for interface in interfaces for item in interface.inputs)
    dimensions = dict.fromkeys(dim for item in every for dim in item.dims or () if isinstance(dim, str))
    for name in arrays.keys() - {item.name for item in every}:
        raise ValueError(f"{npz} holds {name!r}, which is not an input; the inputs are {', '.join(names)}")
    for name, shape in shapes.items():
        if name not in names and not (name in dimensions and len(shape) == 1):
            known = f"the inputs are {', '.join(names)}; the dimensions are {', '.join(dimensions) or 'all fixed'}"
            raise ValueError(f"--shape {name!r} is neither an input nor a dimension with one size: {known}")
        if name in arrays and arrays[name].shape != shape:
            raise ValueError(f"--shape and {npz} give different shapes to {name!r}")
    given = {**shapes, **{name: array.shape for name, array in arrays.items()}}
    return [_feeds(interface, given, arrays, trial) for interface in interfaces]


def _read_arrays(path: str) -> Feeds:
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is missing: no such file")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file; write one with numpy.savez(path, input_name=array)")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _feeds(interface: Interface, given: Mapping[str, Shape], arrays: Feeds, trial: Trial) -> Feeds:
    inputs = [*interface.inputs, *(item for item in interface.optional if item.name in arrays)]
    for item in inputs:
        if item.dtype is None:
            raise ValueError(f"{interface.path}: input {item.name!r} is not a tensor, and only tensors can be fed")
    foreign = {name for name in given if all(name != item.name and name not in (item.dims or ()) for item in inputs)}
    shapes = choose_shapes(inputs, {name: shape for name, shape in given.items() if name not in foreign}, trial.sizes)
    inventor = _Inventor(inputs, shapes, trial)
    return {
        item.name: _typed(item, arrays[item.name] if item.name in arrays else inventor.invent(item)) for item in inputs
    }


def _typed(item: Input, array: NDArray[Any]) -> NDArray[Any]:
    assert item.dtype is not None
    if item.dtype == ir.DataType.STRING:
        return array
    dtype = item.dtype.numpy()
    if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:
        return array.view(dtype)  # An .npz file forgets the name of bfloat16.
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype, order="C")
        if item.is_float or np.array_equal(converted, array):
            return converted
    raise ValueError(f"input {item.name!r} is {dtype}, which cannot hold the {array.dtype} values given")


class _Inventor:
    def __init__(self, inputs: Sequence[Input], shapes: Mapping[str, Shape], trial: Trial) -> None:
        self._shapes, self._trial = shapes, trial
        caches = (item for item in inputs if item.role is Role.CACHE and len(shapes[item.name]) >= 3)
        self._past = next((shapes[item.name][length_axis(item)] for item in caches), 0)
        self._image = next((shapes[i.name][2:] for i in inputs if i.is_image), (224, 224))
        self._length = next((shape[1] for shape in shapes.values() if len(shape) >= 2), 1)

    def invent(self, item: Input) -> NDArray[Any]:
        shape, role = self._shapes[item.name], item.role
        random = np.random.default_rng(zlib.crc32(item.name.encode()))
        if item.dtype == ir.DataType.STRING:
            raise ValueError(f"input {item.name!r} holds text, which cannot be invented; give it with --inputs")
        if role is Role.SWITCH:
            return np.full(shape, self._past > 0)
        if role is Role.MASK and shape:
            return self._mask(item, shape)
        if role is Role.IMAGE_SIZES and shape[-1:] == (2,):
            return np.broadcast_to(self._image, shape)
        if item.is_float:
            return np.asarray(random.standard_normal(shape, np.float32))
        if item.is_image:
            return random.integers(256, size=shape)
        if item.dtype == ir.DataType.BOOL:
            return np.asarray(random.random(shape) < 0.75)
        if role in (Role.POSITIONS, Role.CACHE_POSITIONS) and shape:
            positions = self._past + np.arange(shape[-1])
            return np.broadcast_to(positions % item.vocabulary if item.vocabulary else positions, shape)
        if role is Role.SEGMENTS:
            return np.zeros(shape, np.int64)
        if role is Role.LENGTHS and len(shape) == 1:
            return self._lengths(shape[0], self._length)
        assert item.dtype is not None
        # With no table in sight, 0 and 1 are in range for nearly any use.
        ids = np.asarray(random.integers(min(item.vocabulary or 2, int(item.dtype.max) + 1), size=shape))
        return ids if item.padding_id is None or not shape else np.where(self._real(shape), ids, item.padding_id)

    def _mask(self, item: Input, shape: Shape) -> NDArray[Any]:
        real = self._real(shape, past=0 if "encoder" in item.name else self._past)
        if item.marks_padding:
            return ~real
        return np.where(real, 0.0, _HIDDEN) if item.is_float and len(shape) == 4 else real

    def _real(self, shape: Shape, past: int = 0) -> NDArray[np.bool_]:
        """Where the tokens are, in rows that are padded to different lengths."""
        rows, is_cached = shape[0] if len(shape) > 1 else 1, 0 < past < shape[-1]
        # In generation the padding lies in the cache, so that each new token sees something.
        padded = past if is_cached else shape[-1]
        real = np.arange(padded) < self._lengths(rows, padded)[:, None]
        if self._trial.padding == "holes":
            real[:, 1:] = np.random.default_rng(0).permuted(real[:, 1:], axis=1)
        elif self._trial.padding == "left" or is_cached:
            real = real[:, ::-1]
        real = np.pad(real, ((0, 0), (0, shape[-1] - padded)), constant_values=True)
        return np.broadcast_to(real.reshape(*shape[:-1][:1], *[1] * (len(shape) - 2), shape[-1]), shape)

    def _lengths(self, rows: int, longest: int) -> NDArray[np.int64]:
        """Evenly spread around their mean, from as near the full length as that allows."""
        mean = 1 - self._trial.padded_share
        spread = min(mean, 1 - mean) if rows > 1 else 0
        shares = np.linspace(mean + spread, mean - spread, rows)
        return np.clip(np.floor(shares * longest + 1e-9), min(longest, 1), None).astype(np.int64)
