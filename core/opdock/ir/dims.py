"""Dimensions that stay symbolic while a graph is planned.

A `Dim` is an int or a `Size`: a polynomial over symbols, each of which stands for a size of at least 1. `==` compares
structure. Any other question that the structure cannot answer goes to the current `Assumptions`, which keeps the
answer as a guard. A plan serves every binding of its symbols under which its guards hold.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias


class Undecidable(Exception):  # noqa: N818 - control flow, not a failure
    """Planning cannot go on until the real sizes are known."""


@dataclass(frozen=True, eq=False)
class Atom:
    """A factor of a polynomial: a named symbol, or a function of other dimensions. Atoms are interned."""

    source: str | Callable[..., int]
    arguments: tuple[Dim, ...]
    lowest: float
    serial: int = field(default_factory=itertools.count().__next__)

    def __str__(self) -> str:
        if isinstance(self.source, str):
            return self.source
        return f"{self.source.__name__}({', '.join(map(str, self.arguments))})"


_Monomial: TypeAlias = tuple[Atom, ...]
_ATOMS: dict[tuple[Any, ...], Atom] = {}
_remembered = lru_cache(1 << 14)  # every layer of a model repeats the same arithmetic


class Size:
    """A dimension that is not known yet."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[_Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __repr__(self) -> str:
        return f"Size({sorted(([atom.serial for atom in atoms], factor) for atoms, factor in self.terms.items())})"

    def __str__(self) -> str:
        return " + ".join(
            "*".join(map(str, atoms if factor == 1 and atoms else (factor, *atoms)))
            for atoms, factor in self.terms.items()
        ).replace("+ -", "- ")

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __le__(self, other: Dim) -> bool:
        return _decide(other - self, operator.ge, hopeful=False)

    def __ge__(self, other: Dim) -> bool:
        return _decide(self - other, operator.ge, hopeful=False)

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __gt__(self, other: Dim) -> bool:
        return not self <= other

    def __bool__(self) -> bool:
        return not _decide(self, operator.eq, hopeful=False)

    def __index__(self) -> int:
        """The real size. The plan then serves that size only."""
        known = _ASSUMPTIONS.get().sizes
        if known is None:
            raise Undecidable(self)
        assume_equal(self, known[self])
        return known[self]


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Size:
    return _atom(name, (), 1)


def derive(function: Callable[..., int], *arguments: Dim, lowest: float = 0) -> Dim:
    """`function` of some dimensions, called as soon as they are known. It returns at least `lowest`."""
    return function(*arguments) if is_static(arguments) else _atom(function, arguments, lowest)


def is_static(shape: Iterable[Dim]) -> bool:
    return not any(isinstance(size, Size) for size in shape)


