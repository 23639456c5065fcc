"""Executes instructions. It trusts them: `rules` has checked every address and type.

Numba's cache watches this file alone, so touch it after changing `native` or `isa`.
"""

import math
from typing import Any

import numpy as np

from opdock.plugin import Array
from opdock_npu.isa import ADDRESS, OPERANDS, SIZES, SPACE, STRIDES, TYPE, Function, Opcode, Space, Type
from opdock_npu.simulator.native import (
    TILE_COLUMNS,
    TILE_ROWS,
    helper,
    inlined,
    int64,
    jit,
    multiply_tile,
    pointer,
    put,
    round_to_half,
)

_ROW = 1024  # the vector unit is simulated this many lanes at a time
_EXACT_DEPTH = 256  # so many products of 9-bit integers sum exactly in float32


def scratch_bytes(code: Array) -> int:
    rows, columns, depth = code["shape"][code["opcode"] == Opcode.MATMUL, 2:].astype(np.int64).T
    rows, pitch = rows + TILE_ROWS, columns + 2 * TILE_COLUMNS
    return 4 * int(np.max(rows * depth + (depth + rows + 1) * pitch + rows, initial=OPERANDS * _ROW))


@jit
def execute(order: Array, code: Array, bases: Array, scratch: int) -> int:
    """Runs the instructions numbered in `order`, up to one that overflows float16. Returns how many came before it."""
    addresses = np.zeros(OPERANDS, np.int64)
    held = np.zeros(OPERANDS, np.int64)
    for done, index in enumerate(order):
        instruction = code[index]
        opcode, detail, shape, operands = (
            instruction.opcode,
            instruction.detail,
            instruction.shape,
            instruction.operands,
        )
        for n in range(OPERANDS):
            if operands[n, SPACE] == Space.IMMEDIATE:
                addresses[n] = operands[n, ADDRESS:].ctypes.data
            else:
                addresses[n] = bases[operands[n, SPACE]] + operands[n, ADDRESS]
        overflowed = False
        if opcode == Opcode.COPY:
            overflowed = _copy(shape, operands, addresses)
        elif opcode == Opcode.MATMUL:
            _multiply(detail != 0, shape, operands, addresses, scratch)
        else:
            overflowed = _run_vector(opcode == Opcode.FOLD, int64(detail), shape, operands, addresses, scratch, held)
        if overflowed:
            return done
    return len(order)


@helper
def _move(target: Any, source: Any, plane: tuple[int, ...]) -> bool:
    rows, columns, target_pitch, target_step, source_pitch, source_step = plane
    overflowed = False
    for row in range(rows):
        to, at = row * target_pitch, row * source_pitch
        if target_step == 1 and source_step == 1:
            for column in range(columns):
                overflowed |= put(target, to + column, source[at + column])
        else:
            for column in range(columns):
                overflowed |= put(target, to + column * target_step, source[at + column * source_step])
    return overflowed


@helper
def _convert(target: int, to: int, source: int, kind: int, plane: tuple[int, ...]) -> bool:
    """Copies a plane of the type `kind` to one of the type `to`."""
    if SIZES[kind] == SIZES[to]:
        if SIZES[kind] == 1:
            return _move(pointer(target, np.uint8), pointer(source, np.uint8), plane)
        if SIZES[kind] == 2:
            return _move(pointer(target, np.uint16), pointer(source, np.uint16), plane)
        return _move(pointer(target, np.int32), pointer(source, np.int32), plane)
    if kind == Type.FLOAT16:
        return _move(pointer(target, np.float32), pointer(source, np.uint16), plane)
    if kind == Type.FLOAT32:
        return _move(pointer(target, np.uint16), pointer(source, np.float32), plane)
    if kind == Type.INT32:
        return _move(pointer(target, np.uint8), pointer(source, np.int32), plane)
    if kind == Type.INT8:
        return _move(pointer(target, np.int32), pointer(source, np.int8), plane)
    return _move(pointer(target, np.int32), pointer(source, np.uint8), plane)


@inlined
def _copy(shape: Array, operands: Array, addresses: Array) -> bool:
    to, kind = int64(operands[0, TYPE]), int64(operands[1, TYPE])
    out, at = operands[0, STRIDES:], operands[1, STRIDES:]
    plane = int64(shape[3]), int64(shape[4]), int64(out[3]), int64(out[4]), int64(at[3]), int64(at[4])
    overflowed = False
    for i in range(shape[0]):
        for j in range(shape[1]):
            for k in range(shape[2]):
                target = addresses[0] + (i * out[0] + j * out[1] + k * out[2]) * SIZES[to]
                source = addresses[1] + (i * at[0] + j * at[1] + k * at[2]) * SIZES[kind]
                overflowed |= _convert(target, to, source, kind, plane)
    return overflowed


