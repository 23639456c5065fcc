"""Code that combines rows which lie at fixed offsets: depthwise convolution, pooling and reductions across rows."""

from typing import Literal, TypeAlias

from opdock.plugin import DType
from opdock.ir.dtypes import INT64
from opdock_cpu.native.linker import generated
from opdock_cpu.records import Taps
from opdock_cpu.vector.code import Code, Lanes, Variable
from opdock_cpu.vector.matrices import Access, Epilogue, Matrix, Writer, read_record, spans
from opdock_cpu.vector.rows import REDUCTIONS

ROWS_AT_ONCE = 4
TapKind: TypeAlias = Literal["spaced", "listed", "weighted"]


@generated
def combine_taps(code: Code, name: str, dtype: DType, epilogue: Epilogue, access: Access, kind: TapKind) -> None:
    """Rows are pixels and columns are channels. Weighted taps take a matrix too, with a row for each tap."""
    rows, columns, parameters = code.arguments(3)
    writer, source = Writer(code, epilogue), Matrix.take(code, dtype, access)
    weights = Matrix.take(code, dtype) if kind == "weighted" else None
    taps, reduction = read_record(Taps, parameters), REDUCTIONS[name]

    def combine(first: Lanes, count: int, unroll: int) -> None:
        for span in spans(columns, epilogue.lanes(code), epilogue.unroll(unroll if access == "contiguous" else 1)):
            totals = [Variable(code.constant(reduction.neutral(dtype), dtype, span.count)) for _ in range(count)]
            with code.loop(0, taps.count) as tap:
                offset = tap * taps.offsets if kind == "spaced" else code.load(taps.offsets, tap * 8, INT64)
                shifted = source.shifted(offset)
                weight = weights and weights.shifted(tap * taps.weights_step).load(0, span)
                for n, total in enumerate(totals):
                    x = shifted.load(first + n, span)
                    total.value = x.multiply_add(weight, total.value) if weight else reduction.combine(total.value, x)
            for n, total in enumerate(totals):
                writer.write(first + n, span, total.value)

    whole = rows & -ROWS_AT_ONCE
    with code.loop(0, whole, ROWS_AT_ONCE) as row:
        combine(row, ROWS_AT_ONCE, 2)
    with code.loop(whole, rows) as row:
        combine(row, 1, 4)
