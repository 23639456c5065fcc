"""Typed graphs. A value points at the node that makes it, so a graph is just its inputs and outputs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from opdock.ir import dims
from opdock.ir.dims import Dim, Shape, Size
from opdock.ir.dtypes import INT64, Array, DType
from opdock.ir.spec import TensorSpec

# Every operator by name. `opdock.ir.operator` fills it; values need it for Python's arithmetic syntax.
OPERATORS: dict[str, Any] = {}

_SERIALS = itertools.count()
_LARGEST_KEYED_BY_CONTENT = 16


def _syntax(name: str, *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        result: Value = OPERATORS[name](other, self) if reflected else OPERATORS[name](self, other)
        return result

    return method


@dataclass(eq=False, repr=False)
class Value:
    """A tensor in a graph: an input, a constant, a small array of symbolic sizes, or a node's output."""

    dtype: DType
    shape: Shape
    node: Node | None = None
    constant: Array | None = None
    sizes: Array | None = None
    name: str = ""
    # Equal keys mean equal contents, across all plans of a model: backends cache prepared weights under it.
    key: Hashable = field(default_factory=_SERIALS.__next__)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, self.shape, self.name)

    @property
    def known(self) -> Array | None:
        """The contents, if planning knows them: numbers, or an object array with `Size`s in it."""
        return self.sizes if self.constant is None else self.constant

    @property
    def scalar(self) -> Any:
        """The number in a constant of one element, else None."""
        return self.constant.item() if self.constant is not None and self.constant.size == 1 else None

    def made_by(self, *ops: str) -> Node | None:
        return self.node if self.node is not None and self.node.op in ops else None

    def __repr__(self) -> str:
        return str(self.spec)

    __array_ufunc__ = None  # so that `array * value` comes here
    __add__, __radd__ = _syntax("Add"), _syntax("Add", reflected=True)
    __sub__, __rsub__ = _syntax("Sub"), _syntax("Sub", reflected=True)
    __mul__, __rmul__ = _syntax("Mul"), _syntax("Mul", reflected=True)
    __truediv__, __rtruediv__ = _syntax("Div"), _syntax("Div", reflected=True)
    __lt__, __gt__ = _syntax("Less"), _syntax("Less", reflected=True)
    __and__, __or__, __xor__ = _syntax("BitwiseAnd"), _syntax("BitwiseOr"), _syntax("BitwiseXor")
    __matmul__ = _syntax("MatMul")

    def __neg__(self) -> Value:
        result: Value = OPERATORS["Neg"](self)
        return result


def constant(contents: Any, dtype: DType | None = None) -> Value:
    """A value known while planning. `contents` may hold `Size`s."""
    if not isinstance(contents, np.ndarray) or contents.dtype == object:
        items = np.array(contents, object)
        if any(isinstance(item, Size) for item in items.flat):
            dtype = INT64 if dtype is None else dtype
            return Value(dtype, items.shape, sizes=items, key=(dtype, items.shape, *items.flat))
        if isinstance(contents, np.ndarray):
            contents = np.reshape(items.tolist(), items.shape)
    array = np.asarray(contents, dtype)
    if array.size <= _LARGEST_KEYED_BY_CONTENT:
        return Value(array.dtype, array.shape, constant=array, key=(array.dtype, array.shape, array.tobytes()))
    return Value(array.dtype, array.shape, constant=array)


@dataclass(eq=False, repr=False)
class Node:
    """One use of an operator, with canonical attributes. `sources` names the model's nodes that it stands for."""

    op: str
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any]
    sources: tuple[str, ...]
    outputs: tuple[Value, ...] = ()
    serial: int = field(default_factory=_SERIALS.__next__)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.inputs))})"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes that the outputs depend on, producers first."""
        return ancestors(self.outputs, stop=self.inputs)

    @cached_property
    def readers(self) -> Mapping[Value, list[Node | None]]:
        """Who reads each value. None stands for the graph's caller."""
        readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        for value in self.outputs:
            readers[value].append(None)
        return readers


def ancestors(values: Iterable[Value], stop: Iterable[Value] = (), since: int = 0) -> list[Node]:
    """The nodes between `stop` and `values`, producers first, leaving out those older than the serial `since`."""
    boundary, pending = set(stop), list(values)
    found: set[Node] = set()
    while pending:
        value = pending.pop()
        if value.node and value.node.serial >= since and value.node not in found and value not in boundary:
            found.add(value.node)
            pending.extend(value.node.inputs)
    return sorted(found, key=lambda node: node.serial)
