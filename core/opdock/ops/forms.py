"""The forms that operator functions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

import numpy as np

from opdock.ir.dtypes import Array
from opdock.ir.operator import find_operator
from opdock.plugin.backend import Precision
from opdock.runtime import eager
from opdock.runtime.attributes import Scalar
from opdock.runtime.stream import Stream
from opdock.runtime.tensor import Tensor

# An array is copied to the other operands' backend. A number takes their type.
Operand: TypeAlias = Tensor | Array | Scalar | int | float
Ints: TypeAlias = Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    """What every operator function takes."""

    out: Tensor | Sequence[Tensor] | None
    precision: Precision
    stream: Stream | None


class WindowOptions(Options, total=False):
    """And how a window slides. `pads` has the amounts before each spatial axis, then those after."""

    strides: Ints
    dilations: Ints
    pads: Ints
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Unary(Protocol):
    def __call__(
        self, x: Operand, *, out: Tensor | None = None, precision: Precision = "exact", stream: Stream | None = None
    ) -> Tensor: ...


class Binary(Protocol):
    def __call__(
        self,
        a: Operand,
        b: Operand,
        *,
        out: Tensor | None = None,
        precision: Precision = "exact",
        stream: Stream | None = None,
    ) -> Tensor: ...


def _described(function: Function, name: str, doc: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "opdock.ops", doc
    return function


def unary(op: str, name: str, doc: str) -> Unary:
    apply = eager.apply

    def function(
        x: Operand, *, out: Tensor | None = None, precision: Precision = "exact", stream: Stream | None = None
    ) -> Tensor:
        return apply(op, (x,), out, precision, stream)  # type: ignore[no-any-return]

    return _described(function, name, doc)


def binary(op: str, name: str, doc: str) -> Binary:
    apply = eager.apply

    def function(
        a: Operand,
        b: Operand,
        *,
        out: Tensor | None = None,
        precision: Precision = "exact",
        stream: Stream | None = None,
    ) -> Tensor:
        return apply(op, (a, b), out, precision, stream)  # type: ignore[no-any-return]

    return _described(function, name, doc)


def several(op: str, inputs: tuple[Any, ...], options: Any, /, **attributes: Any) -> Any:
    """Whatever `options` has besides `Options` is an attribute too."""
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    out, precision, stream = options.pop("out", None), options.pop("precision", "exact"), options.pop("stream", None)
    return eager.apply(op, inputs, out, precision, stream, (*attributes.items(), *options.items()))


one: Callable[..., Tensor] = several


def apply(
    op: str,
    *inputs: Any,
    out: Tensor | Sequence[Tensor] | None = None,
    precision: Precision = "exact",
    stream: Stream | None = None,
    outputs: int | None = None,
    **attributes: Any,
) -> Any:
    """Any operator by its ONNX name, a plugin's included, with ONNX's inputs and attributes.

    It returns a tensor, or a tuple if there are several `outputs`. An input that decides a shape is read at once.
    """
    operands = list(inputs)
    for index, slot in enumerate(find_operator(op).inputs[: len(inputs)]):
        if slot.static and inputs[index] is not None:
            operands[index], attributes[slot.name] = None, np.asarray(inputs[index]).tolist()
    options = Options(out=out, precision=precision, stream=stream)
    return several(op, flattened(operands), options, **attributes, output_count=outputs)


def flattened(operands: Sequence[Any]) -> tuple[Any, ...]:
    """The operands, with the members of a list of tensors in its place."""
    return tuple(item for operand in operands for item in (operand if _holds_tensors(operand) else [operand]))


def _holds_tensors(operand: Any) -> bool:
    return not isinstance(operand, Tensor) and isinstance(operand, Sequence) and all(
        isinstance(item, Tensor | np.ndarray) for item in operand
    )  # fmt: skip
