"""Convolution."""

from collections.abc import Sequence
from typing import Any

from opdock.definitions.checks import common_dtype, require
from opdock.definitions.creation import full
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import cast
from opdock.definitions.views import along_axis, conform, transpose, with_shape
from opdock.definitions.windows import Window
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.dtypes import FLOATS, HALVES
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit


def checked_convolution(
    x: Value, w: Value, group: int, kernel_shape: Sequence[int] | None = None, **geometry: Any
) -> tuple[Value, Window, Shape]:
    """The input with its channels spelled as the weights' are, the window, and the output's shape."""
    require(x.rank == w.rank > 2, f"the input {x} and the weights {w} must have one rank, of 3 or more")
    require(group > 0 and not w.shape[0] % group, f"{w.shape[0]} output channels do not divide into {group} groups")
    channels = int(w.shape[1]) * group
    require(dims.assume_equal(x.shape[1], channels), f"the input {x} must have {channels} channels")
    window = Window.over(x, w.shape[2:], **geometry)
    require(not kernel_shape or tuple(kernel_shape) == window.kernel_shape, f"kernel_shape contradicts the weights {w}")
    x = conform(x, (x.shape[0], channels, *x.shape[2:]))
    return x, window, (x.shape[0], w.shape[0], *window.positions(x.shape))


def with_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + along_axis(conform(bias, y.shape[1:2]), 1, y.rank)


@define("Conv", "X, W, B? -> Y")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
    auto_pad: str = "NOTSET",
) -> Value:
    """A node has `group` and the fields of a `Window`. The bias is an Add after it."""
    dtype = common_dtype(x, w, among=FLOATS)
    x, window, shape = checked_convolution(
        x, w, group, kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad
    )
    y = full(shape, 0, dtype) if 0 in x.shape else emit([x, w], dtype, shape, group=group, **vars(window))
    return with_bias(y, bias)


@conv.decomposes
def _(x: Value, w: Value, *, group: int, **geometry: Any) -> Value:
    if x.dtype in HALVES:
        return cast(conv(widen(x), widen(w), group=group, **geometry), to=x.dtype)
    return convolve_by_product(x, w, group, Window(**geometry))


def convolve_by_product(x: Value, w: Value, group: int, window: Window) -> Value:
    positions, depth = window.positions(x.shape), dims.product(w.shape[1:])
    spatial, taps = range(2, 2 + window.rank), range(2 + window.rank, 2 + 2 * window.rank)
    columns = transpose(window.unfold(x), perm=(0, 1, *taps, *spatial))
    columns = with_shape(columns, x.shape[0], group, depth, dims.product(positions))
    return with_shape(with_shape(w, group, w.shape[0] // group, depth) @ columns, x.shape[0], w.shape[0], *positions)
