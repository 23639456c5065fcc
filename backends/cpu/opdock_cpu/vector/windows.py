"""Code that combines rows which lie at fixed offsets: depthwise convolution, pooling and reductions across rows."""

import itertools
from typing import Literal, NamedTuple

from opdock.ir.dtypes import INT64
from opdock.plugin import DType
from opdock_cpu.native.linker import generated
from opdock_cpu.records import Taps
from opdock_cpu.vector.code import Code, Lanes, Number, Variable
from opdock_cpu.vector.matrices import Access, Epilogue, Matrix, Span, Writer, read_record, spans
from opdock_cpu.vector.rows import REDUCTIONS

ROWS_AT_ONCE = 7
BLOCK = 512


class TapShape(NamedTuple):
    """Each tap is a line of `length` pixels. Neighbouring windows overlap along it, and share their loads."""

    kind: Literal["spaced", "listed"]
    length: int = 1
    stride: int = 1
    dilation: int = 1
    weights: Access | None = None


@generated
def combine_taps(code: Code, name: str, dtype: DType, epilogue: Epilogue, access: Access, shape: TapShape) -> None:
    """Combines the source, shifted by each tap in turn. Any weights are shifted along with it."""
    rows, columns, parameters = code.arguments(3)
    writer, source = Writer(code, epilogue), Matrix.take(code, dtype, access)
    weights = None if shape.weights is None else Matrix.take(code, dtype, shape.weights)
    taps, reduction = read_record(Taps, parameters), REDUCTIONS[name]

    def over(start: Number, stop: Lanes, first: Lanes, count: int, span: Span) -> list[Lanes]:
        uses = itertools.product(range(count), range(shape.length))
        by_pixel = sorted((row * shape.stride + place * shape.dilation, row, place) for row, place in uses)
        totals = [Variable(code.constant(reduction.neutral(dtype), dtype, span.count)) for _ in range(count)]
        with code.loop(start, stop) as tap:
            offset = tap * taps.offsets if shape.kind == "spaced" else code.load(taps.offsets, tap * 8, INT64)
            for pixel, readers in itertools.groupby(by_pixel, lambda use: use[0]):
                x = source.shifted(offset + taps.pixel_step * pixel).load(first, span)
                for _, row, place in readers:
                    if weights is None:
                        totals[row].value = reduction.combine(totals[row].value, x)
                    else:
                        weight = weights.shifted(tap * taps.tap_weights_step + place * taps.pixel_weights_step)
                        totals[row].value = x.multiply_add(weight.load(first, span), totals[row].value)
        return [total.value for total in totals]

    def combine(first: Lanes, count: int, unroll: int) -> None:
        for span in spans(columns, epilogue.lanes(code), epilogue.unroll(unroll if access == "contiguous" else 1)):
            if shape.kind == "spaced":  # there may be millions, so they are added in blocks
                totals = [Variable(total) for total in over(0, taps.count.at_most(BLOCK), first, count, span)]
                with code.loop(BLOCK, taps.count, BLOCK) as start:
                    block = over(start, taps.count.at_most(start + BLOCK), first, count, span)
                    for total, part in zip(totals, block, strict=True):
                        total.value = reduction.combine(total.value, part)
                results = [total.value for total in totals]
            else:
                results = over(0, taps.count, first, count, span)
            for row, result in enumerate(results):
                writer.write(first + row, span, result)

    # A block needs rows that are a window's stride apart, and have the same weights.
    in_blocks = source.row_stride.equals(taps.pixel_step * shape.stride)
    if weights is not None:
        in_blocks &= weights.row_stride.equals(0)
    whole = in_blocks.select(rows - rows % ROWS_AT_ONCE, 0)
    with code.loop(0, whole, ROWS_AT_ONCE) as row:
        combine(row, ROWS_AT_ONCE, 1)
    with code.loop(whole, rows) as row:
        combine(row, 1, 4)
