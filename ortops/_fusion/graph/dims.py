"""Sizes that are known only at run time, as polynomials in symbols that are never negative.

Polynomials have one normal form, so `==` is a proof. SymPy has the same algebra, but is too slow to run on every node.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

_Monomial = tuple[str, ...]
_TYPICAL_SIZE = 1009
_MOST_TERMS, _HIGHEST_DEGREE = 64, 16


@dataclass(frozen=True, slots=True)
class Polynomial:
    """A sum of products of symbols, with integer coefficients. One without symbols is always a plain `int`."""

    terms: tuple[tuple[_Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        total = dict(self.terms)
        for monomial, coefficient in _terms(other):
            total[monomial] = total.get(monomial, 0) + coefficient
        return _normal(total)

    def __mul__(self, other: Dim) -> Dim:
        total: dict[_Monomial, int] = {}
        for left, a in self.terms:
            for right, b in _terms(other):
                monomial = tuple(sorted(left + right))
                total[monomial] = total.get(monomial, 0) + a * b
        return _normal(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Polynomial:
    return Polynomial((((name,), 1),))


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return total


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """`dividend / divisor` if the division is exact for all values of the symbols."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    result: Dim = 0
    lead, lead_coefficient = _terms(divisor)[-1]
    while dividend != 0:
        monomial, coefficient = _terms(dividend)[-1]
        if coefficient % lead_coefficient or Counter(lead) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(lead)).elements()))
        step = _normal({rest: coefficient // lead_coefficient})
        result, dividend = result + step, dividend - step * divisor
    return result


def at_most(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` is certain."""
    return all(coefficient >= 0 for _, coefficient in _terms(large - small))


def is_never_one(size: Dim) -> bool:
    """Such a size cannot be broadcast."""
    terms = dict(_terms(size))
    constant = terms.pop((), 0)
    step = math.gcd(*terms.values())
    return at_most(2, size) or ((constant - 1) % step != 0 if step else constant != 1)


def summands(size: Dim) -> list[Dim]:
    return [_normal({monomial: coefficient}) for monomial, coefficient in _terms(size)]


def factors(summand: Dim) -> list[Dim]:
    ((monomial, coefficient),) = _terms(summand)
    return [*map(symbol, monomial), *([] if coefficient == 1 else [coefficient])]


def symbols_of(size: Dim) -> list[Dim]:
    """In the order of their names."""
    return [symbol(name) for name in sorted({name for monomial, _ in _terms(size) for name in monomial})]


def substitute(size: Dim, replacement: Callable[[Dim], Dim]) -> Dim:
    """`size` with each symbol replaced."""
    if isinstance(size, int):
        return size
    return sum(product((c, *(replacement(symbol(name)) for name in monomial))) for monomial, c in size.terms)


def without_common_factor(size: Dim) -> Dim:
    if isinstance(size, int):
        return size
    shared = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in size.terms))
    common = _normal({tuple(sorted(shared.elements())): math.gcd(*(c for _, c in size.terms))})
    return quotient(size, common) or size


def sides(difference: Dim) -> tuple[Dim, Dim]:
    """`a` and `b` with no negative coefficient, such that `difference` is `a - b` or `b - a`."""
    left = _normal({monomial: c for monomial, c in _terms(difference) if c > 0})
    first, second = sorted((left, left - difference), key=order)
    return first, second


def order(size: Dim) -> tuple[tuple[_Monomial, int], ...]:
    """A key that sorts sizes in the same way in every process."""
    return _terms(size)


def is_plausible(size: Dim) -> bool:
    """Whether a size fits into int64 and is worth following. Each squaring doubles the length of a formula."""
    terms = _terms(size)
    return len(terms) <= _MOST_TERMS and all(len(m) <= _HIGHEST_DEGREE and -(2**63) <= c < 2**63 for m, c in terms)


def typical(size: Dim) -> int:
    """A stand-in for sorting sizes of which one divides the other."""
    return sum(coefficient * math.prod(_TYPICAL_SIZE for _ in monomial) for monomial, coefficient in _terms(size))


def static(shape: Iterable[Dim | None] | None) -> tuple[int, ...] | None:
    """The same sizes, if all are plain numbers."""
    if shape is None:
        return None
    sizes = tuple(shape)
    numbers = tuple(size for size in sizes if isinstance(size, int))
    return numbers if len(numbers) == len(sizes) else None


def _terms(size: Dim) -> tuple[tuple[_Monomial, int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _normal(total: Mapping[_Monomial, int]) -> Dim:
    # By degree and then by name: long division needs an order that multiplication keeps.
    terms = sorted((term for term in total.items() if term[1]), key=lambda term: (len(term[0]), term[0]))
    return Polynomial(tuple(terms)) if terms and terms[-1][0] else total.get((), 0)
