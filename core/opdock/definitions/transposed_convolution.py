"""ConvTranspose, as plain convolutions whose results interleave.

Along an axis with stride `s`, the outputs `r, r + s, r + 2s, ...` form phase `r`. Each phase is a convolution of the
input with some of the kernel's taps, and phases of one geometry share a Conv as further output channels. No zero is
stuffed into the input or the weights, so nothing is multiplied in vain and a NaN reaches only the outputs that read it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opdock.definitions.checks import common_dtype, require
from opdock.definitions.convolution import conv, with_bias
from opdock.definitions.creation import full
from opdock.definitions.movement import concat
from opdock.definitions.views import broadcast_to, conform, move_axis, narrow, reindex, tile, transpose, with_shape
from opdock.definitions.windows import Window
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.dtypes import FLOATS
from opdock.ir.graph import Value
from opdock.ir.operator import define


@dataclass(frozen=True)
class _Phases:
    """`count` neighbouring phases. The first one reads the taps `taps`, and each later one the taps after those."""

    count: int
    taps: range
    delay: int = 0  # how many input positions lie between an output and what its first tap reads
    gap: int = 1  # how many lie between what two successive taps read


@dataclass(frozen=True)
class _Axis:
    """The outputs that are kept lie in the `blocks` groups of `stride` outputs from `first_block` on."""

    phases: list[_Phases]
    first_block: Dim
    blocks: Dim


def _phases(kernel: int, stride: int, dilation: int) -> list[_Phases]:
    if dilation == 1:
        longer = kernel % stride
        runs = [_Phases(longer, range(0, kernel, stride)), _Phases(stride - longer, range(longer, kernel, stride))]
        return [run for run in runs if run.count]
    period = stride // math.gcd(stride, dilation)
    runs, covered = [], 0
    for tap in sorted(range(min(kernel, period)), key=lambda tap: tap * dilation % stride):
        delay, phase = divmod(tap * dilation, stride)
        runs.append(_Phases(phase - covered, range(0)))
        runs.append(_Phases(1, range(tap, kernel, period), delay, period * dilation // stride))
        covered = phase + 1
    return [run for run in (*runs, _Phases(stride - covered, range(0))) if run.count]


@define("ConvTranspose", "X, W, B? -> Y")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Value:
    common_dtype(x, w, among=FLOATS)
    require(x.rank == w.rank > 2, f"the input {x} and the weights {w} must have one rank, of 3 or more")
    require(group > 0 and not w.shape[0] % group, f"{w.shape[0]} input channels do not divide into {group} groups")
    require(dims.assume_equal(x.shape[1], w.shape[0]), f"the input {x} must have {w.shape[0]} channels")
    window = Window.over(x, w.shape[2:], strides, dilations, pads, auto_pad)
    require(not kernel_shape or tuple(kernel_shape) == window.kernel_shape, f"kernel_shape contradicts the weights {w}")
    starts, sizes = _kept_outputs(x, window, auto_pad, output_padding, output_shape)
    channels = w.shape[1] * group
    if 0 in x.shape:
        return with_bias(full((x.shape[0], channels, *sizes), 0, x.dtype), bias)
    tiles = window.kernel_shape == window.strides and window.dilations == (1, 1) and group == 1
    if tiles and starts == (0, 0) and sizes == (x.shape[2] * window.strides[0], x.shape[3] * window.strides[1]):
        return _tiled(conform(x, (x.shape[0], w.shape[0], *x.shape[2:])), w, bias)
    axes = [
        _Axis(_phases(kernel, step, gap), start // step, dims.ceil_divide(start % step + size, step))
        for kernel, step, gap, start, size in zip(
            window.kernel_shape, window.strides, window.dilations, starts, sizes, strict=True
        )
    ]
    w = with_shape(w, group, w.shape[0] // group, *w.shape[1:])
    bias = None if bias is None else with_shape(conform(bias, (channels,)), group, 1, w.shape[2])

    def joined(chosen: tuple[_Phases, ...]) -> Value:
        if len(chosen) == window.rank:
            return _convolve(x, w, bias, axes, chosen)
        return concat(*(joined((*chosen, run)) for run in axes[len(chosen)].phases), axis=2 + 2 * len(chosen))

    padded = (axis.blocks * step for axis, step in zip(axes, window.strides, strict=True))
    y = move_axis(with_shape(joined(()), x.shape[0], *padded, channels), -1, 1)
    for axis, (start, size, step) in enumerate(zip(starts, sizes, window.strides, strict=True), 2):
        y = narrow(y, axis, start % step, size)
    return y


def _tiled(x: Value, w: Value, bias: Value | None) -> Value:
    """Where each pixel becomes a patch of its own, as in U-Net, a product for each line writes the image in order."""
    (batch, inputs, height, width), (_, outputs, down, across) = x.shape, w.shape
    lines = with_shape(move_axis(x, 1, -1), batch, height, 1, width, inputs)
    y = lines @ with_shape(transpose(w, perm=(2, 0, 3, 1)), down, inputs, across * outputs)
    if bias is not None:
        y += tile(conform(bias, (outputs,)), repeats=(across,))
    return move_axis(with_shape(y, batch, height * down, width * across, outputs), -1, 1)


def _kept_outputs(
    x: Value, window: Window, auto_pad: str, extras: Sequence[int] | None, wanted: Sequence[Dim] | None
) -> tuple[Shape, Shape]:
    """For each axis, where the result starts within all that the kernel reaches, and how long it is."""
    extras, spatial = extras or [0] * window.rank, x.shape[2:]
    require(len(extras) == window.rank and min(extras) >= 0, f"output_padding {list(extras)} does not fit {x}")
    reach = [
        (size - 1) * step + extent + extra
        for size, step, extent, extra in zip(spatial, window.strides, window.extents, extras, strict=True)
    ]
    if wanted:
        require(len(wanted) in (window.rank, x.rank), f"output_shape {list(wanted)} does not fit {x}")
        wanted = wanted[-window.rank :]
    elif auto_pad.startswith("SAME"):
        wanted = [dims.minimum(n * step, whole) for n, step, whole in zip(spatial, window.strides, reach, strict=True)]
    else:
        wanted = [whole - sum(window.pads[axis :: window.rank]) for axis, whole in enumerate(reach)]
        require(all(dims.assume_at_most(1, size) for size in wanted), "the pads leave no output")
        return window.pads[: window.rank], tuple(wanted)
    cuts = [dims.maximum(whole - size, 0) for whole, size in zip(reach, wanted, strict=True)]
    return tuple((cut + (auto_pad != "SAME_UPPER")) // 2 for cut in cuts), tuple(wanted)


def _convolve(x: Value, w: Value, bias: Value | None, axes: list[_Axis], runs: tuple[_Phases, ...]) -> Value:
    """One run of phases along each axis, as `[batch, blocks, phases, blocks, phases, ..., groups, outputs]`.

    With the channels last, interleaving moves whole pixels, and along a single axis it moves nothing.
    """
    (group, inputs, outputs), rank = w.shape[:3], len(axes)
    counts, blocks = [run.count for run in runs], [axis.blocks for axis in axes]
    channels = group * math.prod(counts) * outputs
    if bias is not None:
        bias = with_shape(broadcast_to(bias, (group, math.prod(counts), outputs)), channels)
    if all(run.taps for run in runs):
        lengths = [len(run.taps) for run in runs]
        backward = [(axis, -run.taps.step) for axis, run in enumerate(runs, 3)]
        walks = ((0, 1), *((axis, 1) for axis in range(3, 3 + rank)), (2, 1), (1, 1), *backward)
        last_taps = (0, 0, 0, *(run.taps[-1] for run in runs))
        w = reindex(w, shape=(group, *counts, outputs, inputs, *lengths), walks=walks, starts=last_taps)
        before = [run.delay + (len(run.taps) - 1) * run.gap - a.first_block for run, a in zip(runs, axes, strict=True)]
        after = [a.first_block + a.blocks - run.delay - n for run, a, n in zip(runs, axes, x.shape[2:], strict=True)]
        pads, gaps = [dims.maximum(amount, 0) for amount in before + after], [run.gap for run in runs]
        y = conv(x, with_shape(w, channels, inputs, *lengths), bias, group=group, dilations=gaps, pads=pads)
        for axis in range(rank):
            y = narrow(y, 2 + axis, pads[axis] - before[axis], blocks[axis])
    else:
        y = with_bias(full((x.shape[0], channels, *blocks), 0, x.dtype), bias)
    y = with_shape(y, x.shape[0], group, *counts, outputs, *blocks)
    interleaved = [position for axis in range(rank) for position in (3 + rank + axis, 2 + axis)]
    return transpose(y, perm=(0, *interleaved, 1, 2 + rank))
