"""Where the sequences and the tokens of a batch lie among the axes of a tensor."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ortops._fusion.graph.dims import Dim, Shape, product, quotient, typical
from ortops._fusion.graph.facts import Facts


class Place(NamedTuple):
    """One digit of an axis: `(index // inner) % size`."""

    axis: int
    size: Dim
    inner: Dim = 1

    def is_alone(self, shape: Shape) -> bool:
        return shape[self.axis] == self.size


class Layout(NamedTuple):
    """None where all sequences, or all tokens, share the tensor."""

    batch: Place | None = None
    token: Place | None = None

    @property
    def has_tokens(self) -> bool:
        """A tensor that is repeated for each token of a sequence has a place of size 1 for them."""
        return self.token is not None and self.token.size != 1


def shape_of(facts: Facts, value: ir.Value | None) -> Shape | None:
    """With one name for sizes that meet. `Unpad` checks at run time that they are the mask's."""
    shape = None if value is None else facts.shape(value)
    return None if shape is None else tuple(map(facts.likely, shape))


def on_axes(shape: Shape, batch: int, token: int) -> Layout:
    return Layout(*(None if shape[axis] == 1 else Place(axis, shape[axis]) for axis in (batch, token)))


def moved(place: Place, before: Shape, axis: int, after: Shape) -> Place | None:
    """`place` in a tensor whose `axis` runs along with its own, if that can be told."""
    if after[axis] == before[place.axis]:
        return place._replace(axis=axis)
    return Place(axis, after[axis]) if place.is_alone(before) else None


def reshaped(layout: Layout, before: Shape, after: Shape) -> Layout | None:
    """The layout after a `Reshape`, if that cuts neither the batch nor the tokens in two."""
    places: list[Place | None] = []
    for place in layout:
        found = place and _find(place.inner * product(before[place.axis + 1 :]), place.size, after)
        if place is not None and found is None:
            return None
        places.append(found)
    return Layout(*places)


def _find(stride: Dim, size: Dim, shape: Shape) -> Place | None:
    for axis in range(len(shape)):
        inner = quotient(stride, product(shape[axis + 1 :]))
        if inner and quotient(shape[axis], inner * size):
            return Place(axis, size, inner)
    return None


class Digits(NamedTuple):
    """A shape with the batch and the tokens split off into axes of their own."""

    # With 1 for the batch and the tokens.
    sizes: tuple[int, ...]
    # The axis that each comes from. None for a batch that had none.
    axes: tuple[int | None, ...]
    batch: int
    token: int

    @property
    def order(self) -> list[int]:
        """The `Transpose` that puts the batch and the tokens first."""
        return [self.batch, self.token, *(i for i in range(len(self.sizes)) if i not in (self.batch, self.token))]

    def split(self, batch: Dim, tokens: Dim) -> Shape:
        return tuple({self.batch: batch, self.token: tokens}.get(i, size) for i, size in enumerate(self.sizes))

    def joined(self, batch: Dim, tokens: Dim) -> Shape:
        pairs = list(zip(self.axes, self.split(batch, tokens), strict=True))
        axes = dict.fromkeys(axis for axis in self.axes if axis is not None)
        return tuple(product(size for own, size in pairs if own == axis) for axis in axes)


def digits(shape: Shape, layout: Layout) -> Digits | None:
    """None unless the layout has a place for tokens and all other sizes are numbers."""
    found: list[tuple[str, Dim | None, int | None]] = []
    for axis, size in enumerate(shape):
        places = [(role, place) for role, place in zip("BT", layout, strict=True) if place and place.axis == axis]
        rest: Dim | None = size
        for role, place in sorted(places, key=lambda pair: -typical(pair[1].inner)):
            outer = rest and quotient(rest, place.size * place.inner)
            found += [("", outer, axis), (role, 1, axis)] if outer != 1 else [(role, 1, axis)]
            rest = place.inner
        if rest != 1 or not places:
            found.append(("", rest, axis))
    if layout.batch is None:
        found = [("B", 1, 0), *found[1:]] if found[0][:2] == ("", 1) else [("B", 1, None), *found]
    roles, sizes, axes = zip(*found, strict=True)
    if layout.token is None or not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    return Digits(sizes, axes, roles.index("B"), roles.index("T"))


def target(shape: Shape) -> list[int]:
    """For `Reshape`, from a shape in which -1 stood for the batch or the tokens."""
    return [size if isinstance(size, int) and size > 0 else -1 for size in shape]
