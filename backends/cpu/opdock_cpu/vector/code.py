"""A thin language over llvmlite's IR builder: typed scalars and vectors, variables, loops and masked memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from opdock.plugin import Array, DType
from opdock.plugin import dtypes as types
from opdock_cpu.native.machine import Machine

Number: TypeAlias = "Lanes | int | float"

_POINTER, _BYTE, _INT = ir.PointerType(), ir.IntType(8), ir.IntType(32)


def llvm_type(dtype: DType, count: int | None = None) -> ir.Type:
    """Floats that have no arithmetic of their own travel as their bits."""
    if dtype in (types.FLOAT32, types.FLOAT64):
        element = ir.FloatType() if dtype == types.FLOAT32 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == types.BOOL else 8 * dtype.itemsize)
    return element if count is None else ir.VectorType(element, count)


def _mangled(kind: ir.Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def _operator(floats: str, signed: str, unsigned: str = "", *, reflected: bool = False) -> Callable[..., Lanes]:
    def method(self: Lanes, other: Number) -> Lanes:
        name = floats if self.dtype.kind == "f" else unsigned if unsigned and self.dtype.kind != "i" else signed
        pair = [self.value, self.like(other).value]
        return Lanes(self.code, getattr(self.code.builder, name)(*pair[:: -1 if reflected else 1]), self.dtype)

    return method


@dataclass(frozen=True, eq=False)
class Lanes:
    """A scalar or a vector. The other side of an operator may be a Python number or a scalar, and is spread."""

    code: Code
    value: ir.Value
    dtype: DType

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", "sdiv", "udiv"), _operator("fdiv", "", reflected=True)
    __mod__ = _operator("frem", "srem", "urem")
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")

    @property
    def count(self) -> int | None:
        return getattr(self.value.type, "count", None)

    def like(self, number: Number) -> Lanes:
        if isinstance(number, Lanes):
            return number.spread(self.count) if number.count is None and self.count else number
        return self.code.constant(number, self.dtype, self.count)

    def __neg__(self) -> Lanes:
        return Lanes(self.code, self.code.builder.fneg(self.value), self.dtype) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Lanes:
        return Lanes(self.code, self.code.builder.not_(self.value), self.dtype)

    def _compare(self, relation: str, other: Number) -> Lanes:
        name = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        truth = getattr(self.code.builder, name)(relation, self.value, self.like(other).value)
        return Lanes(self.code, truth, types.BOOL)

    def __lt__(self, other: Number) -> Lanes:
        return self._compare("<", other)

    def __gt__(self, other: Number) -> Lanes:
        return self._compare(">", other)

    def equals(self, other: Number) -> Lanes:
        return self._compare("==", other)

    def is_nan(self) -> Lanes:
        return ~self.equals(self)

    def any(self) -> Lanes:
        bits = self.code.builder.bitcast(self.value, ir.IntType(self.count))
        return Lanes(self.code, self.code.builder.icmp_unsigned("!=", bits, bits.type(0)), types.BOOL)

    def select(self, then: Number, otherwise: Number) -> Lanes:
        model = then if isinstance(then, Lanes) else otherwise
        assert isinstance(model, Lanes)
        chosen = self.code.builder.select(self.value, model.like(then).value, model.like(otherwise).value)
        return Lanes(self.code, chosen, model.dtype)

    def at_least(self, bound: Number) -> Lanes:
        """One instruction, which keeps a NaN in `self` and ignores one in `bound`."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Number) -> Lanes:
        return (self > bound).select(bound, self)

    def intrinsic(self, name: str, *others: Number) -> Lanes:
        arguments = [self.value, *(self.like(other).value for other in others)]
        result = self.code.call(f"llvm.{name}.{_mangled(self.value.type)}", self.value.type, arguments)
        return Lanes(self.code, result, self.dtype)

    def multiply_add(self, factor: Number, addend: Number) -> Lanes:
        return self.intrinsic("fmuladd", factor, addend) if self.dtype.kind == "f" else self * factor + addend

    def viewed(self, dtype: DType) -> Lanes:
        """The same bits as another type."""
        count = self.count and self.count * self.dtype.itemsize // dtype.itemsize
        return Lanes(self.code, self.code.builder.bitcast(self.value, llvm_type(dtype, count)), dtype)

    def converted(self, dtype: DType) -> Lanes:
        """As C converts: a float must lie within the integer's range."""
        source, grows = self.dtype, self.dtype == types.BOOL or self.dtype.itemsize < dtype.itemsize
        if source.kind == "f":
            name = {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if source.kind == "i" else "zext"
        return Lanes(self.code, getattr(self.code.builder, name)(self.value, llvm_type(dtype, self.count)), dtype)

    def spread(self, count: int) -> Lanes:
        single = self.code.builder.insert_element(llvm_type(self.dtype, 1)(ir.Undefined), self.value, _INT(0))
        return Lanes(self.code, single, self.dtype).shuffled([0] * count)

    def shuffled(self, picks: Sequence[int] | Array, other: Lanes | None = None) -> Lanes:
        """The lanes numbered `picks`, counting on through `other`."""
        mask = ir.VectorType(_INT, len(picks))(list(map(int, picks)))
        return Lanes(self.code, self.code.builder.shuffle_vector(self.value, (other or self).value, mask), self.dtype)

    def lane(self, index: Number) -> Lanes:
        return Lanes(self.code, self.code.builder.extract_element(self.value, self.code.word(index).value), self.dtype)

    def with_lane(self, index: Number, scalar: Lanes) -> Lanes:
        vector = self.code.builder.insert_element(self.value, scalar.value, self.code.word(index).value)
        return Lanes(self.code, vector, self.dtype)

    def halved(self, combine: Callable[[Lanes, Lanes], Lanes], count: int) -> Lanes:
        """Its halves combined, until `count` lanes are left."""
        if self.count is None or self.count == count:
            return self
        low, high = map(self.shuffled, np.split(np.arange(self.count), 2))
        return combine(low, high).halved(combine, count)

    def folded(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        return self.halved(combine, 1).lane(0)


class Variable:
    """LLVM keeps it in a register."""

    def __init__(self, initial: Lanes) -> None:
        self._model = initial
        with initial.code.builder.goto_entry_block():
            self._slot = initial.code.builder.alloca(initial.value.type)
        self.value = initial

    @property
    def value(self) -> Lanes:
        return Lanes(self._model.code, self._model.code.builder.load(self._slot), self._model.dtype)

    @value.setter
    def value(self, new: Number) -> None:
        self._model.code.builder.store(self._model.like(new).value, self._slot)


class Code:
    """One function under construction. Addresses are int64, and offsets count bytes."""

    def __init__(self, machine: Machine, name: str) -> None:
        self.machine, self.module = machine, ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [llvm_type(types.INT64)]), name)
        function.attributes.add("nounwind")
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self._arguments = Lanes(self, function.args[0], types.INT64)
        self._taken = 0

    def finish(self) -> str:
        self.builder.ret_void()
        return str(self.module)

    def arguments(self, count: int) -> list[Lanes]:
        """The next words of the function's argument."""
        self._taken += count
        return [self.load(self._arguments, 8 * index, types.INT64) for index in range(self._taken - count, self._taken)]

    def constant(self, number: Any, dtype: DType, count: int | None = None) -> Lanes:
        """One number in every lane, or a list with one for each."""
        items = np.broadcast_to(np.asarray(number, dtype), count or ()).tolist()
        return Lanes(self, llvm_type(dtype, count)(items), dtype)

    def word(self, number: Number) -> Lanes:
        return number if isinstance(number, Lanes) else self.constant(number, types.INT64)

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
        return self.builder.call(self.module.globals[name], arguments)

    @contextmanager
    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Lanes]:
        counter = Variable(self.word(start))
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        index = counter.value
        self.builder.cbranch((index < stop).value, body, end)
        self.builder.position_at_end(body)
        yield index
        counter.value = index + step
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def when(self, condition: Lanes, *, likely: bool | None = None) -> AbstractContextManager[None]:
        block: AbstractContextManager[None] = self.builder.if_then(condition.value, likely)
        return block

    def cases(self, selector: Lanes, choices: Sequence[int]) -> Iterator[int]:
        """The body of a `for` over this becomes one branch for each choice."""
        end = self.builder.append_basic_block()
        switch = self.builder.switch(selector.value, end)
        for choice in choices:
            switch.add_case(choice, block := self.builder.append_basic_block())
            self.builder.position_at_end(block)
            yield choice
            self.builder.branch(end)
        self.builder.position_at_end(end)

    def first_lanes(self, active: Lanes, count: int) -> Lanes:
        """A mask of the lanes below `active`."""
        return self.constant(range(count), types.INT32, count) < active.at_most(count).converted(types.INT32)

    def _pointer(self, base: Lanes, offset: Number) -> ir.Value:
        start = self.builder.inttoptr(base.value, _POINTER)
        return self.builder.gep(start, [self.word(offset).value], source_etype=_BYTE)

    def load(
        self, base: Lanes, offset: Number, dtype: DType, count: int | None = None, mask: Lanes | None = None
    ) -> Lanes:
        """Lanes outside the mask are zero, and their memory is not touched."""
        if dtype == types.BOOL:
            return self.load(base, offset, types.UINT8, count, mask) > 0
        kind, pointer = llvm_type(dtype, count), self._pointer(base, offset)
        if mask is None:
            return Lanes(self, self.builder.load(pointer, align=1, typ=kind), dtype)
        arguments = [pointer, _INT(1), mask.value, kind(None)]
        return Lanes(self, self.call(f"llvm.masked.load.{_mangled(kind)}.p0", kind, arguments), dtype)

    def store(self, base: Lanes, offset: Number, lanes: Lanes, mask: Lanes | None = None) -> None:
        value = (lanes.converted(types.UINT8) if lanes.dtype == types.BOOL else lanes).value
        if mask is None:
            self.builder.store(value, self._pointer(base, offset), align=1)
        else:
            arguments = [value, self._pointer(base, offset), _INT(1), mask.value]
            self.call(f"llvm.masked.store.{_mangled(value.type)}.p0", ir.VoidType(), arguments)

    def prefetch(self, base: Lanes, offset: Number, level: int) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), [self._pointer(base, offset), _INT(0), _INT(4 - level), _INT(1)])
