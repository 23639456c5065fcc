"""How an operator is defined, and how calling it on values grows a graph.

    @define("Softmax", "input -> output")
    def softmax(x, *, axis=-1):            # checks its arguments, then returns `emit(...)` or other operators' results
    @softmax.computes                      # its meaning in NumPy
    @softmax.decomposes                    # its meaning in simpler operators, for backends that refuse it

An operator that never calls `emit` is only a spelling of others, and backends never see it. One that does must accept
its own node's inputs and attributes again. `emit` folds constants and reuses a node that was already built.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from opdock.errors import ModelError, UnsupportedError
from opdock.ir import dims
from opdock.ir.dims import Shape, Size
from opdock.ir.dtypes import BOOL, INT64, Array, DType
from opdock.ir.graph import OPERATORS, Node, Value, constant
from opdock.ir.spec import format_shape

MAX_RANK = 32
MAX_TENSOR_BYTES = 1 << 40
MAX_FOLDED_GROWTH = 1 << 26  # in elements, beyond four for each of the inputs', as 2-bit weights unpack to
# One pass may fold this many bytes, and `FOLDED_PER_BYTE` more for each of the model's own that it reads.
MAX_FOLDED_BYTES = 1 << 30
FOLDED_PER_BYTE = 32
MAX_SYMBOLIC_ELEMENTS = 64
_ALWAYS_FOLDED = 1 << 10  # in bytes: shapes depend on such constants

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


class ValueNeeded(Exception):  # noqa: N818 - control flow, not a failure
    """A shape depends on the contents of `value`, so the plan splits until they are known."""

    def __init__(self, value: Value) -> None:
        self.value = value


class RunsOnHost(Exception):  # noqa: N818 - control flow, not a failure
    """The outputs cannot be described before the operator has run, so it runs on the host between two plans."""


@dataclass(frozen=True)
class Slot:
    """In a signature, `B?` is optional, `inputs*` is variadic, and `shape!` must be known while planning."""

    name: str
    optional: bool
    variadic: bool
    static: bool

    @classmethod
    def parse(cls, text: str) -> tuple[Slot, ...]:
        words = text.replace(",", " ").split()
        return tuple(cls(word.rstrip("?*!"), "?" in word, "*" in word, "!" in word) for word in words)


@dataclass(eq=False)
class Operator(Generic[Result]):
    name: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    build: Callable[..., Result]
    # False keeps a node on constants until a backend has seen it, as it must see quantised weights.
    folds: bool = True
    # Control flow and containers: the core runs them whichever backends were chosen.
    structural: bool = False
    compute: Callable[..., Any] | None = None
    compute_sizes: Callable[..., Any] | None = None
    decompose: Callable[..., Any] | None = None
    on_host: Callable[..., Any] | None = None

    def computes(self, function: Function) -> Function:
        """Registers the NumPy definition, which takes arrays and the node's attributes."""
        self.compute = function
        return function

    def computes_sizes(self, function: Function) -> Function:
        """Registers the definition on object arrays of `Dim`s. It returns None where it cannot tell."""
        self.compute_sizes = function
        return function

    def decomposes(self, function: Function) -> Function:
        """Registers the definition in simpler operators. It returns None where it has none."""
        self.decompose = function
        return function

    def runs_on_host(self, function: Function) -> Function:
        """Registers what runs after `RunsOnHost`, or on inputs that are not numeric tensors.

        It gets every input by slot and the attributes as the model states them, with each subgraph as a `Subgraph`.
        A sequence is a list, and an empty optional is None.
        """
        self.on_host = function
        return function

    @cached_property
    def attributes(self) -> Mapping[str, inspect.Parameter]:
        parameters = inspect.signature(self.build).parameters
        return {name: item for name, item in parameters.items() if item.kind is item.KEYWORD_ONLY}

    @cached_property
    def _keywords(self) -> frozenset[str] | None:
        """Those that `build` takes, or None if it takes any."""
        parameters = inspect.signature(self.build).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        return None if takes_any else frozenset(self.attributes) - {"output_count"}

    def check_arguments(self, inputs: Sequence[object], attributes: Mapping[str, Any]) -> None:
        """What can be checked of a model's node without types or shapes. An omitted input is falsy."""
        if len(inputs) > len(self.inputs) and not any(slot.variadic for slot in self.inputs):
            raise UnsupportedError(f"opdock takes {len(self.inputs)} inputs for it, not {len(inputs)}")
        for position, slot in enumerate(self.inputs):
            given = (position < len(inputs) and inputs[position]) or slot.name in attributes
            if not (given or slot.optional or slot.variadic):
                raise ModelError(f"its input {slot.name} is missing")
        if self._keywords is not None and not self._keywords.issuperset(attributes):
            raise UnsupportedError(f"opdock does not take its attribute {min(attributes.keys() - self._keywords)!r}")

    def __call__(self, *inputs: Any, **attributes: Any) -> Result:
        """Inputs are values, arrays or numbers, by slot. Static ones reach `build` as keywords, in Python types."""
        operands = list(inputs)
        for position, slot in reversed(list(enumerate(self.inputs[: len(inputs)]))):
            if slot.static and (given := operands.pop(position)) is not None:
                attributes[slot.name] = contents(given) if isinstance(given, Value) else given
        token = _DEFINING.set(self)
        try:
            return self.build(*_as_values(operands), **attributes)
        finally:
            _DEFINING.reset(token)

    def evaluate(self, arrays: Sequence[Array], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
        """The outputs of one of this operator's nodes, by its definition."""
        if self.compute is not None:
            with np.errstate(all="ignore"):
                return as_tuple(self.compute(*arrays, **attributes))
        assert self.decompose is not None
        with Builder(folds_everything=True).building():
            return tuple(value.constant for value in as_tuple(self.decompose(*map(constant, arrays), **attributes)))


_DEFINING: ContextVar[Operator[Any]] = ContextVar("defining")


def define(name: str, signature: str, **traits: bool) -> Callable[[Callable[..., Result]], Operator[Result]]:
    """Defines an operator. Outside ONNX's default domain, the name is `domain.Name`."""

    def register(build: Callable[..., Result]) -> Operator[Result]:
        if name in OPERATORS:
            raise ModelError(f"the operator {name} is already defined")
        inputs, outputs = map(Slot.parse, signature.split("->"))
        defined = OPERATORS[name] = Operator(name, inputs, outputs, build, **traits)  # type: ignore[arg-type]
        return defined

    return register


def find_operator(name: str) -> Operator[Any]:
    if name not in OPERATORS:
        raise UnsupportedError(f"the operator {name} is not supported: neither opdock nor a plugin defines it")
    found: Operator[Any] = OPERATORS[name]
    return found


def contents(value: Value) -> Any:
    """The contents of a value that decides a shape: a number or a flat tuple, perhaps with `Size`s."""
    if value.known is None:
        raise ValueNeeded(value)
    return tuple(value.known.ravel().tolist()) if value.rank else value.known.item()


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _as_values(operands: list[Any]) -> list[Any]:
    """Python numbers take the type of the operands beside them."""
    if all(operand is None or isinstance(operand, Value) for operand in operands):
        return operands
    beside = next((item.dtype for item in operands if isinstance(item, Value) and item.dtype != BOOL), None)

    def convert(operand: Any) -> Any:
        if isinstance(operand, np.ndarray | np.generic):
            return constant(np.asarray(operand))
        if isinstance(operand, Size):
            return OPERATORS["Cast"](constant(operand), to=INT64 if beside is None else beside)
        return constant(operand, beside) if isinstance(operand, int | float) else operand

    return [convert(operand) for operand in operands]


@dataclass
class Builder:
    """The state of one pass over a graph. New nodes take `sources` from here."""

    folds_everything: bool = False
    sources: tuple[str, ...] = ()
    built: dict[Hashable, tuple[Value, ...]] = field(default_factory=dict)
    created: list[Node] = field(default_factory=list)
    _allowance: int = MAX_FOLDED_BYTES
    _counted: set[Hashable] = field(default_factory=set)

    def affords(self, node: Node) -> bool:
        """Whether folding this node keeps within the limits. What is not folded is computed when the model runs."""
        for value in node.inputs:
            if isinstance(value.key, int) and value.key not in self._counted:  # folded ones are keyed by lineage
                self._counted.add(value.key)
                self._allowance += FOLDED_PER_BYTE * _nbytes(value)
        growth = sum(int(value.size) for value in node.outputs) - 4 * sum(int(value.size) for value in node.inputs)
        return growth <= MAX_FOLDED_GROWTH and sum(map(_nbytes, node.outputs)) <= max(self._allowance, _ALWAYS_FOLDED)

    def spend(self, inputs: Sequence[Array], result: Array) -> None:
        if not any(np.may_share_memory(result, array) for array in inputs):
            self._allowance -= result.nbytes

    @contextmanager
    def building(self) -> Iterator[Builder]:
        token = _BUILDER.set(self)
        try:
            yield self
        finally:
            _BUILDER.reset(token)


_BUILDER: ContextVar[Builder] = ContextVar("builder")


def emit(inputs: Sequence[Value], dtype: DType, shape: Shape, /, **attributes: Any) -> Value:
    """A node of the operator being defined. Attributes are numbers, `Dim`s, strings, dtypes or tuples of them."""
    return emit_several(inputs, [(dtype, shape)], **attributes)[0]


def emit_several(
    inputs: Sequence[Value], outputs: Sequence[tuple[DType, Shape]], /, **attributes: Any
) -> tuple[Value, ...]:
    operator, builder = _DEFINING.get(), _BUILDER.get()
    key = (operator.name, repr(attributes), *(value.key for value in inputs))
    if key not in builder.built:
        outputs = [(dtype, checked_shape(dtype, shape)) for dtype, shape in outputs]
        node = Node(operator.name, tuple(inputs), attributes, builder.sources)
        node.outputs = tuple(Value(dtype, shape, node) for dtype, shape in outputs)
        builder.built[key] = _fold(operator, node, key, builder) or node.outputs
        builder.created.append(node)
    return builder.built[key]


def checked_shape(dtype: DType, shape: Shape) -> Shape:
    """Symbolic sizes are never zero: an empty tensor has a static shape."""
    if len(shape) > MAX_RANK:
        raise ModelError(f"a tensor of rank {len(shape)} is over the limit of {MAX_RANK}")
    if not all(dims.assume_at_most(1, size) for size in shape):
        shape = tuple(map(int, shape))
        if any(size < 0 for size in shape):
            raise ModelError(f"the output would have the shape {format_shape(shape)}")
    if not dims.assume_at_most(dims.product(size for size in shape if size != 0) * dtype.itemsize, MAX_TENSOR_BYTES):
        raise ModelError(f"a tensor of shape {format_shape(shape)} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    return tuple(size if isinstance(size, Size) else int(size) for size in shape)


def _fold(operator: Operator[Any], node: Node, key: Hashable, builder: Builder) -> tuple[Value, ...] | None:
    if all(0 in value.shape for value in node.outputs):
        return tuple(constant(np.empty(value.shape, value.dtype)) for value in node.outputs)
    known = [value.known for value in node.inputs if value.known is not None]
    if len(known) < len(node.inputs) or not all(dims.is_static(value.shape) for value in node.outputs):
        return None
    if not all(map(_is_static, node.attributes.values())):
        return None
    elements = sum(int(value.size) for value in node.outputs)
    if any(value.constant is None for value in node.inputs):
        if operator.compute_sizes is None or elements > MAX_SYMBOLIC_ELEMENTS or node.output.dtype.kind not in "ib":
            return None
        sizes = operator.compute_sizes(*(array.astype(object) for array in known), **node.attributes)
        return None if sizes is None else (constant(np.array(sizes, object), node.output.dtype),)
    if not builder.folds_everything and not (operator.folds and builder.affords(node)):
        return None
    lineage = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
    folded = []
    for index, (array, value) in enumerate(zip(operator.evaluate(known, node.attributes), node.outputs, strict=True)):
        with np.errstate(all="ignore"):
            result = np.asarray(array, value.dtype).reshape(tuple(map(int, value.shape)))
        builder.spend(known, result)
        folded.append(constant(result))
        if isinstance(folded[-1].key, int):
            folded[-1].key = (lineage, index)
    return tuple(folded)


def _nbytes(value: Value) -> int:
    return int(value.size) * value.dtype.itemsize


def _is_static(attribute: Any) -> bool:
    return all(map(_is_static, attribute)) if isinstance(attribute, tuple) else not isinstance(attribute, Size)
