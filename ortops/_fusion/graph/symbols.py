"""Where the symbols in sizes come from, and which of them are likely to be equal.

Each dynamic axis of an input has a symbol of its own, whatever its name: ONNX Runtime does not enforce names, and
exporters reuse them. Other symbols have a formula, or stand for what some node happens to give.

Sizes that meet, as in a broadcast, are equal in most runs. That is a hint for matching, and never a proof.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ortops._fusion.graph import dims
from ortops._fusion.graph.dims import Dim, at_most, quotient

# "slice" takes the length of an axis, a start and an end. The others are as in Python, or as their ONNX operators.
BROADCAST, SLICE, FLOOR_DIVISION = "broadcast", "slice", "//"
_OPERATORS = frozenset({BROADCAST, SLICE, FLOOR_DIVISION, "Mod", "Max", "Min"})


class Formula(NamedTuple):
    op: str
    args: tuple[Dim, ...]


class Symbols:
    """The symbols of one model. An older symbol has a smaller name."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Dim] = {}
        self._formulas: dict[Dim, Formula] = {}
        self._hints: dict[Dim, Dim] = {}
        self._likely: dict[Dim, Dim] = {}

    def get(self, key: tuple[Hashable, ...]) -> Dim:
        """The same key gives the same symbol, and the empty one gives a new symbol."""
        if not key or key not in self._by_key:
            size = self._by_key[key or (object(),)] = dims.symbol(f"{len(self._by_key):08}")
            if key and key[0] in _OPERATORS:
                self._formulas[size] = Formula(str(key[0]), key[1:])  # type: ignore[arg-type]
            return size
        return self._by_key[key]

    def formula(self, size: Dim) -> Formula | None:
        return self._formulas.get(size)

    def broadcast(self, sizes: Iterable[Dim]) -> Dim:
        """The length of an axis in which these lengths meet."""
        distinct = list(dict.fromkeys(size for size in sizes if size != 1))
        for other in distinct[1:]:
            self.meet(self._asked_for(distinct[0]), self._asked_for(other))
            self.meet(distinct[0], other)
        if decisive := sorted((size for size in distinct if dims.is_never_one(size)), key=lambda n: type(n) is not int):
            return decisive[0]
        members = {member for size in distinct for member in self._members(size)}
        members -= {member for member in members if self._is_prefix_within(member, members)}
        if len(members) < 2:
            return members.pop() if members else 1
        return self.get((BROADCAST, *sorted(members, key=dims.order)))

    def covers(self, large: Dim, small: Dim) -> bool:
        """Whether broadcasting `small` with `large` is certain to leave `large` as it is."""
        members = set(self._members(large))
        return dims.is_never_one(large) or all(
            size == 1 or size in members or self._is_prefix_within(size, members) for size in self._members(small)
        )

    def _members(self, size: Dim) -> tuple[Dim, ...]:
        formula = self._formulas.get(size)
        return formula.args if formula is not None and formula.op == BROADCAST else (size,)

    def _asked_for(self, size: Dim) -> Dim:
        """`n` for the length of `table[:n]`, since a table of positions is expected to be long enough."""
        op, args = self._formulas.get(size, ("", ()))
        return args[2] if op == SLICE and isinstance(args[0], int) and args[1] == 0 and at_most(0, args[2]) else size

    def _is_prefix_within(self, size: Dim, others: set[Dim]) -> bool:
        """`table[:n]` is 1 long where `n` is, so it never widens `n`."""
        op, args = self._formulas.get(size, ("", ()))
        return op == SLICE and args[1] == 0 and at_most(1, args[0]) and others.issuperset(self._members(args[2]))

    def meet(self, a: Dim, b: Dim) -> None:
        """Note that two sizes are expected to be equal."""
        if a == b or isinstance(a, int) or isinstance(b, int):
            return
        difference = dims.without_common_factor(self.likely(a) - self.likely(b))
        for symbol in reversed(dims.symbols_of(difference)):
            for rest in (symbol - difference, symbol + difference):
                # "The cache is empty" would also make two sizes equal, and is not what anyone expects.
                if not isinstance(rest, int) and at_most(0, rest) and not self._depends_on(rest, symbol):
                    self._hints[symbol] = rest
                    self._likely.clear()
                    return

    def _depends_on(self, size: Dim, symbol: Dim) -> bool:
        waiting, seen = [size], set[Dim]()
        while waiting:
            fresh = set(dims.symbols_of(waiting.pop())) - seen
            seen |= fresh
            waiting += [arg for one in fresh if one in self._formulas for arg in self._formulas[one].args]
        return symbol in seen

    def likely(self, size: Dim) -> Dim:
        """The size in a run where all sizes that meet are equal."""
        return dims.substitute(size, self._likely_symbol)

    def _likely_symbol(self, symbol: Dim) -> Dim:
        if symbol not in self._likely:
            # Hints can lead in a circle, which ends here.
            self._likely[symbol] = symbol
            self._likely[symbol] = self._resolve(symbol)
        return self._likely[symbol]

    def _resolve(self, symbol: Dim) -> Dim:
        if symbol in self._hints:
            return self.likely(self._hints[symbol])
        if symbol not in self._formulas:
            return symbol
        op, given = self._formulas[symbol]
        args = tuple(map(self.likely, given))
        if op == BROADCAST:
            return max(args, key=dims.typical)
        # `x[:, :1]` meets longer axes because it is broadcast, not because it is as long.
        if op == SLICE and args[2] - args[1] == 1:
            return 1
        if op == SLICE and at_most(0, args[1]) and at_most(args[1], args[2]) and at_most(args[2], args[0]):
            return args[2] - args[1]
        whole = quotient(*args) if op == FLOOR_DIVISION else None
        return self.likely(self.get((op, *args))) if whole is None else whole
