"""3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock.ir.dtypes import FLOAT32, HALVES
from opdock.plugin import Array, Node, Options, Order, Step, Value, View, constant, dims
from opdock_cpu.kernels.base import NativeKernel, Work, derive_pair, evenly
from opdock_cpu.kernels.maps import byte_stride, epilogue_of, space_of, written
from opdock_cpu.kernels.packing import Panels, pack, tiler
from opdock_cpu.kernels.products import first_weights, with_result
from opdock_cpu.kernels.quantizing import DEEPEST, WeightQuantizer, int16_refusal, quantize_image
from opdock_cpu.kernels.windows import channels_last, corners, window_of
from opdock_cpu.native.machine import host
from opdock_cpu.native.nests import nest_address
from opdock_cpu.records import Winograd as Record
from opdock_cpu.vector.pointwise import pointwise
from opdock_cpu.vector.tile import PAIRS, Format
from opdock_cpu.vector.winograd import join_patches, split_patches, transform_weights

MOST_PATCHES = 54  # in a task: enough to hide the loading of the weights, and few enough to stay in cache


def _block(patches: int, columns: int, width: int, threads: int) -> tuple[int, int]:
    panels, down = -(-columns // width), -(-patches // MOST_PATCHES)
    if down >= threads or panels < threads:
        down += -down % threads
        return evenly(patches, -(-patches // down), 1 if down < 8 else host().tile_rows), columns
    return -(-patches // down), -(-panels // -(-threads // down)) * width


def _matrices(node: Node) -> Array:
    assert node.inputs[1].constant is not None
    return node.inputs[1].constant.transpose(2, 3, 1, 0)[None]


def _transformed(block: Array) -> Array:
    return np.array(transform_weights(np.ascontiguousarray(block))).reshape(16, *block.shape[2:])


class Winograd(NativeKernel):
    op = "Conv"
    dtypes = (FLOAT32, *HALVES)
    fuses = writes_anywhere = True
    form = Format.plain(FLOAT32)

    def refusal(self, node: Node) -> str | None:
        window = window_of(node)
        if (window.kernel_shape, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
            return "it takes 3 x 3 windows with no strides or dilations"
        if node.attributes["group"] != 1 or node.inputs[1].constant is None:
            return "it takes one group of constant weights"
        return super().refusal(node)

    def suits(self, node: Node) -> bool:
        """The transforms cost as much as a few channels. Weights grow by 16 / 9, which a few pixels cannot hide."""
        (batch, _, *image), channels = node.output.shape, node.inputs[1].shape[:2]
        pixels = dims.typical(dims.product(image)) * (batch if isinstance(batch, int) else 1)
        return min(map(dims.typical, channels)) >= 24 and pixels >= 64

    def lower(self, node: Node, options: Options) -> Value:
        key = self.name, node.inputs[1].key
        panels = options.prepare(key, lambda: pack(_matrices(node), self.form, options, _transformed))
        return self.convolve(node, node.inputs[0], panels)

    def convolve(self, node: Node, x: Value, panels: Panels) -> Value:
        window, shape = window_of(node), node.output.shape
        to_even = (amount + size % 2 for amount, size in zip(window.pads[2:], shape[2:], strict=True))
        padded = replace(window, pads=(*window.pads[:2], *to_even)).padded(x)
        return self.claim([padded, node.inputs[1]], (FLOAT32, shape), panels=panels, window=window)[0]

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
        depth = dims.ceil_divide(channels, self.form.per_word)
        down, across = derive_pair(_block, rows, columns, panels.width, threads)
        record = Record(
            tiler=tiler(self.form, panels.width),
            split=split_patches(self.form.left),
            join=join_patches(self.form.total),
            patches=space_of(patches),
            line=byte_stride(x, 2),
            pixel=byte_stride(x, 3),
            weights=panels.array,
            weight_steps=panels.extras["steps"].constant if panels.extras else 0,
            epilogue=pointwise(with_result(epilogue_of(step.epilogue, outputs))),
            outputs=space_of(*outputs),
            height=height,
            width=width,
            channels=channels,
            depth=depth,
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
            scratch=down * (8 + 16 * dims.round_up(4 * depth, 64) + 20 * 4 * panels.width) + 33 * 64,
            first_weights=first_weights(panels.array, row_tasks, columns, across, threads),
        )


class ScaledWinograd(Winograd):
    """On int16. The input's transform only adds four pixels, so it is exact, and at most four times as large."""

    lossy = True
    form = PAIRS

    def refusal(self, node: Node) -> str | None:
        if dims.typical(dims.product(node.inputs[1].shape[1:])) > DEEPEST:
            return f"it takes windows of up to {DEEPEST:,} elements"
        return int16_refusal() or super().refusal(node)

    def lower(self, node: Node, options: Options) -> Value:
        def prepare() -> Panels:
            quantizer = WeightQuantizer(matrices := _matrices(node))
            panels = pack(matrices, PAIRS, options, lambda w: quantizer.quantized(_transformed(quantizer.evened(w))))
            panels.extras.update(gains=quantizer.gains, steps=constant(np.hstack(quantizer.steps)))
            return panels

        panels = options.prepare((self.name, node.inputs[1].key), prepare)
        x, step = quantize_image(node.inputs[0], panels.extras["gains"], reach=4)
        return self.convolve(node, x, panels) * step
