"""What Numba lacks for this work: raw memory, atomics, and calls by address."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from opdock_cpu.native.machine import host
from opdock_cpu.records import OFFSET_BITS

Function = TypeVar("Function", bound=Callable[..., Any])

_WORD, _BYTE = ir.IntType(64), ir.IntType(8)


def nest(function: Function) -> Function:
    """Compiles with no reference counting and no exceptions, so that the code needs nothing from Numba to run."""
    options = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: Function = numba.njit(function, forceinline=True, **options)
    return compiled


def _primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    defined: Callable[..., Any] = intrinsic(typer)
    return defined


def _on_words(result: Any, count: int, emit: Callable[..., Any]) -> tuple[Any, Any]:
    return result(*[int64] * count), lambda _context, builder, _signature, words: emit(builder, *words)


def _pointer(builder: Any, address: Any, kind: Any = _WORD) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _nothing(_: Any) -> None:
    return None


@_primitive
def peek(_: Any, address: Any) -> Any:
    return _on_words(int64, 1, lambda builder, at: builder.load(_pointer(builder, at), align=1))


@_primitive
def peek_int32(_: Any, address: Any) -> Any:
    return _on_words(types.int32, 1, lambda builder, at: builder.load(_pointer(builder, at, ir.IntType(32)), align=1))


@_primitive
def poke(_: Any, address: Any, word: Any) -> Any:
    return _on_words(types.void, 2, lambda builder, at, new: _nothing(builder.store(new, _pointer(builder, at), 1)))


@_primitive
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(builder: Any, to: Any, start: Any, size: Any) -> None:
        cgutils.raw_memcpy(builder, _pointer(builder, to, _BYTE), _pointer(builder, start, _BYTE), size, 1)

    return _on_words(types.void, 3, emit)


@_primitive
def acquire(_: Any, address: Any) -> Any:
    return _on_words(int64, 1, lambda builder, at: builder.load_atomic(_pointer(builder, at), "acquire", 8))


@_primitive
def release(_: Any, address: Any, word: Any) -> Any:
    def emit(builder: Any, at: Any, new: Any) -> None:
        builder.store_atomic(new, _pointer(builder, at), "release", 8)

    return _on_words(types.void, 2, emit)


@_primitive
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    return _on_words(int64, 2, lambda builder, at, by: builder.atomic_rmw("add", _pointer(builder, at), by, "acq_rel"))


@_primitive
def swap_if(_: Any, address: Any, expected: Any, word: Any) -> Any:
    def emit(builder: Any, at: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_pointer(builder, at), old, new, "acq_rel", "acquire"), 1)

    return _on_words(types.boolean, 3, emit)


@_primitive
def pause(_: Any) -> Any:
    def emit(builder: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        if host().is_x86:
            builder.call(
                builder.module.declare_intrinsic("llvm.x86.sse2.pause", fnty=ir.FunctionType(ir.VoidType(), [])), []
            )

    return _on_words(types.void, 0, emit)


@_primitive
def call_c(_: Any, address: Any, first: Any, second: Any) -> Any:
    """Calls a function of up to two words, and ignores its result."""

    def emit(builder: Any, code: Any, *words: Any) -> None:
        builder.call(_pointer(builder, code, ir.FunctionType(ir.VoidType(), [_WORD, _WORD])), words, attrs=["nounwind"])

    return _on_words(types.void, 3, emit)


@_primitive
def stack_words(_: Any, count: Any) -> Any:
    """The address of room that lasts until the calling function returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(_context: Any, builder: Any, *_: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(_WORD, count.literal_value)), _WORD)

    return int64(count), emit


@_primitive
def address_of(_: Any, record: Any) -> Any:
    """That of a copy of a tuple of integers, on the calling function's stack."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        fields = zip(cgutils.unpack_tuple(builder, arguments[0]), record, strict=True)
        words = cgutils.pack_array(builder, [context.cast(builder, field, kind, int64) for field, kind in fields])
        return builder.ptrtoint(cgutils.alloca_once_value(builder, words), _WORD)

    return int64(record), emit


@_primitive
def read(_: Any, kind: Any, address: Any) -> Any:
    """The record of this class that lies at an address."""
    record = types.NamedUniTuple(int64, len(kind.instance_class._fields), kind.instance_class)

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(builder, arguments[1], ir.ArrayType(_WORD, len(record))), align=1)

    return record(kind, int64), emit


@nest
def call(code: int, words: tuple[int, ...]) -> None:
    call_c(code, address_of(words), 0)


@nest
def item(words: int, index: int) -> int:
    word: int = peek(words + 8 * index)
    return word


@nest
def resolve(frame: int, address: int) -> int:
    return item(frame, (address >> OFFSET_BITS) & 0xFFFF) + (address & ((1 << OFFSET_BITS) - 1))


@nest
def ceil_divide(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor
