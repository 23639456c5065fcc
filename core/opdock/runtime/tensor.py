"""The tensor: a view of storage on some backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import UINT8, Array, DType
from opdock.ir.spec import Quantization, TensorSpec, format_shape
from opdock.plugin.buffer import Buffer, HostBuffer, as_bytes
from opdock.runtime import dlpack, indexing
from opdock.runtime.attributes import OPERAND_TYPES, IntArray, as_array, as_int
from opdock.runtime.layout import (
    Layout,
    Place,
    checked_spec,
    find_place,
    formatted_layout,
    strided_layout,
)
from opdock.runtime.storage import CAPTURED, UNWRITTEN, Storage
from opdock.runtime.target import BackendChoice


@cache
def _eager() -> ModuleType:
    """Operators are built on tensors, and tensors need them for Python's syntax."""
    from opdock.runtime import eager

    return eager


def _syntax(op: str, *, reflected: bool = False, in_place: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, Tensor) and not isinstance(other, OPERAND_TYPES):
            return NotImplemented  # type: ignore[no-any-return]
        result: Tensor = _eager().apply(op, (other, self) if reflected else (self, other), self if in_place else None)
        return result

    return method


def _arithmetic(op: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _syntax(op), _syntax(op, reflected=True), _syntax(op, in_place=True)


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    return lambda self: _eager().apply(op, (self,))


class Tensor:
    """Made by `opdock.tensor`, `empty`, `zeros`, `wrap` and `from_dlpack`, by operators, and by slicing.

    `buffer` is the part of the storage that the view spans. `offset` and `strides` count elements.
    """

    __slots__ = ("__weakref__", "buffer", "layout", "name", "offset", "quantization", "storage")

    def __init__(self, storage: Storage, layout: Layout, buffer: Buffer, offset: int = 0) -> None:
        self.storage, self.layout, self.buffer = storage, layout, buffer
        self.offset, self.name = offset, ""
        self.quantization: Quantization | None = None

    @classmethod
    def allocate(cls, layout: Layout) -> Tensor:
        buffer = layout.place.home.allocate(layout.span_bytes)
        return cls(Storage(buffer, layout), layout, buffer, layout.start)

    @classmethod
    def holding(cls, array: Array, place: Place, format_: str = "ND") -> Tensor:
        made = cls.allocate(formatted_layout(place, array.dtype, array.shape, format_))
        made.poke(array)
        return made

    def described(self, name: str, quantization: Quantization | None) -> Tensor:
        """Sets the name and the quantisation, which must fit the shape, and returns this tensor."""
        if not isinstance(name, str) or not isinstance(quantization, Quantization | None):
            raise InputError(f"a name is a string and a quantisation a Quantization, not {name!r} and {quantization!r}")
        if quantization is not None:
            quantization.check(self.dtype, self.shape)
        self.name, self.quantization = name, quantization
        return self

    @property
    def backend(self) -> str:
        return self.layout.place.name

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def strides(self) -> tuple[int, ...] | None:
        """None in a blocked format."""
        return None if self.layout.blocked else self.layout.strides

    @property
    def is_contiguous(self) -> bool:
        return self.layout.dense

    @property
    def readonly(self) -> bool:
        return self.storage.readonly

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, self.shape, self.name, self.quantization)

    def __repr__(self) -> str:
        return f"<Tensor {f'{self.name!r} ' if self.name else ''}{self.spec} on {self.backend}>"

    # Views

    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
        layout, itemsize = strided_layout(self.layout.place, self.dtype, shape, strides), self.dtype.itemsize
        lowest = offset - layout.start if layout.size else 0
        if lowest < 0 or (lowest + layout.span) * itemsize > self.storage.nbytes:
            raise InputError(
                f"a view of shape {format_shape(shape)} with strides {format_shape(strides)} at offset {offset} "
                f"reaches beyond its storage of {self.storage.nbytes // itemsize} elements"
            )
        return Tensor(self.storage, layout, self.storage.buffer.part(lowest * itemsize, layout.span_bytes), offset)

    def view(self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int | None = None) -> Tensor:
        """Any view of the same storage. It is row-major and starts where this one does, unless told otherwise."""
        if strides is None and offset is None and not self.is_contiguous:
            raise InputError(f"{self} is not contiguous, so a view of it needs strides or an offset")
        shape = checked_spec(shape, self.dtype).shape
        strides = formatted_layout(self.layout.place, self.dtype, shape, "ND").strides if strides is None else strides
        if len(strides := IntArray(strides, "strides")) != len(shape):
            raise InputError(f"the strides {format_shape(strides)} do not fit the shape {format_shape(shape)}")
        view = self._view(shape, tuple(strides), self.offset if offset is None else as_int(offset, "offset"))
        return view.described("", self.quantization if self.quantization and self.quantization.axis is None else None)

    def _selected(self, selection: indexing.Selection) -> Tensor:
        if self.layout.blocked:
            raise InputError(f"a tensor in the format {self.layout.format} has no views: use .to(format='ND') first")
        view = self._view(selection.shape, *selection.within(self.layout.strides, self.offset))
        view.quantization = self.quantization and selection.quantization(self.quantization)
        return view

    def __getitem__(self, index: Any) -> Tensor:
        """A view, by integers, slices, `...` and None."""
        return self._selected(indexing.select(self.shape, index))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """A view with the axes in this order, or else reversed."""
        return self._selected(
            indexing.permute(self.shape, axes[0] if len(axes) == 1 and np.iterable(axes[0]) else axes)
        )

    @property
    def T(self) -> Tensor:  # noqa: N802 - NumPy's name
        return self.transpose()

    def __copy__(self) -> Tensor:
        """Another handle on the same elements."""
        handle = Tensor(self.storage, self.layout, self.buffer, self.offset)
        handle.name, handle.quantization = self.name, self.quantization
        return handle

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    # Contents

    def _span(self) -> Array:
        """The bytes of the span: themselves on the host, else a copy."""
        if isinstance(self.buffer, HostBuffer):
            return self.buffer.bytes
        span = np.empty(self.layout.span_bytes, UINT8)
        if span.size:
            self.buffer.read(span)
        return span

    def peek(self) -> Array:
        """The contents, without waiting for a writer and with no more copying than it takes."""
        return self.layout.elements(self._span())

    def poke(self, values: Array) -> None:
        """Writes an array of this shape and type, without waiting for anything."""
        if not self.size:
            return
        on_host = isinstance(self.buffer, HostBuffer)
        if self.layout.dense and not on_host:
            self.buffer.write(as_bytes(values))
            return
        self.layout.store(span := self._span(), values)
        if not on_host:
            self.buffer.write(span)

    def numpy(self) -> Array:
        """A copy that belongs to the caller. It waits for the work that writes this tensor."""
        return self.__array__(copy=True)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        """It shares host memory, unless `copy` is true."""
        on_host = isinstance(self.buffer, HostBuffer)
        shares = on_host and not self.layout.blocked and (dtype is None or dtype == self.dtype)
        if copy is False and not shares:
            raise dlpack.SharingError(f"{self} cannot become this array without a copy")
        if CAPTURED.get(self.storage):
            raise InputError(UNWRITTEN)
        if self.storage.pending:
            self.storage.wait()
        array = self.peek()
        if copy or not shares:
            return np.array(array, dtype, order="C", copy=True if on_host else None)
        array.flags.writeable = not self.readonly
        return array

    def item(self) -> Any:
        if self.size != 1:
            raise InputError(f"{self} has {self.size} elements, so it is not one number")
        return self.__array__().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def write(self, values: Any) -> None:
        """Fills this tensor from anything that broadcasts to it, once the work that uses it is done."""
        if self.readonly:
            raise InputError(f"{self} is read-only")
        if self.storage in CAPTURED:
            raise InputError(f"writing {self} would run now, before the capture that uses it: use ops.copy")
        array = as_array(values, self.dtype)
        try:
            array = np.broadcast_to(array, self.shape)
        except ValueError as error:
            raise InputError(f"values of shape {format_shape(array.shape)} do not fit {self}") from error
        self.storage.wait(writing=True)
        self.poke(array)

    def __setitem__(self, index: Any, values: Any) -> None:
        view = self[index]
        # `x[index] += y` ends by assigning the view to itself.
        if not (isinstance(values, Tensor) and values.storage is self.storage and values._spot == view._spot):
            view.write(values)

    @property
    def _spot(self) -> tuple[Layout, int]:
        return self.layout, self.offset

    def to(self, backend: BackendChoice = None, *, format: str | None = None) -> Tensor:  # noqa: A002
        """This tensor if it is already there and in that format, and otherwise a copy that is."""
        place = self.layout.place if backend is None else find_place(backend)
        layout = formatted_layout(place, self.dtype, self.shape, format or self.layout.format)
        if layout is self.layout or (place is self.layout.place and format is None):
            return self
        return Tensor.holding(self.__array__(), place, layout.format).described(self.name, self.quantization)

    def astype(self, dtype: Any) -> Tensor:
        """A copy, converted as `ops.cast` does."""
        result: Tensor = _eager().apply("Cast", (self,), attributes=(("to", dtype),))
        result.name = self.name
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.numpy(), self.backend, self.layout.format, self.name, self.quantization)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Host memory is shared, once the work that uses it is done. A device's is copied, if the consumer asks."""
        if not isinstance(self.buffer, HostBuffer) and dl_device is None and not copy:
            raise dlpack.SharingError(f"{self} is not in host memory: ask for the CPU device, or use .to('cpu')")
        array = self.__array__(copy=copy)
        self.storage.wait(writing=True)  # the consumer may write, and knows nothing of our streams
        return dlpack.export(array, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy or None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.HOST if isinstance(self.buffer, HostBuffer) else dlpack.OTHER_DEVICE), 0

    # Python's operators

    __array_priority__ = 100  # so that `array * tensor` comes here
    __add__, __radd__, __iadd__ = _arithmetic("Add")
    __sub__, __rsub__, __isub__ = _arithmetic("Sub")
    __mul__, __rmul__, __imul__ = _arithmetic("Mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("TrueDiv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("FloorDiv")
    __mod__, __rmod__, __imod__ = _arithmetic("Mod")
    __pow__, __rpow__, __ipow__ = _arithmetic("Pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("MatMul")
    __and__, __rand__, __iand__ = _arithmetic("BitwiseAnd")
    __or__, __ror__, __ior__ = _arithmetic("BitwiseOr")
    __xor__, __rxor__, __ixor__ = _arithmetic("BitwiseXor")
    __eq__, __ne__ = _syntax("Equal"), _syntax("NotEqual")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __lt__, __le__ = _syntax("Less"), _syntax("LessOrEqual")
    __gt__, __ge__ = _syntax("Greater"), _syntax("GreaterOrEqual")
    __neg__, __abs__, __pos__ = _unary("Neg"), _unary("Abs"), _unary("Identity")

    def __invert__(self) -> Tensor:
        return _unary("Not" if self.dtype.kind == "b" else "BitwiseNot")(self)


def _restored(array: Array, backend: str, format_: str, name: str, quantization: Quantization | None) -> Tensor:
    return Tensor.holding(array, find_place(backend), format_).described(name, quantization)
