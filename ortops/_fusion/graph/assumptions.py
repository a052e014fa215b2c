"""Sizes that the facts take to be equal without proof, so that a rewrite which builds on them can check them.

Exporters take the sizes for a `Reshape` from any tensor that had them in the traced run. Read literally, such a target
has nothing to do with the tensor that is reshaped, and the number of heads is anybody's guess.
"""

from __future__ import annotations

from typing import NamedTuple

from ortops._fusion.graph import dims
from ortops._fusion.graph.dims import Dim, Shape, product, quotient
from ortops._fusion.graph.symbols import Symbols


class Equality(NamedTuple):
    """Two sizes that must be equal, and what to tell the user if they are not."""

    left: Dim
    right: Dim
    cause: str


def in_terms_of(symbols: Symbols, before: Shape, target: Shape) -> Shape | None:
    """The sizes of a `Reshape`, written with the symbols of its input, if that is likely to be the same."""
    own = {symbols.likely(symbol): symbol for size in before for symbol in dims.symbols_of(size)}
    whole = {symbols.likely(size): size for size in before if not isinstance(size, int)}

    def translate(size: Dim) -> Dim:
        if size in before:
            return size
        likely = symbols.likely(size)
        return whole.get(likely) or dims.substitute(likely, lambda symbol: own.get(symbol, symbol))

    after = tuple(map(translate, target))
    return None if quotient(product(before), product(after)) is None else after
