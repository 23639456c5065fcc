"""The transforms of Winograd's F(2 x 2, 3 x 3): 16 multiplications for a 2 x 2 patch of outputs, in place of 36."""

from collections.abc import Callable, Sequence
from typing import Any

from opdock.ir.dtypes import FLOAT32
from opdock.plugin import DType
from opdock_cpu.native.linker import generated
from opdock_cpu.records import Planes
from opdock_cpu.vector.code import Code
from opdock_cpu.vector.matrices import Matrix, read_record, spans


def _both_ways(transform: Callable[..., Sequence[Any]], square: Any) -> list[Sequence[Any]]:
    columns = [transform(*column) for column in zip(*square, strict=True)]
    return [transform(*row) for row in zip(*columns, strict=True)]


def transform_weights(square: Any) -> list[Sequence[Any]]:
    return _both_ways(lambda a, b, c: (a, (a + c + b) * 0.5, (a + c - b) * 0.5, c), square)


@generated
def split_patches(code: Code, dtype: DType) -> None:
    """From each 4 x 4 patch of the input to a row in each of 16 planes."""
    rows, columns, parameters = code.arguments(3)
    planes, image, steps = Matrix.take(code, dtype), Matrix.take(code, dtype), read_record(Planes, parameters)
    with code.loop(0, rows) as row:
        for span in spans(columns, code.machine.lanes(dtype)):
            patch = [[image.shifted(steps.line * y + steps.pixel * x) for x in range(4)] for y in range(4)]
            pixels = [[pixel.load(row, span) for pixel in line] for line in patch]
            for y, line in enumerate(_both_ways(lambda a, b, c, d: (a - c, b + c, c - b, b - d), pixels)):
                for x, lanes in enumerate(line):
                    planes.shifted(steps.plane * (4 * y + x)).store(row, span, lanes)


@generated
def join_patches(code: Code, dtype: DType) -> None:
    """From a row in each of 16 planes to a 2 x 2 patch of the output. Integer sums have a step for each plane."""
    rows, columns, parameters = code.arguments(3)
    image, planes, units = (Matrix.take(code, kind) for kind in (FLOAT32, dtype, FLOAT32))
    steps = read_record(Planes, parameters)
    with code.loop(0, rows) as row:
        for span in spans(columns, code.machine.lanes(FLOAT32)):
            sums = [planes.shifted(steps.plane * plane).load(row, span) for plane in range(16)]
            if dtype != FLOAT32:
                sums = [total.converted(FLOAT32) * units.load(plane, span) for plane, total in enumerate(sums)]
            square = [sums[start : start + 4] for start in range(0, 16, 4)]
            for y, line in enumerate(_both_ways(lambda a, b, c, d: (a + b + c, b - c - d), square)):
                for x, lanes in enumerate(line):
                    image.shifted(steps.line * y + steps.pixel * x).store(row, span, lanes)
