"""Fourier transforms and mel filters. A complex tensor has its real and imaginary parts along a last axis."""

from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axis, common_dtype, require, single
from opdock.definitions.creation import table
from opdock.definitions.movement import pad
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import cast
from opdock.definitions.views import conform, move_axis, reindex, with_shape
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import FLOAT32, FLOAT64, FLOATS, Array, DType
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit

LONGEST_TRANSFORM_BY_PRODUCT = 2048


def _spectrum_shape(length: Dim, inverse: bool, onesided: bool) -> tuple[Dim, int]:
    return (length, 2) if not onesided else (length, 1) if inverse else (length // 2 + 1, 2)


@define("Fourier", "input -> output")
def fourier(x: Value, *, length: Dim, inverse: bool, onesided: bool) -> Value:
    """DFT along the last axis but one, which has exactly the samples or bins that `length` calls for."""
    shape = (*x.shape[:-2], *_spectrum_shape(length, inverse, onesided))
    return emit([x], x.dtype, shape, length=length, inverse=inverse, onesided=onesided)


@fourier.computes
def _transformed(x: Array, *, length: int, inverse: bool, onesided: bool) -> Array:
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    if inverse and onesided:
        return np.fft.irfft(signal, length)[..., None]
    spectrum = (np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft)(signal, length)
    return np.stack([spectrum.real, spectrum.imag], -1)


@table("FourierMatrix")
def _fourier_matrix(samples: int, parts: int, length: int, inverse: bool, onesided: bool) -> Array:
    impulses = np.eye(samples * parts).reshape(-1, samples, parts)
    return _transformed(impulses, length=length, inverse=inverse, onesided=onesided)


@fourier.decomposes
def _(x: Value, *, length: Dim, inverse: bool, onesided: bool) -> Value | None:
    # ONNX's test of the complex inverse expects the very rounding errors of NumPy's FFT, which a product lacks.
    if (inverse and not onesided) or not dims.assume_at_most(length, LONGEST_TRANSFORM_BY_PRODUCT):
        return None
    given, wanted = x.shape[-2:], _spectrum_shape(length, inverse, onesided)
    matrix = _fourier_matrix(x.dtype, (dims.product(given), dims.product(wanted)), *given, length, inverse, onesided)
    return with_shape(with_shape(x, *x.shape[:-2], dims.product(given)) @ matrix, *x.shape[:-2], *wanted)


@define("DFT", "input, dft_length?!, axis?! -> output")
def dft(x: Value, *, dft_length: Dim | None = None, axis: int = -2, inverse: int = 0, onesided: int = 0) -> Value:
    dtype, axis = common_dtype(x, among=FLOATS), checked_axis(single(axis, "axis"), x.rank)
    require(axis < x.rank - 1 and int(x.shape[-1]) in (1, 2), f"{x} must end in an axis of 1 or 2, after the signal's")
    x = conform(x, (*x.shape[:-1], int(x.shape[-1])))
    require(inverse or not onesided or x.shape[-1] == 1, "a one-sided transform takes a real signal")
    size, from_half = x.shape[axis], inverse and onesided
    length = (2 * (size - 1) if from_half else size) if dft_length is None else single(dft_length, "dft_length")
    require(dims.assume_at_most(1, length), f"the transform's length must be positive, not {length}")
    x = pad(move_axis(widen(x), axis, -2), pads=(0, (length // 2 + 1 if from_half else length) - size), axes=[-2])
    return cast(
        move_axis(fourier(x, length=length, inverse=bool(inverse), onesided=bool(onesided)), -2, axis), to=dtype
    )


@define("STFT", "signal, frame_step!, window?, frame_length?! -> output")
def stft(
    x: Value, window: Value | None = None, *, frame_step: Dim, frame_length: Dim | None = None, onesided: int = 1
) -> Value:
    signal = with_shape(x, *x.shape, 1) if x.rank == 2 else x
    require(signal.rank == 3, f"the signal must be [batch, samples, 1 or 2], not {x}")
    (batch, samples, parts), step = signal.shape, single(frame_step, "frame_step")
    length = (
        (samples if window is None else window.size) if frame_length is None else single(frame_length, "frame_length")
    )
    require(dims.assume_at_most(1, step), f"frame_step must be positive, not {step}")
    require(dims.assume_at_most(length, samples), f"a frame of {length} samples is longer than the signal {x}")
    shape = (batch, (samples - length) // step + 1, length, parts)
    frames = reindex(widen(signal), shape=shape, walks=((0, 1), (1, step), (1, 1), (2, 1)))
    if window is not None:
        frames *= with_shape(widen(conform(window, (length,))), length, 1)
    return cast(dft(frames, onesided=onesided), to=x.dtype)


@table("MelFilters")
def _mel_filters(bands: int, length: int, rate: int, lowest: float, highest: float) -> Array:
    """Triangles whose corners are whole bins, evenly spaced in log(1 + hertz / 700)."""
    pitches = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False, dtype=FLOAT64)
    corners = (length + 1) * 700 * np.expm1(pitches) // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.where((left < bins) & (bins < right), slopes, 0))


@define("MelWeightMatrix", "num_mel_bins!, dft_length!, sample_rate!, lower_edge_hertz!, upper_edge_hertz! -> output")
def mel_weight_matrix(
    *,
    num_mel_bins: Dim,
    dft_length: Dim,
    sample_rate: int,
    lower_edge_hertz: float,
    upper_edge_hertz: float,
    output_datatype: DType = FLOAT32,
) -> Value:
    given: tuple[Any, ...] = num_mel_bins, dft_length, sample_rate, lower_edge_hertz, upper_edge_hertz
    bands, length, rate, lowest, highest = (single(number, "each input") for number in given)
    require(0 <= lowest <= highest <= rate / 2, f"{lowest} to {highest} Hz is not a band within a rate of {rate}")
    return _mel_filters(output_datatype, (length // 2 + 1, bands), bands, length, rate, lowest, highest)
