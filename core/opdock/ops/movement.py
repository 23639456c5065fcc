"""Operators that rearrange, fill or convert. Each returns a new tensor; for views, slice or transpose the `Tensor`."""
# ruff: noqa: A001 - ONNX's names

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from opdock.errors import InputError
from opdock.ir.dtypes import FLOAT32
from opdock.ops.forms import Ints, Operand, Options, flattened, one, unary
from opdock.runtime.attributes import Scalar, as_dtype
from opdock.runtime.eager import as_tensor
from opdock.runtime.layout import find_place
from opdock.runtime.target import BackendChoice
from opdock.runtime.tensor import Tensor

copy = unary("Copy", "copy", "A contiguous copy, or a copy into `out`.")


def cast(x: Operand, to: Any, **options: Unpack[Options]) -> Tensor:
    """x in another type. Floats truncate to integers and saturate, with NaN as 0. Integers wrap around."""
    return one("Cast", (x,), options, to=to)


def fill(
    shape: Sequence[int],
    value: Scalar | float,
    dtype: Any = None,
    backend: BackendChoice = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of one number. The type is `dtype`, else that of `out` or of the number; a Python float is float32."""
    out, stream = options.get("out"), options.get("stream")
    if dtype is None:
        dtype = out.dtype if isinstance(out, Tensor) else FLOAT32 if type(value) is float else Scalar(value).dtype
    beside = out.layout if isinstance(out, Tensor) else stream
    place = beside.place if beside is not None and backend is None else find_place(backend)
    return one("Fill", (as_tensor(value, as_dtype(dtype), place),), options, shape=shape)


def concat(inputs: Sequence[Tensor], axis: int = 0, **options: Unpack[Options]) -> Tensor:
    """The tensors of a list or `TensorList`, joined along `axis`."""
    if isinstance(inputs, Tensor):
        raise InputError("concat takes a list of tensors")
    return one("Concat", flattened([inputs]), options, axis=axis)


def slice(
    x: Operand,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Ints = None,
    steps: Ints = None,
    **options: Unpack[Options],
) -> Tensor:
    """`x[start:end:step]` along each of `axes`, by default the first ones. Bounds are clamped, as Python's are."""
    return one("Slice", (x,), options, starts=starts, ends=ends, axes=axes, steps=steps)


def crop(
    x: Operand, offsets: Sequence[int], sizes: Sequence[int], axes: Ints = None, **options: Unpack[Options]
) -> Tensor:
    """The box of `sizes` at `offsets` along `axes`, by default the last ones. It must lie within `x`."""
    return one("Crop", (x,), options, offsets=offsets, sizes=sizes, axes=axes)


def transpose(x: Operand, perm: Ints = None, **options: Unpack[Options]) -> Tensor:
    """x with its axes in the order `perm`, or else reversed."""
    return one("Transpose", (x,), options, perm=perm)


def reshape(x: Operand, shape: Sequence[int], *, allowzero: bool = False, **options: Unpack[Options]) -> Tensor:
    """x in another shape. One size may be -1 for whatever is left, and 0 keeps x's size unless `allowzero`."""
    return one("Reshape", (x,), options, shape=shape, allowzero=allowzero)


def flatten(x: Operand, axis: int = 1, **options: Unpack[Options]) -> Tensor:
    """x as a matrix, whose rows are the axes before `axis`."""
    return one("Flatten", (x,), options, axis=axis)


def resize(
    x: Operand,
    *,
    scales: Sequence[float] | None = None,
    sizes: Ints = None,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    axes: Ints = None,
    roi: Sequence[float] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    **options: Unpack[Options],
) -> Tensor:
    """ONNX's Resize, by `scales` or to `sizes`, with one of those for each of `axes` or else for every axis."""
    return one(
        "Resize",
        (x,),
        options,
        scales=scales,
        sizes=sizes,
        mode=mode,
        axes=axes,
        roi=roi,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode=nearest_mode,
        keep_aspect_ratio_policy=keep_aspect_ratio_policy,
        cubic_coeff_a=cubic_coeff_a,
        antialias=antialias,
        exclude_outside=exclude_outside,
        extrapolation_value=extrapolation_value,
    )
