"""One operator at once: a graph of one node, behind a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import FLOAT32, INT64, DType
from opdock.ir.graph import Value, constant
from opdock.ir.operator import Operator, Slot, find_operator
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Precision
from opdock.runtime.attributes import Scalar, as_array, as_int, checked_attributes
from opdock.runtime.call import Call, Computation, Invocation, check_tensor
from opdock.runtime.layout import Layout, Place, find_place
from opdock.runtime.runner import Runner
from opdock.runtime.target import choose_targets
from opdock.runtime.tensor import Tensor

if TYPE_CHECKING:
    from opdock.runtime.stream import Stream

Attributes: TypeAlias = tuple[tuple[str, Any], ...]
_INDEX_SLOTS = frozenset({"indices", "I"})
_TYPED, _NUMBERS = (Tensor, np.ndarray), (int, float, Scalar, np.generic)
_layout_of = attrgetter("layout")


def apply(
    op: str,
    inputs: Sequence[Any],
    out: Any = None,
    precision: Precision = "exact",
    stream: Stream | None = None,
    attributes: Attributes = (),
) -> Any:
    """The output, or a tuple of several. The attribute `output_count` asks for optional ones."""
    try:
        call = _call(op, attributes, precision, *map(_layout_of, inputs))
    except (AttributeError, TypeError):  # an input is no tensor, or an attribute cannot be hashed
        call = None
    if call is None:
        call, inputs = _call_on_anything(op, inputs, out, precision, stream, attributes)
    if out is None:
        return call.run(inputs, stream)
    outputs = _listed(out)
    if len(outputs) != len(call.layouts):
        raise InputError(f"{op} has {len(call.layouts)} outputs here, and out has {len(outputs)}")
    for given, layout in zip(outputs, call.layouts):  # noqa: B905 - just checked
        if getattr(given, "layout", None) is not layout:
            check_tensor("out", given, layout, call.place)
    Invocation(call, inputs, outputs).run(stream)
    return out


def _listed(out: Any) -> Sequence[Any]:
    return (out,) if isinstance(out, Tensor) or not isinstance(out, Sequence) else tuple(out)


def _call_on_anything(
    op: str, inputs: Sequence[Any], out: Any, precision: Precision, stream: Stream | None, attributes: Attributes
) -> tuple[Call, list[Tensor]]:
    operator = find_operator(op)
    place, beside = _surroundings(op, inputs, out, stream)
    tensors: list[Tensor] = []
    keys: list[Layout | Scalar | None] = []
    for index, item in enumerate(inputs):
        if item is None:
            keys.append(None)
        elif op == "Pow" and index and type(item) in (int, float) and item in (1, 2, 3):
            keys.append(Scalar(item, beside))  # as a constant, it turns into products
        else:
            tensor = item if type(item) is Tensor else as_tensor(item, plain_dtype(operator, index, beside), place)
            tensors.append(tensor)
            keys.append(tensor.layout)
    if _is_hashable((attributes, precision)):
        return _call(op, attributes, precision, *keys), tensors
    attributes = tuple(checked_attributes(operator, dict(attributes)).items())
    make = _call if _is_hashable((attributes, precision)) else _call.__wrapped__
    return make(op, attributes, precision, *keys), tensors


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _surroundings(op: str, inputs: Sequence[Any], out: Any, stream: Stream | None) -> tuple[Place, DType]:
    """Where operands that are no tensors go, and the type that numbers take: the first that is not bool."""
    place = dtype = None
    for item in inputs:
        if place is None and isinstance(item, Tensor):
            place = item.layout.place
        if (dtype is None or dtype.kind == "b") and isinstance(item, _TYPED):
            dtype = item.dtype
    if place is None:
        placed = next((item.layout for item in _listed(out) if isinstance(item, Tensor)), stream)
        place = getattr(placed, "place", None) or find_place(None)
    return place, FLOAT32 if dtype is None or (dtype.kind == "b" and op == "Where") else dtype


def plain_dtype(operator: Operator[Any], index: int, beside: DType) -> DType:
    """The type that Python's numbers take in a slot, beside an input of some type."""
    return INT64 if index < len(operator.inputs) and operator.inputs[index].name in _INDEX_SLOTS else beside


