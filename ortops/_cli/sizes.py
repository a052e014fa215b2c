"""Sizes for the dimensions that a model leaves open."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ortops._cli.display import shape_text
from ortops._cli.interface import Input, Role

Shape = tuple[int, ...]

# What an open axis gets. Two rows are the fewest that can be padded differently.
_DEFAULTS = {"batch": 2, "sequence": 128, "past": 32, "channels": 3, "height": 224, "width": 224, "samples": 16000}
_OTHER_SIZE = 8


def choose_shapes(
    inputs: Sequence[Input], given: Mapping[str, Shape], preferred: Mapping[str, int]
) -> dict[str, Shape]:
    """A shape for each input.

    `given` holds shapes by input name and single sizes by dimension name; `preferred` replaces some of the defaults.
    """
    defaults = {**_DEFAULTS, **preferred}
    names = {item.name for item in inputs}
    by_name = {name: shape[0] for name, shape in given.items() if name not in names and len(shape) == 1}
    by_kind: dict[str, int] = {}
    cached = any(_is_own_cache(item) for item in inputs)
    for item in inputs:
        _check(item, given.get(item.name))
    inputs = _without_misleading_names(inputs)

    def settle(item: Input, axis: int, dim: int | str | None, guess: bool) -> int | None:
        kind = _kind(item, axis, cached)
        size = given[item.name][axis] if item.name in given else dim
        if isinstance(size, str):
            size = by_name.get(size) if kind == "total" else _evaluate(size, by_name)
        if size is None and guess:
            size = _guess(kind, by_kind, defaults)
        if size is not None:
            if isinstance(dim, str):
                by_name.setdefault(dim, size)
            if kind is not None:
                by_kind.setdefault(kind, size)
        return size

    # What is known spreads before anything is guessed, and a mask waits for the lengths that it has to cover.
    ordered = sorted(inputs, key=lambda item: (item.name not in given, item.role is Role.MASK))
    shapes = {}
    for guess in (False, True):
        for item in ordered:
            dims = given[item.name] if item.dims is None else item.dims
            sizes = [settle(item, axis, dim, guess) for axis, dim in enumerate(dims)]
            shapes[item.name] = tuple(size for size in sizes if size is not None)
    return {item.name: shapes[item.name] for item in inputs}


def _check(item: Input, shape: Shape | None) -> None:
    if item.dims is None:
        if shape is None:
            raise ValueError(f"input {item.name!r} has no shape in the file; give one with --shape or --inputs")
    elif shape is not None and (
        len(shape) != len(item.dims)
        or any(isinstance(dim, int) and dim != size for dim, size in zip(item.dims, shape, strict=True))
    ):
        expected = ", ".join("?" if dim is None else str(dim) for dim in item.dims)
        raise ValueError(f"input {item.name!r} has the shape [{expected}], got {shape_text(shape)}")


def _without_misleading_names(inputs: Sequence[Input]) -> Sequence[Input]:
    """A mask covers a growing cache and the new tokens, even if its length is named as one of the two."""
    if not any(_is_own_cache(item) and item.grows_along is not None for item in inputs):
        return inputs
    axes = [(dim, _kind(item, axis, True)) for item in inputs for axis, dim in enumerate(item.dims or ())]
    parts = {dim for dim, kind in axes if isinstance(dim, str) and kind in ("past", "sequence")}
    return [
        replace(item, dims=(*item.dims[:-1], None))
        if item.dims and item.dims[-1] in parts and _kind(item, len(item.dims) - 1, True) == "total"
        else item
        for item in inputs
    ]


def _is_own_cache(item: Input) -> bool:
    """Whether this holds earlier tokens of the sequence itself, and not an encoder's."""
    return item.role is Role.CACHE and item.is_float and not re.search("encoder|cross", item.name)


def _kind(item: Input, axis: int, cached: bool) -> str | None:
    """What an axis counts. Axes of one kind get the same size, whatever the file calls them."""
    rank = len(item.dims or ())
    from_end = rank - axis
    source = "encoder" if re.search("encoder|cross|memory", item.name) else None
    if item.role is Role.CACHE_POSITIONS:
        return "sequence"
    if item.role is Role.CACHE and rank >= 3:
        batch_axis = 1 if rank == 5 else 0  # Some stack the key and the value on a first axis of 2.
        return (source or "past") if axis == length_axis(item) else "batch" if axis == batch_axis else None
    if item.role is Role.SWITCH or rank == 0:
        return None
    if axis == 0:
        return "batch"
    if item.role is Role.MASK and re.search("pixel|image", item.name):
        return {1: "width", 2: "height"}.get(from_end)
    if item.role is Role.MASK:
        keys = source or ("total" if cached else "sequence")
        is_shared_by_queries = from_end == 2 and (item.dims or ())[axis] == 1 and not cached
        return None if is_shared_by_queries else {1: keys, 2: "sequence"}.get(from_end)
    if item.is_image:
        channels_last = (item.dims or ())[3] in (1, 3)
        return (("height", "width", "channels") if channels_last else ("channels", "height", "width"))[axis - 1]
    if item.role is Role.AUDIO and rank == 2:
        return "samples"
    if item.role is Role.IMAGE_SIZES:
        return None
    # One vector of floats for each row, such as a speaker's, has a width and no length.
    is_vector = item.is_float and rank == 2 and isinstance((item.dims or ())[1], int)
    return (source or "sequence") if axis == 1 and not is_vector else None


def length_axis(cache: Input) -> int:
    if cache.grows_along is not None:
        return cache.grows_along
    dims = cache.dims or ()
    open_axes = [axis for axis in range(1, len(dims)) if not isinstance(dims[axis], int)]
    named = [axis for axis in open_axes if re.search("seq|len|past", str(dims[axis]))]
    return next(iter(named or ([] if len(dims) - 2 in open_axes else open_axes[::-1])), len(dims) - 2)


def _guess(kind: str | None, known: Mapping[str, int], defaults: Mapping[str, int]) -> int:
    if kind is not None and kind in known:
        return known[kind]
    if kind == "total":
        return _guess("past", known, defaults) + _guess("sequence", known, defaults)
    if kind == "past" and "total" in known:
        return max(known["total"] - _guess("sequence", known, defaults), 0)
    if kind == "sequence" and "total" in known:
        return max(known["total"] - known.get("past", 0), 1)
    return defaults.get("sequence" if kind == "encoder" else kind or "", _OTHER_SIZE)


def _evaluate(dim: str, sizes: Mapping[str, int]) -> int | None:
    """A named size, or a sum of products of them such as `2*half + 1`; None while one is unknown."""
    if dim in sizes:
        return sizes[dim]
    total = 0
    for term in dim.split("+"):
        product = 1
        for factor in map(str.strip, term.split("*")):
            if not factor.isdecimal() and factor not in sizes:
                return None
            product *= int(factor) if factor.isdecimal() else sizes[factor]
        total += product
    return total
