"""Pointwise mathematics as one typed expression. A backend spells each primitive once, and gets every fusion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opdock.ir.dtypes import Array, DType
from opdock.ir.operator import find_operator

Spelled = TypeVar("Spelled")


@dataclass(frozen=True)
class Term:
    """A primitive applied to earlier terms, or one of the two leaves.

    `"input"` reads the operand numbered `leaf`. `"literal"` is the number whose bytes are `leaf`.
    """

    op: str
    dtype: DType
    arguments: tuple[int, ...] = ()
    leaf: Any = None

    @property
    def literal(self) -> Any:
        return np.frombuffer(self.leaf, self.dtype)[0]


@dataclass(frozen=True)
class Expression:
    """Terms in the order of their evaluation. The last one is the result."""

    terms: tuple[Term, ...]

    @classmethod
    def identity(cls, dtype: DType) -> Expression:
        return cls((Term("input", dtype, leaf=0),))

    @property
    def dtype(self) -> DType:
        return self.terms[-1].dtype

    @property
    def is_identity(self) -> bool:
        return len(self.terms) == 1 and self.terms[0].op == "input"

    def spell(
        self, inputs: Sequence[Spelled], spelling: Callable[[Term, list[Spelled], list[DType]], Spelled]
    ) -> Spelled:
        """Walks the terms. `spelling` gets each literal and primitive, with its arguments and their types."""
        spelled: list[Spelled] = []
        for term in self.terms:
            arguments = [spelled[index] for index in term.arguments]
            types = [self.terms[index].dtype for index in term.arguments]
            spelled.append(inputs[term.leaf] if term.op == "input" else spelling(term, arguments, types))
        return spelled[-1]

    def evaluate(self, *inputs: Array) -> Array:
        """The result by the primitives' NumPy definitions."""

        def compute(term: Term, arguments: list[Array], _: list[DType]) -> Array:
            if term.op == "literal":
                return np.asarray(term.literal)
            attributes = {"to": term.dtype} if term.op == "Cast" else {}
            return np.asarray(find_operator(term.op).evaluate(arguments, attributes)[0], term.dtype)

        return self.spell(inputs, compute)

    def __str__(self) -> str:
        return " ".join(term.op for term in self.terms if term.arguments) or "Copy"