def as_tensor(item: Any, dtype: DType, place: Place) -> Tensor:
    """Arrays are copied. Numbers and lists take `dtype`, and are inputs too, so that a new number compiles nothing."""
    if isinstance(item, Tensor):
        return item
    if isinstance(item, _NUMBERS):
        return _number(place, dtype, repr(item), item)
    return Tensor.holding(as_array(item, dtype if isinstance(item, list | tuple) else None), place)


@lru_cache(256)
def _number(place: Place, dtype: DType, spelling: str, number: Any) -> Tensor:
    """`spelling` tells 0.0 from -0.0."""
    held = Tensor.holding(np.asarray(Scalar(number, dtype)), place)
    return Number(held.storage, held.layout, held.buffer)


class Number(Tensor):
    """A tensor that stands for a Python number, which a capture may take as a constant."""

    __slots__ = ()


@lru_cache(2048)
def _call(op: str, attributes: Attributes, precision: Precision, *operands: Layout | Scalar | None) -> Call:
    layouts = [item for item in operands if isinstance(item, Layout)]
    if not all(item is None or isinstance(item, Layout | Scalar) for item in operands):
        raise TypeError  # another library's `layout`
    place = layouts[0].place if layouts else find_place(None)
    if other := next((layout.place for layout in layouts if layout.place.home is not place.home), None):
        raise InputError(f"{op} got tensors on different backends, {place.home} and {other.home}: move one with .to()")
    kinds = [TensorSpec(item.dtype, None) if isinstance(item, Layout) else item for item in operands]
    compute = _computation if _is_hashable((attributes, precision)) else _computation.__wrapped__
    return compute(op, attributes, precision, place, *kinds).call(layouts)


@lru_cache(256)
def _computation(
    op: str, attributes: Attributes, precision: Precision, place: Place, *kinds: TensorSpec | Scalar | None
) -> Computation:
    """It serves all shapes. Once a size has been seen to change, a new one costs arithmetic only."""
    inputs = [constant(np.asarray(kind)) if isinstance(kind, Scalar) else kind for kind in kinds]
    source = single_node(find_operator(op), inputs, dict(attributes))
    return Computation(op, Runner(source, choose_targets(place.backends, precision)), place)


def slot_names(slots: Sequence[Slot], count: int) -> list[str]:
    """A name for each of `count` inputs or outputs. Those in a variadic slot are numbered."""
    if slots and slots[-1].variadic:
        fixed = [slot.name for slot in slots[:-1]]
        return (fixed + [f"{slots[-1].name}[{index}]" for index in range(count - len(fixed))])[:count]
    return [slot.name for slot in slots[:count]]


def single_node(
    operator: Operator[Any], inputs: Sequence[TensorSpec | Value | None], attributes: Mapping[str, Any]
) -> SourceGraph:
    attributes = checked_attributes(operator, attributes)
    count = as_int(attributes.pop("output_count", _usual_count(operator, inputs, attributes)), "outputs")
    names, outputs = slot_names(operator.inputs, len(inputs)), slot_names(operator.outputs, count)
    if len(names) < len(inputs):
        raise InputError(f"{operator.name} has at most {len(names)} inputs, not {len(inputs)}")
    if not 0 < count == len(outputs):
        raise InputError(f"{operator.name} cannot have {count} outputs")
    named = list(zip(names, inputs, strict=True))
    for index, slot in enumerate(operator.inputs):
        if not slot.optional and slot.name not in attributes and (index >= len(inputs) or inputs[index] is None):
            raise InputError(f"{operator.name} needs its input {slot.name!r}")
    reads = tuple("" if item is None else name for name, item in named)
    return SourceGraph(
        tuple(TensorSpec(item.dtype, item.shape, name) for name, item in named if isinstance(item, TensorSpec)),
        tuple(TensorSpec(np.dtype(object), None, name) for name in outputs),
        (SourceNode(operator.name, reads, tuple(outputs), attributes, operator.name),),
        {name: item for name, item in named if isinstance(item, Value)},
    )


def _usual_count(operator: Operator[Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> int:
    """How many outputs to compute: the required ones, or all if none is. A model says so by listing them."""
    if operator.name == "Split":
        parts = attributes.get("split", ())
        count = inputs[1].size if len(inputs) > 1 and inputs[1] is not None else len(parts)
        return int(count or attributes.get("num_outputs", 1))
    return sum(not slot.optional for slot in operator.outputs) or len(operator.outputs)
