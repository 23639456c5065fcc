"""Decides which facts about its inputs a plan may treat as symbols, and binds those symbols for each run."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from opdock.graph.trace import Trace
from opdock.ir import dims
from opdock.ir.dims import Dim, Size, Sizes
from opdock.ir.dtypes import INT32, INT64, DType
from opdock.ir.graph import Value, constant
from opdock.ir.operator import MAX_SYMBOLIC_ELEMENTS, find_operator
from opdock.ir.source import untyped
from opdock.ir.spec import TensorSpec


class Shaped(Protocol):
    """An array, or anything else with its dtype and shape. Contents are read only where they decide a shape."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


def is_tensor(item: Any) -> bool:
    return hasattr(item, "dtype") and item.dtype.kind not in "OUS"


def handed_on(name: str, values: Mapping[str, Value]) -> TensorSpec:
    """An input of a later plan. Sizes that are symbols here are so there too, from its first run."""
    if name not in values or not is_tensor(values[name]):
        return untyped([name])[0]
    value = values[name]
    return TensorSpec(value.dtype, [size if isinstance(size, int) else str(size) for size in value.shape], name)


@dataclass
class Signature:
    """The inputs of one plan. None stands for one that is not a numeric tensor."""

    values: list[Value | None]
    _symbols: dict[Size, str] = field(default_factory=dict)

    def symbol(self, name: str) -> Size:
        size = dims.symbol(name)
        self._symbols[size] = name
        return size

    def bind(self, inputs: Sequence[Any]) -> Sizes | None:
        """The symbols' sizes, or None if these inputs do not fit."""
        bound: dict[str, int] = {}

        def fit(expected: Sequence[Dim], actual: Sequence[int]) -> bool:
            return len(expected) == len(actual) and all(
                size >= 1 and bound.setdefault(self._symbols[dim], size) == size
                if isinstance(dim, Size)
                else dim == size
                for dim, size in zip(expected, actual, strict=True)
            )

        for value, item in zip(self.values, inputs, strict=True):
            if value is None or not is_tensor(item):
                fits = value is None and not is_tensor(item)
            else:
                fits = value.dtype == item.dtype and fit(value.shape, item.shape)
                if fits and value.sizes is not None:
                    fits = fit(value.sizes.ravel().tolist(), np.ravel(item).tolist())
                elif fits and value.constant is not None and value.constant.size:
                    fits = value.constant.tobytes() == np.asarray(item).tobytes()
            if not fits:
                return None
        return Sizes(bound)


@dataclass
class History:
    """What a model has seen of its sizes. Its runners share this, so a new plan's parts need not learn it again."""

    first_seen: dict[str, int] = field(default_factory=dict)
    changing: set[str] = field(default_factory=set)
    from_data: set[str] = field(default_factory=set)  # names of values, any of whose sizes may be the one that changes

    def foresee(self, specs: Sequence[TensorSpec], traced: Trace) -> None:
        """Notes what is likely to change among the inputs of the next plan, which spares it a second one."""
        nodes = (node for node in traced.on_host if not find_operator(node.op).structural)
        self.from_data.update(name for node in nodes for name in node.outputs)
        for spec in specs:
            if (value := traced.values.get(spec.name)) is not None and value.sizes is not None:
                sizes = enumerate(value.sizes.flat)
                self.changing.update(_element(spec.name, n) for n, size in sizes if isinstance(size, Size))
            elif value is not None and value.size == 1:
                self.from_data.add(spec.name)


def _element(name: str, index: int) -> str:
    return f"{name}({index})"


class Generaliser:
    """A size is a symbol if the model declares it so, if it comes from data, or once it has been seen to change."""

    def __init__(self, specs: Sequence[TensorSpec], history: History) -> None:
        self.specs, self.history = specs, history

    def declared(self) -> Signature | None:
        """The signature that the model states, if it states every rank."""
        if any((spec.shape is None or 0 in spec.shape) and spec.dtype != object for spec in self.specs):
            return None
        signature = Signature([])
        for spec in self.specs:
            shape = tuple(
                size if isinstance(size, int) else signature.symbol(size or f"{spec.name}[{axis}]")
                for axis, size in enumerate(spec.shape or ())
            )
            signature.values.append(None if spec.dtype == object else _input(spec.dtype, shape, spec.name))
        return signature

    def observed(self, inputs: Sequence[Any], needed: Collection[str], *, concrete: bool = False) -> Signature:
        """A signature that these inputs fit. The contents of the `needed` ones are part of it."""
        signature = Signature([])
        names: dict[Hashable, str] = {}

        def generalise(place: str, size: int, declared: str | None, *, from_data: bool) -> Dim:
            first = self.history.first_seen.setdefault(place, size)
            if first != size or (from_data and size > 1):
                self.history.changing.add(place)
            if concrete or size < 1 or not (declared or place in self.history.changing):
                return size
            key = declared or first, size  # sizes that have always moved together are taken to be one
            if key not in names:
                names[key] = declared if declared and declared not in names.values() else f"{place}#{len(names)}"
            return signature.symbol(names[key])

        for spec, item in zip(self.specs, inputs, strict=True):
            computed = spec.name in self.history.from_data
            if not is_tensor(item):
                value = None
            elif spec.name not in needed:
                stated = spec.shape if spec.shape and len(spec.shape) == len(item.shape) else [0] * len(item.shape)
                places = [f"{spec.name}[{axis}]" for axis in range(len(stated))]
                labels = [
                    None if isinstance(size, int) else size or place for size, place in zip(stated, places, strict=True)
                ]
                shape = tuple(
                    map(partial(generalise, from_data=computed and spec.shape is None), places, item.shape, labels)
                )
                value = _input(item.dtype, item.shape if 0 in shape else shape, spec.name)
            elif item.dtype in (INT32, INT64) and 0 < np.size(item) <= MAX_SYMBOLIC_ELEMENTS:
                sizes = [
                    generalise(_element(spec.name, n), size, None, from_data=computed)
                    for n, size in enumerate(np.ravel(item).tolist())
                ]
                value = constant(np.array(sizes, object).reshape(item.shape), item.dtype)
            else:
                value = constant(np.array(item))
            signature.values.append(value)
        return signature


def _input(dtype: DType, shape: tuple[Dim, ...], name: str) -> Value:
    if 0 in shape:
        return constant(np.empty(tuple(map(int, shape)), dtype))
    return Value(dtype, shape, name=name)
