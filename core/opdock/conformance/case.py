"""A case is a small graph, written as nested `Call`s on `Data`. Its arrays are drawn only when it runs."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opdock.ir.dtypes import BOOL, INTEGERS, Array, DType
from opdock.ir.graph import constant
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec

Fill: TypeAlias = Callable[[np.random.Generator, tuple[int, ...], DType], Any]


def ordinary(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Any:
    """Floats from a normal distribution, and integers from their type's whole range and from near zero."""
    if dtype == BOOL:
        return rng.random(shape) < 0.5
    if dtype not in INTEGERS:
        return rng.standard_normal(shape)
    limits = np.iinfo(dtype)
    small = rng.integers(max(limits.min, -9), 10, shape, dtype)
    return np.where(rng.random(shape) < 0.5, small, rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def between(low: float, high: float) -> Fill:
    """Uniform, with both ends included for integers."""
    return lambda rng, shape, dtype: (
        rng.integers(int(low), int(high) + 1, shape) if dtype in INTEGERS else rng.uniform(low, high, shape)
    )


@dataclass(frozen=True, eq=False)
class Data:
    """An input of the graph, or a constant. A size that is a name stays symbolic while the backend compiles."""

    dtype: DType
    shape: tuple[int | str, ...]
    fill: Fill = ordinary
    constant: bool = False

    @classmethod
    def of(cls, contents: Any, dtype: DType, *, constant: bool = False) -> Data:
        return cls(dtype, np.shape(contents), lambda *_: contents, constant)

    def draw(self, seed: Sequence[int], sizes: Mapping[str, int]) -> Array:
        shape = tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)
        with np.errstate(all="ignore"):
            return np.array(self.fill(np.random.default_rng(seed), shape, self.dtype), self.dtype, order="C")


class Call:
    """One node. Inputs that decide a shape, such as Reshape's, are given as attributes."""

    def __init__(self, op: str, *inputs: Operand | None, output_count: int = 1, **attributes: Any) -> None:
        self.op, self.inputs, self.output_count, self.attributes = op, inputs, output_count, attributes


Operand: TypeAlias = Data | Call


@dataclass(frozen=True, eq=False)
class Case:
    """Its id is `subject/dtype/variant`, where the subject is an operator or a part of the contract."""

    subject: str
    dtype: DType
    variant: str

    @property
    def id(self) -> str:
        return f"{self.subject}/{self.dtype}/{self.variant}"


@dataclass(frozen=True, eq=False)
class GraphCase(Case):
    """The graph is compiled once, and runs once for each entry of `sizes`. With `raises`, it must report an error."""

    outputs: tuple[Call, ...]
    sizes: tuple[Mapping[str, int], ...] = ({},)
    raises: bool = False

    @property
    def seed(self) -> int:
        return zlib.crc32(self.id.encode())

    def instances(self) -> tuple[SourceGraph, list[list[Array]]]:
        """The graph, and its inputs for each run."""
        names: dict[Operand, list[str]] = {}
        nodes: list[SourceNode] = []

        def visit(item: Operand) -> list[str]:
            if item not in names and isinstance(item, Data):
                names[item] = [f"data{len(names)}"]
            elif item not in names and isinstance(item, Call):
                inputs = tuple("" if operand is None else visit(operand)[0] for operand in item.inputs)
                names[item] = [f"{item.op}{len(names)}.{index}" for index in range(item.output_count)]
                nodes.append(SourceNode(item.op, inputs, tuple(names[item]), item.attributes))
            return names[item]

        outputs = tuple(TensorSpec(np.dtype(object), None, name) for call in self.outputs for name in visit(call))
        leaves = [(item, name, n) for n, (item, (name, *_)) in enumerate(names.items()) if isinstance(item, Data)]
        fed = [(item, name, n) for item, name, n in leaves if not item.constant]
        source = SourceGraph(
            tuple(TensorSpec(item.dtype, item.shape, name) for item, name, _ in fed),
            outputs,
            tuple(nodes),
            {name: constant(item.draw([self.seed, n], {})) for item, name, n in leaves if item.constant},
        )
        return source, [
            [item.draw([self.seed, n, run], sizes) for item, _, n in fed] for run, sizes in enumerate(self.sizes)
        ]


def case(call: Call, dtype: DType, variant: str, *sizes: Mapping[str, int]) -> GraphCase:
    """A case of the outermost operator of `call`."""
    return GraphCase(call.op, dtype, variant, (call,), sizes or ({},))
