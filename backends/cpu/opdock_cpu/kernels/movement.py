"""Concat, Pad, Gather and Resample."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock.plugin import Allocation, Dim, Node, Order, Shape, Step, View, dims
from opdock_cpu.kernels.base import NativeKernel, Work
from opdock_cpu.kernels.maps import Cut, bits_of, mapped, task_count
from opdock_cpu.kernels.pointwise import copy
from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Lookup, Maps, Resampling, Word
from opdock_cpu.vector.resampling import resample_columns, resample_rows


class _Mover(NativeKernel):
    computes = False

    def refusal(self, node: Node) -> str | None:
        dtype = node.output.dtype
        return None if dtype.itemsize in (1, 2, 4, 8) and not dtype.hasobject else f"it cannot move {dtype}"


class _Joiner(_Mover):
    """Copies whichever inputs were not written in place."""

    writes_anywhere = True

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        for source, corner in zip(step.inputs, self.corners(step.node), strict=True):
            if (target := step.outputs[0].part(corner, source.shape)) != source:
                yield copy(target, source, threads=threads)


class Concat(_Joiner):
    op = "Concat"

    def corners(self, node: Node) -> Sequence[Shape]:
        axis, rank = node.attributes["axis"], node.output.rank
        starts = itertools.accumulate((part.shape[axis] for part in node.inputs[:-1]), initial=0)
        return [(*[0] * axis, start, *[0] * (rank - axis - 1)) for start in starts]


def _sharers(elements: int, threads: int) -> int:
    return min(task_count(elements, threads), threads)


class Pad(_Joiner):
    op = "Pad"

    def corners(self, node: Node) -> Sequence[Shape]:
        return [node.attributes["pads"][: node.output.rank]]

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (source,), (rest,), pads = step.inputs, step.outputs, step.node.attributes["pads"]
        number = np.full((), step.node.attributes["constant_value"], rest.dtype)
        filler = View(Allocation(number.nbytes, constant=number, key=number.tobytes()), rest.dtype, (), ())
        # Each thread fills the border around the part that it wrote and will read, so that no cache line moves.
        tasks = dims.derive(_sharers, dims.product(rest.shape), threads, lowest=1)
        entries: list[Word] = []
        for axis in rest.order:
            before, size, after = pads[axis], source.shape[axis], pads[rest.rank + axis]
            is_outermost = all(rest.shape[outer] == 1 for outer in rest.order[: rest.order.index(axis)])
            for first, border in (
                (0, rest.narrowed(axis, 0, before)),
                (tasks - 1, rest.narrowed(axis, before + size, after)),
            ):
                if border.shape[axis] != 0:
                    fill = copy(border, filler.broadcast(border.shape), threads=1).record
                    down = dims.maximum(dims.ceil_divide(fill.rows, 1 if is_outermost else tasks), 1)
                    entries += (
                        first if is_outermost else 0,
                        dims.ceil_divide(fill.rows, down) * dims.minimum(fill.columns, 1),
                    )
                    entries.append(fill._replace(rows_per_task=down, columns_per_task=dims.maximum(fill.columns, 1)))
            rest = rest.narrowed(axis, before, size)
        yield Work(nest_address("spaces", "map_several"), Maps(len(entries) // 3, entries), tasks)
        yield from super().work(step, threads)


def _items_per_task(items: int, item_bytes: int, threads: int) -> int:
    return -(-items // task_count(items * (item_bytes // 4 + 8), threads))


class Gather(_Mover):
    """With a list of indices, the output keeps the input's order of axes."""

    op = "Gather"

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        keeps = index == 0 and node.inputs[1].rank == 1 and node.inputs[0].constant is None
        return None if keeps and view.is_dense(view.order) else super().reads(node, index, view)

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return inputs[0].order if inputs[1].rank == 1 else None

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (source, indices), axis = step.inputs, step.node.attributes["axis"]
        shape, position = source.transposed(source.order).shape, source.order.index(axis)
        item_bytes = dims.product(shape[position + 1 :]) * source.dtype.itemsize
        count = dims.product(indices.shape)
        items: Dim = dims.product(shape[:position]) * count
        each = dims.derive(_items_per_task, items, item_bytes, threads, lowest=1)
        record = Lookup(
            step.outputs[0], source, indices, indices.dtype.itemsize, count, shape[position], item_bytes, items, each
        )
        yield Work(nest_address("lookup", "look_up"), record, dims.ceil_divide(items, each))


class Resample(_Mover):
    """The output keeps the input's order of axes."""

    op = "Resample"

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None if index == 0 and view.is_dense(view.order) else super().reads(node, index, view)

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return inputs[0].order

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        (source, *tables), (target,) = step.inputs, step.outputs
        shape, position = source.transposed(source.order).shape, source.order.index(step.node.attributes["axis"])
        outer, size, inner = dims.product(shape[:position]), shape[position], dims.product(shape[position + 1 :])
        (taps, length), weighted = tables[0].shape, len(tables) == 2
        strides = [(length * inner, inner, 1), (size * inner, 0, 1), *[(0, 1, 0)] * len(tables)]
        rank = 2 if inner == 1 else 3
        views = [
            replace(view, shape=(outer, length, inner)[:rank], strides=steps[:rank])
            for view, steps in zip((target, source, *tables), strides, strict=True)
        ]
        generate = resample_columns if inner == 1 else resample_rows
        code = generate(source.dtype if weighted else bits_of(source.dtype), weighted)
        parameters = Resampling(taps, length, size, inner * source.dtype.itemsize)
        yield mapped(code, views, threads, Cut.ANYWHERE, taps, parameters)
