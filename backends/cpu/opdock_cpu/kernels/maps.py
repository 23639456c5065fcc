"""Spreading generated code over matrices, and over threads."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from opdock.plugin import Dim, DType, Expression, Order, Step, View, dims, merge_axes
from opdock_cpu.kernels.base import Work, derive_pair, evenly
from opdock_cpu.native.machine import host
from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Map, Space, Word
from opdock_cpu.vector.matrices import Access, Epilogue

# In simple operations on one element. Handing a thread less than this costs more than it saves.
SMALLEST_TASK = 12_000
TASKS_PER_THREAD = 2


class Cut(IntEnum):
    """How a matrix may be cut into tasks."""

    ROWS = 0
    ANYWHERE = 1
    SQUARES = 2  # because some operand is read against its grain


def byte_stride(view: View, axis: int) -> Dim:
    return view.strides[axis] * view.dtype.itemsize


def space_of(*views: View) -> Space:
    """The last axis of each view has its columns. They agree in all the others, which have the rows."""
    strides = [[byte_stride(view, axis) for axis in range(view.rank - 1)] for view in views]
    loops = merge_axes(views[0].shape[:-1], list(map(tuple, strides)))[::-1] or [(1, (0,) * len(views))]
    operands = [
        word
        for index, view in enumerate(views)
        for word in (view, byte_stride(view, -1), *(steps[index] for _, steps in loops))
    ]
    return Space(len(loops), [size for size, _ in loops], len(views), operands)


def access_of(view: View) -> Access:
    stride = view.strides[-1]
    if view.is_contiguous_along(-1):
        return "contiguous"
    if isinstance(stride, int) and 2 <= stride <= 4 and host().has_masks(view.dtype):
        return stride
    return "broadcast" if stride == 0 else "strided"


def epilogue_of(expression: Expression | None, views: Sequence[View]) -> Epilogue:
    """`views` has the output and then the operands."""
    assert expression is not None
    return Epilogue(expression, tuple(map(access_of, views)))


def written(step: Step, order: Order | None = None) -> list[View]:
    """What a step's epilogue touches, with the axes in this order."""
    return [view.transposed(order) if order else view for view in (step.outputs[0], *step.operands)]


def as_bits(view: View) -> View:
    return replace(view, dtype=bits_of(view.dtype))


def bits_of(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def task_count(cost: int, threads: int) -> int:
    affordable = min(cost // SMALLEST_TASK, threads * TASKS_PER_THREAD if threads > 1 else 1)
    return max(affordable - affordable % threads if affordable > threads else affordable, 1)


def _block(rows: int, run: int, columns: int, cost: int, threads: int, cut: int) -> tuple[int, int]:
    if not rows * columns:  # a border whose symbolic width came to nothing
        return 1, 1
    tasks = task_count(rows * columns * cost, threads)
    if cut == Cut.SQUARES:
        across = evenly(columns, max(4096 // rows, 128), 16)
        return evenly(rows, max(SMALLEST_TASK // across, 16), 16), across
    if cut == Cut.ROWS or rows >= 2 * tasks:
        return evenly(rows, -(-rows // tasks), run if rows >= run * tasks else 1), columns
    return rows, evenly(columns, -(-columns // tasks), 64)


def mapped(
    code: int, views: Sequence[View], threads: int, cut: Cut, cost: Dim = 1, parameters: Word = 0, columns: Dim = 0
) -> Work:
    """Runs code over all the rows of some views. `cost` is that of one element."""
    rows, columns = dims.product(views[0].shape[:-1]), views[0].shape[-1] if columns == 0 else columns
    space = space_of(*views)
    down, across = derive_pair(_block, rows, space.sizes[0], columns, cost, threads, int(cut))
    record = Map(code, parameters, space, rows, columns, down, across)
    tasks = dims.ceil_divide(rows, down) * dims.ceil_divide(columns, across)
    return Work(nest_address("spaces", "map_blocks"), record, tasks)
