"""Where a tensor lives and how its elements lie there. Layouts are interned, so that they make cheap cache keys."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from opdock.errors import InputError
from opdock.graph.memory import dense_strides
from opdock.ir.dtypes import Array, DType
from opdock.ir.operator import MAX_RANK, MAX_TENSOR_BYTES
from opdock.ir.spec import TensorSpec, format_shape
from opdock.plugin.backend import Backend
from opdock.runtime.attributes import IntArray, as_dtype
from opdock.runtime.target import BackendChoice, open_backends

Ints: TypeAlias = tuple[int, ...]

FORMATS = ("ND", "NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ")
BLOCK_BYTES = 32  # C0 elements of a blocked format
BLOCK_ROWS = 16


class Place:
    """A preference list of backends. Tensors lie in the memory of the first, and operators fall back to the rest."""

    def __init__(self, backends: tuple[Backend, ...]) -> None:
        self.backends, self.home = backends, backends[0]
        self.memory = None if self.home.host_memory else self.home
        self.name = ",".join(backend.address for backend in backends)


_place = cache(Place)


def find_place(backend: BackendChoice) -> Place:
    return _place(tuple(open_backends(backend)))


class Layout:
    """`strides` count elements and belong to `walk`, which is the shape unless the format is blocked.

    A blocked format pads each axis to whole blocks and walks it as two: the blocks, then the elements of one.
    """

    def __init__(self, place: Place, dtype: DType, shape: Ints, walk: Ints, strides: Ints, format_: str) -> None:
        if len(shape) > MAX_RANK or math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR_BYTES:
            limits = f"{MAX_RANK} axes and {MAX_TENSOR_BYTES >> 30} GiB"
            raise InputError(f"{TensorSpec(dtype, shape)} is over the limit of {limits}")
        self.place, self.dtype, self.shape, self.walk, self.strides = place, dtype, shape, walk, strides
        self.format, self.blocked = format_, walk != shape
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        reaches = [(size - 1) * stride for size, stride in zip(walk, strides, strict=True)]
        # The span runs from the lowest element in memory to the highest. The first element is `start` into it.
        self.start = -sum(reach for reach in reaches if reach < 0) if self.size else 0
        self.span = sum(map(abs, reaches)) + 1 if self.size else 0
        self.span_bytes = self.span * dtype.itemsize
        in_order = zip(walk, strides, dense_strides(walk), strict=True)
        self.dense = not self.size or (not self.blocked and all(size == 1 or a == b for size, a, b in in_order))
        # What a launch sees: the tensor if that is dense, and otherwise its whole span.
        self.flat = TensorSpec(dtype, shape if self.dense else (self.span,))

    @property
    def compact(self) -> Layout:
        return dense_layout(self.place, self.dtype, self.shape)

    @property
    def padded(self) -> Ints:
        return tuple(map(math.prod, zip(self.walk[::2], self.walk[1::2], strict=True))) if self.blocked else self.shape

    @property
    def storage_shape(self) -> Ints:
        if self.format == "ND":
            return self.shape
        walk, groups = _arrangement(self.format, self.dtype, self.shape)
        return tuple(math.prod(walk[axis] for axis in group) for group in groups)

    @property
    def overlaps_itself(self) -> bool:
        """False only if each stride steps over all that the smaller ones reach."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.walk, strict=True)):
            if size > 1 and stride <= reach:
                return bool(self.size)
            reach += stride * (size - 1)
        return False

    def _walked(self, span: Array) -> Array:
        itemsize = self.dtype.itemsize
        strides = [stride * itemsize for stride in self.strides] if self.size else None
        return np.ndarray(self.walk, self.dtype, span, self.start * itemsize, strides)

    def elements(self, span: Array) -> Array:
        """The tensor within the bytes of its span. It is a view, unless the format is blocked."""
        if not self.blocked:
            return self._walked(span)
        return self._walked(span).reshape(self.padded)[tuple(map(slice, self.shape))]

    def store(self, span: Array, values: Array) -> None:
        if self.blocked:
            padded = np.zeros(self.padded, self.dtype)
            padded[tuple(map(slice, self.shape))] = values
            values = padded.reshape(self.walk)
        self._walked(span)[...] = values


_interned = lru_cache(4096)(Layout)


def strided_layout(place: Place, dtype: DType, shape: Ints, strides: Ints) -> Layout:
    return _interned(place, dtype, shape, shape, strides, "ND")


@lru_cache(4096)
def dense_layout(place: Place, dtype: DType, shape: Ints) -> Layout:
    return strided_layout(place, dtype, shape, tuple(map(int, dense_strides(shape))))


def formatted_layout(place: Place, dtype: DType, shape: Ints, format_: str) -> Layout:
    if format_ == "ND":
        return dense_layout(place, dtype, shape)
    walk, groups = _arrangement(format_, dtype, shape)
    strides = dense_strides(walk, tuple(axis for group in groups for axis in group))
    return _interned(place, dtype, shape, walk, tuple(map(int, strides)), format_)


def _arrangement(format_: str, dtype: DType, shape: Ints) -> tuple[Ints, list[Ints]]:
    """A format's walk, and for each dimension of its storage the axes of the walk that make it up."""
    if format_ not in FORMATS:
        raise InputError(f"the format {format_!r} is unknown; the formats are {', '.join(FORMATS)}")
    rank = {"NC1HWC0": 4, "FRACTAL_Z": 4, "FRACTAL_NZ": max(len(shape), 2)}.get(format_, len(format_))
    if len(shape) != rank:
        raise InputError(f"the format {format_} needs {rank} axes, and {format_shape(shape)} has {len(shape)}")
    c0 = BLOCK_BYTES // dtype.itemsize
    groups: list[Ints]
    if format_ == "NC1HWC0":
        blocks, groups = [1, c0, 1, 1], [(0, 1), (2,), (4, 5), (6, 7), (3,)]
    elif format_ == "FRACTAL_Z":
        blocks, groups = [BLOCK_ROWS, c0, 1, 1], [(2, 4, 5, 6, 7), (0,), (1,), (3,)]
    elif format_ == "FRACTAL_NZ":
        blocks, rows = [*[1] * (rank - 2), BLOCK_ROWS, c0], 2 * rank - 4
        groups = [*((axis, axis + 1) for axis in range(0, rows, 2)), (rows + 2,), (rows,), (rows + 1,), (rows + 3,)]
    else:
        axes = "NC" + format_.replace("N", "").replace("C", "")
        return shape, [(axes.index(letter),) for letter in format_]
    return tuple(n for size, block in zip(shape, blocks, strict=True) for n in (-(-size // block), block)), groups


def checked_spec(spec: Any, dtype: Any = None) -> TensorSpec:
    """A spec with a numeric type and a fixed shape, from a spec, a tensor, an array, or a shape and a type."""
    if isinstance(spec, np.ndarray):
        spec = TensorSpec(spec.dtype, spec.shape)
    spec = getattr(spec, "spec", spec)
    if not isinstance(spec, TensorSpec):
        spec = TensorSpec(np.dtype(np.float32), IntArray(spec if np.iterable(spec) else [spec], "a shape"))
    if spec.shape is None or not all(isinstance(size, int | np.integer) and size >= 0 for size in spec.shape):
        raise InputError(f"a tensor needs a size of 0 or more for every axis, which {spec} does not have")
    shape, dtype = tuple(map(int, spec.shape)), as_dtype(spec.dtype if dtype is None else dtype)
    return TensorSpec(dtype, shape, spec.name, spec.quantization)