def product(shape: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in shape:
        total = total * size
    return total


def ceil_divide(size: Dim, divisor: Dim) -> Dim:
    return (size + divisor - 1) // divisor


def round_up(size: Dim, multiple: int) -> Dim:
    return ceil_divide(size, multiple) * multiple


def minimum(a: Dim, b: Dim) -> Dim:
    if lower_bound(b - a) >= 0:
        return a
    return b if lower_bound(a - b) >= 0 else derive(min, a, b, lowest=min(lower_bound(a), lower_bound(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if lower_bound(a - b) >= 0:
        return a
    return b if lower_bound(b - a) >= 0 else derive(max, a, b, lowest=max(lower_bound(a), lower_bound(b)))


@_remembered
def lower_bound(size: Dim) -> float:
    total: float = 0
    for atoms, factor in _terms(size).items():
        if atoms and (factor < 0 or (len(atoms) > 1 and any(atom.lowest < 0 for atom in atoms))):
            return -math.inf
        total += factor * math.prod(atom.lowest for atom in atoms)
    return total


def _atom(source: str | Callable[..., int], arguments: tuple[Dim, ...], lowest: float) -> Size:
    return Size({(_ATOMS.setdefault((source, arguments), Atom(source, arguments, lowest)),): 1})


def _terms(size: Dim) -> Mapping[_Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): operator.index(size)}


def _polynomial(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    summed: dict[_Monomial, int] = {}
    for atoms, factor in terms:
        summed[atoms] = summed.get(atoms, 0) + factor
    summed = {atoms: factor for atoms, factor in summed.items() if factor}
    return Size(summed) if any(summed) else summed.get((), 0)


@_remembered
def _add(a: Size, b: Dim) -> Dim:
    return _polynomial([*a.terms.items(), *_terms(b).items()])


@_remembered
def _multiply(a: Size, b: Dim) -> Dim:
    return _polynomial(
        (tuple(sorted(ours + theirs, key=lambda atom: atom.serial)), our_factor * their_factor)
        for ours, our_factor in a.terms.items()
        for theirs, their_factor in _terms(b).items()
    )


def floor(numerator: int, denominator: int) -> int:
    return numerator // denominator if denominator else 0


@_remembered
def _floor_divide(numerator: Dim, denominator: Dim) -> Dim:
    if numerator == denominator:
        return 1
    if len(_terms(denominator)) > 1:
        return derive(floor, numerator, denominator, lowest=_quotient_bound(numerator, denominator))
    ((divisor_atoms, divisor),) = _terms(denominator).items()
    whole, left = [], []
    for atoms, factor in _terms(numerator).items():
        if all(atoms.count(atom) >= divisor_atoms.count(atom) for atom in divisor_atoms):
            others = list(atoms)
            for atom in divisor_atoms:
                others.remove(atom)
            whole.append((tuple(others), factor // divisor))
            left.append((atoms, factor % divisor))
        else:
            left.append((atoms, factor))
    rest = _polynomial(left)
    if rest == 0:
        return _polynomial(whole)
    return _polynomial(whole) + derive(floor, rest, denominator, lowest=_quotient_bound(rest, denominator))


def _quotient_bound(numerator: Dim, denominator: Dim) -> float:
    if lower_bound(numerator) < 0 or lower_bound(denominator) < 1:
        return -math.inf
    return lower_bound(numerator) // denominator if isinstance(denominator, int) else 0


class Sizes:
    """One binding of the symbols. `sizes[dim]` is an int."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols
        self._known: dict[Size | Atom, int] = {}

    def __getitem__(self, size: Dim) -> int:
        if not isinstance(size, Size):
            return size
        if (value := self._known.get(size)) is None:
            value = self._known[size] = sum(
                math.prod(map(self._evaluate, atoms), start=factor) for atoms, factor in size.terms.items()
            )
        return value

    def _evaluate(self, atom: Atom) -> int:
        if isinstance(atom.source, str):
            return self.symbols[atom.source]
        if atom not in self._known:
            self._known[atom] = atom.source(*map(self.__getitem__, atom.arguments))
        return self._known[atom]

    def shape(self, shape: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, shape))

    def resolve(self, item: Any) -> Any:
        """`item` with every `Size` in it, through tuples and dicts, made an int."""
        if isinstance(item, tuple):
            return tuple(map(self.resolve, item))
        if isinstance(item, dict):
            return {key: self.resolve(value) for key, value in item.items()}
        return self[item] if isinstance(item, Size) else item


class _Typical(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return 64


@_remembered
def typical(size: Dim) -> int:
    """A plausible value, for choices that affect only speed."""
    return Sizes(_Typical())[size] if isinstance(size, Size) else size


_Relation: TypeAlias = Callable[[int, int], bool]


@dataclass
class Assumptions:
    """What planning took for granted about the symbols. With `sizes`, it takes only what is true of them."""

    sizes: Sizes | None = None
    guards: dict[tuple[Size, _Relation], bool] = field(default_factory=dict)

    def hold(self, sizes: Sizes) -> bool:
        return all(relation(sizes[size], 0) == answer for (size, relation), answer in self.guards.items())

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _ASSUMPTIONS.set(self)
        try:
            yield
        finally:
            _ASSUMPTIONS.reset(token)


_ASSUMPTIONS: ContextVar[Assumptions] = ContextVar("assumptions")


def assume_equal(a: Dim, b: Dim) -> bool:
    """Whether the two are equal. When nothing tells, the plan assumes so."""
    return a == b or _decide(a - b, operator.eq, hopeful=True)


def assume_at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b`. When nothing tells, the plan assumes so."""
    return _decide(b - a, operator.ge, hopeful=True)


def _decide(difference: Dim, relation: _Relation, *, hopeful: bool) -> bool:
    if not isinstance(difference, Size):
        return relation(difference, 0)
    if lower_bound(-difference) > 0:
        return False
    if lower_bound(difference) >= (1 if relation is operator.eq else 0):
        return relation is operator.ge
    assumptions = _ASSUMPTIONS.get()
    if (difference, relation) not in assumptions.guards:
        if assumptions.sizes is None and not hopeful:
            raise Undecidable(difference)
        answer = assumptions.sizes is None or relation(assumptions.sizes[difference], 0)
        assumptions.guards[difference, relation] = answer
    return assumptions.guards[difference, relation]
