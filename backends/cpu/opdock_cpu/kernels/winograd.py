"""3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock.plugin import Array, Node, Options, Order, Step, Value, View, dims, dtypes
from opdock_cpu.kernels.base import NativeKernel, Work, derive_pair, evenly
from opdock_cpu.kernels.maps import byte_stride, epilogue_of, space_of, written
from opdock_cpu.kernels.packing import pack, tiler
from opdock_cpu.kernels.products import first_weights, with_result
from opdock_cpu.kernels.windows import channels_last, corners, window_of
from opdock_cpu.native.machine import host
from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Winograd as Record
from opdock_cpu.vector.pointwise import pointwise
from opdock_cpu.vector.tile import Format
from opdock_cpu.vector.winograd import join_patches, split_patches, transform_weights

_FORMAT = Format.plain(dtypes.FLOAT32)
CACHED_BYTES = 400_000


def _block(patches: int, columns: int, channels: int, width: int, threads: int) -> tuple[int, int]:
    """Few patches at a time while the weights stay in cache. Otherwise many, to read the weights seldom."""
    tile_rows, panels = host().tile_rows, -(-columns // width)
    most = 2 * tile_rows if 64 * channels * columns <= CACHED_BYTES else 9 * tile_rows
    down = -(-patches // most)
    if down >= threads or panels < threads:
        return evenly(patches, -(-patches // (-(-down // threads) * threads)), 1 if down < 8 else tile_rows), columns
    return evenly(patches, most), -(-panels // -(-threads // down)) * width


def _transformed(block: Array, _: slice) -> Array:
    return np.array(transform_weights(np.ascontiguousarray(block))).reshape(16, *block.shape[2:])


class Winograd(NativeKernel):
    op = "Conv"
    dtypes = (dtypes.FLOAT32, *dtypes.HALVES)
    fuses = writes_anywhere = True

    def refusal(self, node: Node) -> str | None:
        window = window_of(node)
        if (window.kernel_shape, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
            return "it takes 3 x 3 windows with no strides or dilations"
        if node.attributes["group"] != 1 or node.inputs[1].constant is None:
            return "it takes one group of constant weights"
        return super().refusal(node)

    def suits(self, node: Node) -> bool:
        """The transforms cost as much as a few channels, and the weights grow by 16 / 9."""
        pixels = dims.typical(dims.product(node.output.shape[2:]))
        return bool(min(node.inputs[1].shape[:2]) >= 24 and pixels >= 36)

    def lower(self, node: Node, options: Options) -> Value:
        (x, w), window = node.inputs, window_of(node)
        assert w.constant is not None
        matrices = w.constant.transpose(2, 3, 1, 0)[None]
        panels = options.prepare((self.name, w.key), lambda: pack(matrices, _FORMAT, options, _transformed))
        to_even = (amount + size % 2 for amount, size in zip(window.pads[2:], node.output.shape[2:], strict=True))
        padded = replace(window, pads=(*window.pads[:2], *to_even)).padded(x)
        return self.claim([padded, w], (x.dtype, node.output.shape), panels=panels, window=window)[0]

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None if index > 0 or view.is_contiguous_along(1) else channels_last(4)

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        return channels_last(4)

    def work(self, step: Step, threads: int) -> Iterator[Work]:
        assert step.node is not None
        x, panels, outputs = step.inputs[0], step.node.attributes["panels"], written(step, channels_last(4))
        channels, (_, height, width, columns) = x.shape[1], outputs[0].shape
        every_other = replace(step.node.attributes["window"], strides=(2, 2))
        patches = corners(x, every_other, [dims.ceil_divide(size, 2) for size in (height, width)])
        rows = dims.product(patches.shape[:-1])
        down, across = derive_pair(_block, rows, columns, channels, panels.width, threads)
        record = Record(
            tiler=tiler(_FORMAT, panels.width),
            split=split_patches(),
            join=join_patches(),
            patches=space_of(patches),
            line=byte_stride(x, 2),
            pixel=byte_stride(x, 3),
            weights=panels.array,
            epilogue=pointwise(with_result(epilogue_of(step.epilogue, outputs))),
            outputs=space_of(*outputs),
            height=height,
            width=width,
            channels=channels,
            rows=rows,
            columns=columns,
            rows_per_task=down,
            columns_per_task=across,
            following=0,
        )
        row_tasks = dims.ceil_divide(rows, down)
        yield Work(
            nest_address("winograd", "convolve_patches"),
            record,
            row_tasks * dims.ceil_divide(columns, across),
            scratch=down * (8 + 16 * dims.round_up(4 * channels, 64) + 20 * 4 * panels.width) + 33 * 64,
            first_weights=first_weights(panels.array, 1, row_tasks, columns, across, threads),
        )
