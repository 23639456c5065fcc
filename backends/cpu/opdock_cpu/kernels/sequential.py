"""Running totals, scatters, selection and recurrences."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from opdock.definitions.movement import pad
from opdock.definitions.ordering import top_indices
from opdock.definitions.primitives import cast
from opdock.definitions.recurrent import is_plain
from opdock.definitions.views import move_axis, with_shape
from opdock.plugin import Node, Options, Order, Step, Value, View, dims, dtypes
from opdock_cpu.kernels.base import NativeKernel, Work
from opdock_cpu.kernels.maps import Cut, bits_of, mapped, task_count
from opdock_cpu.kernels.pointwise import copy
from opdock_cpu.native.machine import host
from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Recurrence, Scatter, Selection
from opdock_cpu.vector.sequential import (
    CELL_BLOCKS,
    rows_per_tile,
    scan_across_rows,
    scan_along_rows,
    scatter_rows,
    step_cells,
)


class Scan(NativeKernel):
    dtypes = dtypes.NUMBERS

    def __init__(self, combination: str) -> None:
        self.op, self.combination = f"Cum{combination}", combination

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None if node.attributes["axis"] == view.rank - 1 else super().reads(node, index, view)

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        views, axis = [*step.outputs, *step.inputs], step.node.attributes["axis"]
        dtype, shape = views[0].dtype, views[0].shape
        if axis == len(shape) - 1:
            yield mapped(scan_along_rows(self.combination, dtype), views, threads, Cut.ROWS, cost=4)
            return
        outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
        views = [replace(view, shape=(outer, inner), strides=(shape[axis] * inner, 1)) for view in views]
        series = [shape[axis], inner * dtype.itemsize]
        yield mapped(scan_across_rows(self.combination, dtype), views, threads, Cut.ANYWHERE, shape[axis], series)


class ScatterRows(NativeKernel):
    """On one thread, since two updates may meet in a row."""

    op = "ScatterRows"
    dtypes = dtypes.STANDARD
    COMBINATIONS: ClassVar = {"add": "Sum", "mul": "Prod", "max": "Max", "min": "Min"}

    def widen(self, node: Node) -> tuple[Value, ...] | None:
        return super().widen(node) if node.attributes["reduction"] in self.COMBINATIONS else None

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return super().reads(node, index, view) if index else None

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (x, indices, updates), (y,) = step.inputs, step.outputs
        name = self.COMBINATIONS.get(step.node.attributes["reduction"])
        code = scatter_rows(name, y.dtype if name and y.dtype != dtypes.BOOL else bits_of(y.dtype), y.shape[1] == 1)
        yield copy(y, x, threads=threads)
        record = Scatter(code, y, indices, updates, indices.shape[0], y.shape[0], y.shape[1])
        yield Work(nest_address("lookup", "scatter"), record, tasks=1, scratch=8)


def _per_task(items: int, cost: int, threads: int) -> int:
    return -(-items // task_count(items * cost, threads))


class HeapSelection(NativeKernel):
    op = "TopIndices"
    dtypes = dtypes.NUMBERS

    def lower(self, node: Node, options: Options) -> Value | None:
        (x,) = node.inputs
        is_read = x.dtype.itemsize == 8 or x.dtype in (dtypes.FLOAT32, dtypes.INT32)
        return None if is_read else top_indices(cast(x, to=dtypes.INT64), **node.attributes)

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (x,), (y,) = step.inputs, step.outputs
        rows, columns, kept = dims.product(x.shape[:-1]), x.shape[-1], y.shape[-1]
        infinity = int(np.array(np.inf, x.dtype).view(bits_of(x.dtype))) if x.dtype in dtypes.FLOATS else 0
        flips = (-(1 << 63) if x.dtype == dtypes.UINT64 else 0) ^ (0 if step.node.attributes["largest"] else -1)
        each = dims.derive(_per_task, rows, 8 * columns, threads, lowest=1)
        record = Selection(y, x, x.dtype.itemsize, infinity, flips, rows, columns, kept, each)
        yield Work(nest_address("selection", "select"), record, dims.ceil_divide(rows, each), 16 * kept)


def _blocks_per_task(blocks: int, cost: int, threads: int) -> int:
    return -(-blocks // min(task_count(blocks * cost, threads), threads))


class FusedCells(NativeKernel):
    """Each step multiplies by the recurrent weights and applies the gates, one block of hidden units at a time."""

    op = "Recurrence"
    dtypes = (dtypes.FLOAT32,)

    def refusal(self, node: Node) -> str | None:
        return super().refusal(node) if is_plain(node) else "it runs only the default LSTM, GRU and RNN cells"

    def lower(self, node: Node, options: Options) -> Value:
        products, r, *others = node.inputs
        (gates, vectors), hidden = CELL_BLOCKS[node.attributes["cell"]], r.shape[0]
        block = vectors * host().lanes(r.dtype)
        blocks = dims.ceil_divide(hidden, block)
        padded = pad(with_shape(r, hidden, gates, hidden), pads=(0, blocks * block - hidden), axes=[2])
        panels = move_axis(with_shape(padded, hidden, gates, blocks, block), 2, 0)
        return self.claim([products, panels, *others], (r.dtype, node.output.shape), cell=node.attributes["cell"])[0]

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (products, panels, initial, *bias), (states,) = step.inputs, step.outputs
        (steps, kinds, batch, hidden), (blocks, _, gates, block) = states.shape, panels.shape
        each = dims.derive(_blocks_per_task, blocks, batch * hidden * gates * block // 4, threads, lowest=1)
        record = Recurrence(
            code=step_cells(step.node.attributes["cell"]),
            products=products,
            weights=panels,
            bias=bias[0] if bias else 0,
            initial=initial,
            states=states,
            batch=batch,
            hidden=hidden,
            gates=gates,
            kinds=kinds,
            block=block,
            blocks_per_task=each,
            tile_rows=rows_per_tile(host()),
        )
        scratch = 4 * record.tile_rows * gates * block
        yield Work(nest_address("recurrence", "recur"), record, dims.ceil_divide(blocks, each), scratch, rounds=steps)
