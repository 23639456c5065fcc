"""Spells the core's pointwise expressions in the vector unit's functions, and gives their results registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from opdock.plugin import DType, Expression, Node, Term, dtypes
from opdock_npu.compiler.tiles import Tile, immediate, real
from opdock_npu.isa import SIGNATURES, Function, Type

_RENAMED = {"Where": "SELECT", "BitwiseAnd": "AND", "BitwiseOr": "OR", "BitwiseXor": "XOR"}
# Their results are as narrow as their operands, so they need no rounding or wrapping.
_EXACT = {"Max", "Min", "Where", "Floor", "Round", "Equal", "Less", *_RENAMED}
_NO_ADDEND = real(-0.0)  # adding it changes nothing, not even the sign of a zero


@dataclass(frozen=True, eq=False)
class _Call:
    function: Function
    type: Type
    arguments: tuple[_Spelled, ...]


_Spelled: TypeAlias = _Call | Tile | int  # an int is the number of an input


class Operation(NamedTuple):
    """A source is an immediate, or an index into the formula's inputs followed by its operations' results."""

    function: Function
    type: Type
    sources: tuple[Tile | int, ...]
    register: int


@dataclass(frozen=True)
class Formula:
    """With no operations, the result is the first input. The last operation's register is not used."""

    operations: tuple[Operation, ...]

    @property
    def registers(self) -> int:
        return max((operation.register + 1 for operation in self.operations[:-1]), default=0)

    @classmethod
    def of(cls, expression: Expression) -> Formula:
        inputs = [term.leaf for term in expression.terms if term.op == "input"]
        result = expression.spell(list[_Spelled](range(len(inputs))), _spell)
        if expression.dtype == dtypes.FLOAT16:  # the store rounds
            result = (_arguments(result, Function.TO_HALF) or [result])[0]
        if not isinstance(result, _Call) and result != 0:
            result = _Call(Function.MOVE, Type.of(expression.dtype).lane, (result,))
        return cls(_allocate(result, len(inputs)))


def refusal(node: Node) -> str | None:
    if node.op == "Cast":
        return None
    function = Function.__members__.get(_RENAMED.get(node.op, node.op.upper()))
    letter = "f" if node.inputs[-1].dtype in dtypes.FLOATS else "i"
    if function is None or not any(signature.endswith(letter) for signature in SIGNATURES[function]):
        return f"its vector unit has no {node.op} of {node.inputs[-1].dtype}"
    return None


def _arguments(spelled: _Spelled, function: Function) -> Sequence[_Spelled]:
    return spelled.arguments if isinstance(spelled, _Call) and spelled.function == function else ()


def _integer(function: Function, *arguments: _Spelled) -> _Call:
    return _Call(function, Type.INT32, arguments)


def _float(function: Function, *arguments: _Spelled) -> _Call:
    return _Call(function, Type.FLOAT32, arguments)


def _whole(number: int) -> Tile:
    return immediate(number, Type.INT32)


def _spell(term: Term, arguments: list[_Spelled], types: list[DType]) -> _Spelled:
    lane = Type.of(term.dtype).lane
    if term.op == "literal":
        return immediate(term.literal, lane)
    if term.op == "Cast":
        return _cast(arguments[0], types[0], term.dtype)
    function = Function[_RENAMED.get(term.op, term.op.upper())]
    call = (lane == Type.FLOAT32 and _fused(function, arguments)) or _Call(function, lane, tuple(arguments))
    return call if term.op in _EXACT else _narrowed(call, term.dtype)


def _fused(function: Function, arguments: list[_Spelled]) -> _Call | None:
    """One function that gives the same bits as two or three."""
    for first, second in (arguments, arguments[::-1]) if function in (Function.ADD, Function.MUL) else ():
        if function == Function.ADD and (factors := _arguments(first, Function.MUL)):
            return _float(Function.MUL_ADD, *factors, second)
        scaled = _arguments(first, Function.DEQUANTIZE)
        if function == Function.ADD and scaled and scaled[-1] is _NO_ADDEND:
            return _float(Function.DEQUANTIZE, *scaled[:-1], second)
        converted, zero = _arguments(first, Function.SUB) or (first, real(0))
        if function == Function.MUL and (integer := _arguments(converted, Function.TO_FLOAT)):
            return _float(Function.DEQUANTIZE, *integer, zero, second, _NO_ADDEND)
    return None


def _cast(x: _Spelled, source: DType, target: DType) -> _Spelled:
    lane = Type.of(source).lane
    if target == dtypes.BOOL:
        return _integer(Function.XOR, _integer(Function.EQUAL, x, immediate(0, lane)), _whole(1))
    if target in dtypes.FLOATS:
        return _narrowed(x if lane == Type.FLOAT32 else _float(Function.TO_FLOAT, x), target)
    if lane == Type.INT32:
        return _narrowed(x, target)
    limits = np.iinfo(target)
    rounded, zero = _arguments(x, Function.ADD) or (x, real(0))
    for quotient in _arguments(rounded, Function.ROUND) if limits.bits == 8 else ():
        if operands := _arguments(quotient, Function.DIV):
            return _integer(Function.QUANTIZE, *operands, zero, _whole(limits.min))
    return _integer(Function.TO_INT, x, _whole(limits.min), _whole(limits.max))


def _narrowed(x: _Spelled, dtype: DType) -> _Spelled:
    """A lane's contents as they would be in a narrower type."""
    if dtype == dtypes.FLOAT16:
        return _float(Function.TO_HALF, x)
    if dtype == dtypes.INT8:
        return _integer(Function.SUB, _narrowed(_integer(Function.ADD, x, _whole(128)), dtypes.UINT8), _whole(128))
    return _integer(Function.AND, x, _whole(255)) if dtype == dtypes.UINT8 else x


def _allocate(result: _Spelled, inputs: int) -> tuple[Operation, ...]:
    calls: dict[_Call, int] = {}

    def visit(spelled: _Spelled) -> None:
        if isinstance(spelled, _Call) and spelled not in calls:
            for argument in spelled.arguments:
                visit(argument)
            calls[spelled] = inputs + len(calls)

    visit(result)
    last_reader = {argument: call for call in calls for argument in call.arguments}
    live: dict[_Call, int] = {}
    operations = []
    for call in calls:
        live[call] = min(set(range(len(live) + 1)) - set(live.values()))
        sources = tuple(calls[argument] if isinstance(argument, _Call) else argument for argument in call.arguments)
        operations.append(Operation(call.function, call.type, sources, live[call]))
        live = {held: register for held, register in live.items() if last_reader.get(held) is not call}
    return tuple(operations)
