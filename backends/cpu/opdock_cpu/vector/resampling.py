"""Weighted sums of picked elements. The matrices are the target, the source, the indices and perhaps the weights."""

import operator

from opdock.ir.dtypes import INT32, INT64
from opdock.plugin import DType
from opdock_cpu.native.linker import generated
from opdock_cpu.records import Resampling
from opdock_cpu.vector.code import Code, Lanes, Variable
from opdock_cpu.vector.matrices import Matrix, Span, read_record, spans


def _clamped(indices: Lanes, size: Lanes) -> Lanes:
    return indices.at_most(indices.like((size - 1).at_most(2**31 - 1).converted(INT32))).at_least(0)


def _accumulate(total: Variable, picked: Lanes, weight: Lanes | None) -> None:
    total.value = picked if weight is None else picked.multiply_add(weight, total.value)


@generated
def resample_rows(code: Code, dtype: DType, weighted: bool) -> None:
    """Each row of the target is a sum of rows of the source."""
    rows, columns, parameters = code.arguments(3)
    target, source, indices = Matrix.take(code, dtype), Matrix.take(code, dtype), Matrix.take(code, INT32)
    weights, given = Matrix.take(code, dtype) if weighted else None, read_record(Resampling, parameters)

    def entry(table: Matrix, row: Lanes, tap: Lanes) -> Lanes:
        return code.load(table.address, table.row_stride * row + tap * given.length * table.dtype.itemsize, table.dtype)

    with code.loop(0, rows) as row:
        for span in spans(columns, code.machine.lanes(dtype), 4):
            total = Variable(code.constant(0, dtype, span.count))
            with code.loop(0, given.taps) as tap:
                position = _clamped(entry(indices, row, tap), given.size).converted(INT64)
                picked = source.shifted(position * given.source_step).load(row, span)
                _accumulate(total, picked, entry(weights, row, tap) if weights else None)
            target.store(row, span, total.value)


@generated
def resample_columns(code: Code, dtype: DType, weighted: bool) -> None:
    """Along the rows. Where a vector's picks lie close together, as in any enlargement, they take one load."""
    rows, columns, parameters = code.arguments(3)
    target, source, indices = Matrix.take(code, dtype), Matrix.take(code, dtype), Matrix.take(code, INT32)
    weights, given = Matrix.take(code, dtype) if weighted else None, read_record(Resampling, parameters)
    lanes = min(code.machine.lanes(dtype), code.machine.lanes(INT32))
    with code.loop(0, rows) as row:
        for span in spans(columns, lanes):
            total = Variable(code.constant(0, dtype, lanes))
            with code.loop(0, given.taps) as tap:
                picks = _clamped(indices.shifted(4 * tap * given.length).load(0, span), given.size)
                first, picked = picks.lane(0), Variable(total.value)
                places = span.or_else(picks - first, 0)
                are_close = (places & -lanes).equals(0).folded(operator.and_)
                with code.when(are_close):
                    start = first.converted(INT64)
                    near = source.load(row, Span(start, lanes, given.size - start))
                    for lane in range(lanes):
                        picked.value = picked.value.with_lane(lane, near.lane(places.lane(lane)))
                with code.when(~are_close):
                    for lane in range(lanes):
                        offset = source.row_stride * row + picks.lane(lane).converted(INT64) * dtype.itemsize
                        picked.value = picked.value.with_lane(lane, code.load(source.address, offset, dtype))
                weight = weights.shifted(tap * given.length * dtype.itemsize).load(0, span) if weights else None
                _accumulate(total, picked.value, weight)
            target.store(row, span, total.value)
