"""Follows which bytes have been written, so that no instruction reads one that has not.

Buffers forget their contents at a barrier. In device memory, one step writes each byte of a tensor exactly once, and
only later steps read it: that is what orders the cores.
"""

import numpy as np

from opdock.plugin import Array
from opdock_npu.isa import ADDRESS, BUFFERS, OPERANDS, RANK, SIZES, SPACE, STRIDES, TYPE, Opcode, Space
from opdock_npu.simulator.native import helper, jit, pointer
from opdock_npu.simulator.rules import ProgramError, Stream


def check_step(stream: Stream, order: Array, is_written: Array) -> Array:
    """Returns the most bytes that any core uses in each buffer. Marks the step's results in `is_written`."""
    spaces = stream.space[order]
    unready = (spaces[:, 1:] >= Space.MEMORY) & ~is_written[spaces[:, 1:]]
    if unready.any():
        raise stream.fault(order[unready.any(1)][0], "read of unwritten memory: no earlier step writes the tensor")
    results = np.unique(spaces[spaces[:, 0] >= Space.MEMORY, 0])
    if is_written[results].any():
        index = order[is_written[spaces[:, 0]]][0]
        raise stream.fault(index, "write to an input, a constant or an earlier step's result")
    chip = np.empty(stream.origins[-1], np.uint8)
    shadows = {space: chip[stream.origins[space] :][: stream.capacities[space]] for space in BUFFERS}
    shadows |= {space: np.zeros(stream.capacities[space], np.uint8) for space in results}
    bases = np.zeros(len(stream.capacities), np.int64)
    bases[list(shadows)] = [shadow.ctypes.data for shadow in shadows.values()]
    peaks = np.zeros(len(BUFFERS), np.int64)
    for share in np.split(order, np.flatnonzero(np.diff(stream.code["core"][order])) + 1):
        reached = [int(stream.reach[1][share][stream.space[share] == space].max(initial=0)) for space in BUFFERS]
        used = [shadows[space][:end] for space, end in zip(BUFFERS, reached, strict=True)]
        for shadow in used:
            shadow[:] = 0
        if (index := _follow(share, stream.code, bases)) >= 0:
            raise stream.fault(index, "read of unwritten memory")
        if index < -1:
            raise stream.fault(-2 - index, "unsynchronised hazard: bytes of device memory are written twice")
        peaks = np.maximum(peaks, [np.count_nonzero(shadow) for shadow in used])
    for space in results:
        if not shadows[space].all():
            name = stream.symbols[space - Space.MEMORY].name
            raise ProgramError(f"byte {shadows[space].argmin()} of the tensor {name!r} is left unwritten")
    is_written[results] = True
    return peaks


@jit
def _follow(order: Array, code: Array, bases: Array) -> int:
    """The first instruction to read an unwritten byte; -2 less the first to write a tensor's twice; else -1."""
    sizes = np.zeros(RANK, np.int64)
    for index in order:
        instruction = code[index]
        shape, operands = instruction.shape, instruction.operands
        updates = instruction.opcode == Opcode.FOLD or (instruction.opcode == Opcode.MATMUL and instruction.detail)
        for n in range(OPERANDS - 1, -1, -1):
            space = operands[n, SPACE]
            reads = bool(n or updates)
            if space < Space.STAGING or (reads and space >= Space.MEMORY):
                continue
            some_written, all_written = _visit(bases[space], shape, operands[n], not reads, sizes)
            if reads and not all_written:
                return int(index)
            if space >= Space.MEMORY and some_written:
                return int(-2 - index)
    return -1


@helper
def _visit(base: int, shape: Array, operand: Array, writes: bool, sizes: Array) -> tuple[bool, bool]:
    """Whether some and whether all of the operand's bytes were written before."""
    itemsize, strides, run = SIZES[operand[TYPE]], operand[STRIDES:], 1
    for axis in range(RANK):
        sizes[axis] = shape[axis] if strides[axis] else 1
    for attempt in range(RANK * RANK):
        axis = attempt % RANK
        if strides[axis] == run:
            run, sizes[axis] = run * sizes[axis], 1
    some, every = np.uint8(0), np.uint8(1)
    for outer in range(sizes[0] * sizes[1] * sizes[2]):
        offset = outer // (sizes[1] * sizes[2]) * strides[0] + outer // sizes[2] % sizes[1] * strides[1]
        offset += outer % sizes[2] * strides[2]
        for i in range(sizes[3]):
            for j in range(sizes[4]):
                start = operand[ADDRESS] + (offset + i * strides[3] + j * strides[4]) * itemsize
                marks = pointer(base + start, np.uint8)
                for byte in range(run * itemsize):
                    some, every = np.uint8(some | marks[byte]), np.uint8(every & marks[byte])
                if writes:
                    for byte in range(run * itemsize):
                        marks[byte] = 1
    return some != 0, every != 0
