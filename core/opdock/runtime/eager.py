"""One operator at once: a graph of one node, behind a cache."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import BOOL, FLOAT32, DType
from opdock.ir.graph import Value, constant
from opdock.ir.operator import Operator, find_operator
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Precision
from opdock.runtime.attributes import Scalar, as_array, checked_attributes
from opdock.runtime.call import Call, Computation, Invocation, check_tensor
from opdock.runtime.creation import upload
from opdock.runtime.layout import Layout, Place, find_place
from opdock.runtime.runner import Runner
from opdock.runtime.target import choose_targets
from opdock.runtime.tensor import Tensor

if TYPE_CHECKING:
    from opdock.runtime.stream import Stream

Attributes: TypeAlias = tuple[tuple[str, Any], ...]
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
    placed = next((item.layout for item in (*inputs, *_listed(out)) if isinstance(item, Tensor)), stream)
    place = getattr(placed, "place", None) or find_place(None)
    types = [item.dtype for item in inputs if isinstance(item, Tensor | np.ndarray)]
    beside = next((dtype for dtype in types if dtype != BOOL), FLOAT32 if op == "Where" or not types else BOOL)
    operands: list[Any] = [None if item is None else as_tensor(item, beside, place) for item in inputs]
    if op == "Pow" and len(inputs) == 2 and type(inputs[1]) in (int, float) and inputs[1] in (1, 2, 3):
        operands[1] = Scalar(inputs[1], beside)  # as a constant, it turns into products
    try:
        hash((attributes, precision))
    except TypeError:
        choose_targets(place.backends, precision)
        attributes = tuple(checked_attributes(find_operator(op), dict(attributes)).items())
    keys = [getattr(item, "layout", item) for item in operands]
    cached = all(isinstance(value, Hashable) for _, value in attributes)
    call = (_call if cached else _call.__wrapped__)(op, attributes, precision, *keys)
    return call, [item for item in operands if isinstance(item, Tensor)]


def as_tensor(item: Any, dtype: DType, place: Place) -> Tensor:
    """Arrays are copied. Numbers and lists take `dtype`, and are inputs too, so that a new number compiles nothing."""
    if isinstance(item, Tensor):
        return item
    if isinstance(item, int | float | Scalar | np.generic):
        return _number(place, dtype, repr(item), item)
    return upload(as_array(item, dtype if isinstance(item, list | tuple) else None), place)


@lru_cache(256)
def _number(place: Place, dtype: DType, spelling: str, number: Any) -> Tensor:
    """`spelling` tells 0.0 from -0.0."""
    return Number.of(upload(np.asarray(Scalar(number, dtype)), place))


class Number(Tensor):
    """A tensor that stands for a Python number, which a capture may take as a constant."""

    __slots__ = ()

    @classmethod
    def of(cls, tensor: Tensor) -> Number:
        return cls(tensor.storage, tensor.layout, tensor.buffer)


@lru_cache(2048)
def _call(op: str, attributes: Attributes, precision: Precision, *operands: Layout | Scalar | None) -> Call:
    layouts = [item for item in operands if isinstance(item, Layout)]
    if not all(item is None or isinstance(item, Layout | Scalar) for item in operands):
        raise TypeError  # another library's `layout`
    place = layouts[0].place if layouts else find_place(None)
    if other := next((layout.place for layout in layouts if layout.place.home is not place.home), None):
        raise InputError(f"{op} got tensors on different backends, {place.home} and {other.home}: move one with .to()")
    kinds = [TensorSpec(item.dtype, None) if isinstance(item, Layout) else item for item in operands]
    cached = all(isinstance(value, Hashable) for _, value in attributes)
    return (_computation if cached else _computation.__wrapped__)(op, attributes, precision, place, *kinds).call(
        layouts
    )


@lru_cache(256)
def _computation(
    op: str, attributes: Attributes, precision: Precision, place: Place, *kinds: TensorSpec | Scalar | None
) -> Computation:
    """It serves all shapes. Once a size has been seen to change, a new one costs arithmetic only."""
    inputs = [constant(np.asarray(kind)) if isinstance(kind, Scalar) else kind for kind in kinds]
    source = single_node(find_operator(op), inputs, dict(attributes))
    return Computation(op, Runner(source, choose_targets(place.backends, precision)), place)


def slot_names(slots: Sequence[Any], count: int) -> list[str]:
    """A name for each of `count` inputs or outputs. Those in a variadic slot are numbered."""
    if slots and slots[-1].variadic:
        fixed = [slot.name for slot in slots[:-1]]
        return (fixed + [f"{slots[-1].name}[{index}]" for index in range(count - len(fixed))])[:count]
    return [slot.name for slot in slots[:count]]


def single_node(
    operator: Operator[Any], inputs: Sequence[TensorSpec | Value | None], attributes: Mapping[str, Any]
) -> SourceGraph:
    attributes = checked_attributes(operator, attributes)
    required = sum(not slot.optional for slot in operator.outputs)
    count = attributes.pop("output_count", None) or attributes.get("num_outputs") or required or len(operator.outputs)
    names, outputs = slot_names(operator.inputs, len(inputs)), slot_names(operator.outputs, count)
    if len(names) < len(inputs):
        raise InputError(f"{operator.name} has at most {len(names)} inputs, not {len(inputs)}")
    if len(outputs) != count:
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