@inlined
def _widen(target: int, pitch: int, source: int, kind: int, rows: int, columns: int, down: int, across: int) -> None:
    lane = int64(Type.FLOAT32) if kind == Type.FLOAT16 else int64(Type.INT32)
    _convert(target, lane, source, kind, (rows, columns, pitch, int64(1), int64(down), int64(across)))


@inlined
def _multiply(accumulates: bool, shape: Array, operands: Array, addresses: Array, scratch: int) -> None:
    """Products of float16 or 9-bit numbers are exact in float32, so one routine serves both, on any processor."""
    rows, columns, whole_depth = int64(shape[2]), int64(shape[3]), int64(shape[4])
    kinds = operands[:, TYPE].astype(np.int64)
    is_integer = kinds[0] == Type.INT32
    height = -(-rows // TILE_ROWS) * TILE_ROWS
    pitch = (-(-columns // TILE_COLUMNS) | 1) * TILE_COLUMNS  # an odd number of cache lines
    step = _EXACT_DEPTH if is_integer else whole_depth
    for start in range(0, whole_depth, step):
        depth = min(step, whole_depth - start)
        right = scratch
        product = right + 4 * depth * pitch
        left = product + 4 * height * pitch
        zeros = left + 4 * height * depth
        one, none = int64(1), int64(0)
        _widen(left, depth, addresses[1] + start, kinds[1], rows, depth, whole_depth, one)
        _widen(right, pitch, addresses[2] + start * columns, kinds[2], depth, columns, columns, one)
        if is_integer:
            _widen(zeros, none, addresses[3], kinds[3], one, rows, none, int64(operands[3, STRIDES + 2]))
            floats, integers, zero = pointer(left, np.float32), pointer(left, np.int32), pointer(zeros, np.int32)
            for i in range(rows):
                offset = zero[i]
                for k in range(i * depth, (i + 1) * depth):
                    floats[k] = np.int32(integers[k] - offset)
            _widen(zeros, none, addresses[4], kinds[4], one, columns, none, int64(operands[4, STRIDES + 3]))
            for k in range(depth):
                floats, integers = pointer(right + 4 * k * pitch, np.float32), pointer(right + 4 * k * pitch, np.int32)
                for j in range(columns):
                    floats[j] = np.int32(integers[j] - zero[j])
        for j in range(0, columns, TILE_COLUMNS):
            for i in range(0, rows, TILE_ROWS):
                multiply_tile(product + 4 * (i * pitch + j), left + 4 * i * depth, right + 4 * j, depth, pitch)
        for i in range(rows):
            sums = pointer(product + 4 * i * pitch, np.float32)
            floats = pointer(addresses[0] + 4 * i * columns, np.float32)
            integers = pointer(addresses[0] + 4 * i * columns, np.int32)
            if is_integer:
                for j in range(columns):
                    integers[j] = np.int32(sums[j]) + (integers[j] if accumulates or start else 0)
            else:
                for j in range(columns):
                    floats[j] = sums[j] + floats[j] if accumulates else sums[j]


@inlined
def _run_vector(
    folds: bool, function: int, shape: Array, operands: Array, addresses: Array, scratch: int, held: Array
) -> bool:
    count = 1
    while count < OPERANDS and operands[count, SPACE] != Space.NONE:
        count += 1
    is_float = operands[1, TYPE] == Type.FLOAT32
    rows, overflowed, one = addresses.copy(), False, int64(1)
    held[:] = 0  # the address whose lane each scratch row repeats
    for i in range(shape[0] * shape[1] * shape[2]):
        outer = i // (shape[1] * shape[2]), i // shape[2] % shape[1], i % shape[2]
        for j in range(shape[3]):
            for start in range(0, shape[4], _ROW):
                length = min(_ROW, shape[4] - start)
                for n in range(count):
                    step = operands[n, STRIDES + 4]
                    offset = j * operands[n, STRIDES + 3] + start * step
                    for axis in range(3):
                        offset += outer[axis] * operands[n, STRIDES + axis]
                    rows[n] = source = addresses[n] + 4 * offset
                    if n and step != 1:
                        rows[n] = scratch + 4 * _ROW * n
                        if step or held[n] != source:
                            lanes, at = pointer(rows[n], np.int32), pointer(source, np.int32)
                            for lane in range(length):
                                lanes[lane] = at[lane * step]
                            held[n] = source
                if not folds:
                    overflowed |= _apply(function, is_float, length, rows[0], rows[1], rows[2], rows[3], rows[4])
                    continue
                terms = rows[1]
                if count == 3:
                    _apply(int64(Function.MUL), is_float, length, scratch, terms, rows[2], one, one)
                    terms = scratch
                if operands[0, STRIDES + 4] == 0 and length > 1:
                    _apply(int64(Function.MOVE), is_float, length, scratch, terms, one, one, one)
                    terms = scratch
                    while length > 1:  # a tree, as in hardware
                        half = length // 2
                        length -= half
                        _apply(function, is_float, half, terms, terms, terms + 4 * length, one, one)
                _apply(function, is_float, length, rows[0], rows[0], terms, one, one)
    return overflowed


@helper
def _apply(
    function: int, is_float: bool, n: int, result: int, first: int, second: int, third: int, fourth: int
) -> bool:
    """One function on rows of `n` lanes. True if that overflowed float16."""
    y, a, b, c = (
        pointer(result, np.float32),
        pointer(first, np.float32),
        pointer(second, np.float32),
        pointer(third, np.float32),
    )
    z, p, q, r = (
        pointer(result, np.int32),
        pointer(first, np.int32),
        pointer(second, np.int32),
        pointer(third, np.int32),
    )
    overflowed = False
    if function == Function.MOVE:
        for i in range(n):
            z[i] = p[i]
    elif function == Function.SELECT:
        for i in range(n):
            z[i] = q[i] if p[i] else r[i]
    elif function <= Function.LESS:
        if is_float:
            _arithmetic(function, n, y, z, a, b)
        else:
            _arithmetic(function, n, z, z, p, q)
    elif function <= Function.XOR:
        for i in range(n):
            z[i] = p[i] & q[i] if function == Function.AND else p[i] | q[i] if function == Function.OR else p[i] ^ q[i]
    elif function <= Function.ROUND:
        for i in range(n):
            y[i] = np.floor(a[i]) if function == Function.FLOOR else np.rint(a[i])
    elif function == Function.MUL_ADD:
        for i in range(n):
            y[i] = a[i] * b[i] + c[i]
    elif function == Function.TO_HALF:
        for i in range(n):
            half = round_to_half(a[i])
            overflowed |= (abs(half) == np.inf) & (half != a[i])
            y[i] = half
    elif function == Function.TO_FLOAT:
        for i in range(n):
            y[i] = p[i]
    elif function == Function.TO_INT:
        for i in range(n):
            z[i] = 0 if a[i] != a[i] else min(max(np.float64(a[i]), q[i]), r[i])
    elif function == Function.QUANTIZE:
        lowest = pointer(fourth, np.int32)
        for i in range(n):
            steps, low = np.rint(a[i] / b[i]) + c[i], np.float32(lowest[i])
            z[i] = np.int32(np.float32(0) if steps != steps else min(max(steps, low), low + np.float32(255)))
    elif function == Function.DEQUANTIZE:
        addend = pointer(fourth, np.float32)
        for i in range(n):
            y[i] = (np.float32(p[i]) - b[i]) * c[i] + addend[i]
    elif function == Function.DIV:
        for i in range(n):
            y[i] = a[i] / b[i]
    else:
        for i in range(n):
            y[i] = _special(function, a[i], b[i] if function <= Function.POW else a[i])
    return overflowed


@helper
def _arithmetic(function: int, n: int, y: Any, truth: Any, a: Any, b: Any) -> None:
    if function == Function.ADD:
        for i in range(n):
            y[i] = a[i] + b[i]
    elif function == Function.SUB:
        for i in range(n):
            y[i] = a[i] - b[i]
    elif function == Function.MUL:
        for i in range(n):
            y[i] = a[i] * b[i]
    elif function <= Function.MIN:
        for i in range(n):
            first, second = a[i], b[i]
            y[i] = (
                first if (first != first) | (first > second if function == Function.MAX else first < second) else second
            )
    elif function <= Function.ABS:
        for i in range(n):
            y[i] = -a[i] if function == Function.NEG else abs(a[i])
    else:
        for i in range(n):
            truth[i] = a[i] == b[i] if function == Function.EQUAL else a[i] < b[i]


@helper
def _special(function: int, a: float, b: float) -> Any:
    if function == Function.EXP:
        return math.exp(a)
    if function == Function.ERF:
        return math.erf(a)
    if function == Function.TANH:
        return math.tanh(a)
    if function == Function.SQRT:
        return math.sqrt(a)
    if function == Function.LOG:
        return math.log(a)
    if function == Function.SIN:
        return math.sin(a)
    if function == Function.COS:
        return math.cos(a)
    if function == Function.ATAN:
        return math.atan(a)
    return np.power(a, b) if function == Function.POW else np.fmod(a, b)
