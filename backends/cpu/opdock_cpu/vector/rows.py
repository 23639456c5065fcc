"""Code that works on whole rows: reductions, softmax, normalisation and quantisation."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from opdock.ir.dtypes import FLOAT32, FLOAT64, INT16, INT32, extremes
from opdock.plugin import DType
from opdock_cpu.native.linker import generated
from opdock_cpu.vector.code import Code, Lanes, Variable
from opdock_cpu.vector.functions import by_c_library, exp
from opdock_cpu.vector.matrices import Epilogue, Matrix, Span, Writer, spans
from opdock_cpu.vector.primitives import maximum, minimum

UNROLL = 4
BLOCK = 8192
# The Euclidean norm that a row of activations is scaled to. Rounding cannot take an element past 32,767.
ROW_NORM = 32_700
ROUNDER = 1.5 * 2**23  # adding this to a float32 leaves the nearest integer in its low bits


class Reduction(NamedTuple):
    combine: Callable[[Lanes, Lanes], Lanes]
    neutral: Callable[[DType], float]


REDUCTIONS = {
    "Sum": Reduction(operator.add, lambda _: 0),
    "Prod": Reduction(operator.mul, lambda _: 1),
    "Max": Reduction(maximum, lambda dtype: extremes(dtype)[0]),
    "Min": Reduction(minimum, lambda dtype: extremes(dtype)[1]),
}
_SUM, _MAX_OF_NUMBERS = REDUCTIONS["Sum"], REDUCTIONS["Max"]._replace(combine=Lanes.at_least)


def _reduce(columns: Lanes, dtype: DType, reduction: Reduction, term: Callable[[Span], Lanes]) -> Lanes:
    """One scalar from `term` of every span. A total for each lane of each block keeps rounding errors small."""
    code, lanes = columns.code, columns.code.machine.lanes(dtype)
    neutral = code.constant(reduction.neutral(dtype), dtype)
    grand = Variable(neutral.spread(lanes))
    with code.loop(0, columns, BLOCK) as first:
        totals = {count: Variable(neutral.spread(count)) for count in (lanes * UNROLL, lanes)}
        for span in spans(columns.at_most(first + BLOCK), lanes, UNROLL, first):
            total = totals[span.count]
            total.value = reduction.combine(total.value, span.or_else(term(span), neutral))
        wide, rest = (total.value for total in totals.values())
        grand.value = reduction.combine(reduction.combine(grand.value, rest), wide.halved(reduction.combine, lanes))
    return grand.value.folded(reduction.combine)


def _square(x: Lanes) -> Lanes:
    return x * x


@generated
def reduce_rows(code: Code, name: str, dtype: DType) -> None:
    rows, columns, _ = code.arguments(3)
    target, source = Matrix.take(code, dtype), Matrix.take(code, dtype)
    with code.loop(0, rows) as row:
        total = _reduce(columns, dtype, REDUCTIONS[name], lambda span: source.load(row, span))
        code.store(target.address, target.row_stride * row, total)


def _power(source: Matrix, target: Matrix, row: Lanes, span: Span, highest: Lanes) -> Lanes:
    """This pass has arithmetic to do, so it fetches the next row for those that would only wait."""
    source.prefetch(row + 1, span)
    target.prefetch(row + 1, span)
    return exp(source.load(row, span) - highest)


@generated
def softmax_rows(code: Code, dtype: DType) -> None:
    rows, columns, _ = code.arguments(3)
    target, source = Matrix.take(code, dtype), Matrix.take(code, dtype)
    with code.loop(0, rows) as row:
        highest = _reduce(columns, dtype, _MAX_OF_NUMBERS, lambda span: source.load(row, span))

        def power(span: Span) -> Lanes:
            target.store(row, span, result := _power(source, target, row, span, highest))
            return result

        share = 1 / _reduce(columns, dtype, _SUM, power)
        for span in spans(columns, code.machine.lanes(dtype), UNROLL):
            target.store(row, span, target.load(row, span) * share)


@generated
def log_softmax_rows(code: Code, dtype: DType) -> None:
    rows, columns, _ = code.arguments(3)
    target, source = Matrix.take(code, dtype), Matrix.take(code, dtype)
    with code.loop(0, rows) as row:
        highest = _reduce(columns, dtype, _MAX_OF_NUMBERS, lambda span: source.load(row, span))

        def power(span: Span) -> Lanes:
            return _power(source, target, row, span, highest)

        def lesser_power(span: Span) -> Lanes:
            return source.load(row, span).equals(highest).select(0, power(span))

        rest = Variable(_reduce(columns, dtype, _SUM, power) - 1)
        with code.when(rest.value < 0.5):  # the largest element's own 1 has swallowed digits of a confident row
            rest.value = _reduce(columns, dtype, _SUM, lesser_power)
        logarithm = by_c_library("log1p", rest.value.spread(1)).lane(0)
        for span in spans(columns, code.machine.lanes(dtype), UNROLL):
            target.store(row, span, source.load(row, span) - highest - logarithm)


@generated
def normalize_rows(code: Code, dtype: DType, epsilon: float, centered: bool, epilogue: Epilogue) -> None:
    """The variance is taken about the mean, in a second pass, so that a large mean cannot cancel it."""
    rows, columns, _ = code.arguments(3)
    writer, source = Writer(code, epilogue), Matrix.take(code, dtype)
    with code.loop(0, rows) as row:
        count = columns.converted(dtype)
        mean = _reduce(columns, dtype, _SUM, lambda span: source.load(row, span)) / count if centered else 0
        variance = _reduce(columns, dtype, _SUM, lambda span: _square(source.load(row, span) - mean)) / count
        scale = 1 / (variance + epsilon).intrinsic("sqrt")
        for span in spans(columns, epilogue.lanes(code), epilogue.unroll(UNROLL)):
            writer.write(row, span, (source.load(row, span) - mean) * scale)


@generated
def scale_rows(code: Code, quantizes: bool, has_gains: bool) -> None:
    """Each row, times a gain for each column: the step that brings its norm to `ROW_NORM`, and perhaps it in steps."""
    rows, columns, _ = code.arguments(3)
    steps, source, gains = (Matrix.take(code, FLOAT32) for _ in range(3))
    target = Matrix.take(code, INT16) if quantizes else None

    def scale(row: Lanes, dtype: DType) -> Lanes:
        def load(span: Span) -> Lanes:
            x = source.load(row, span).converted(dtype)
            return x * gains.load(0, span).converted(dtype) if has_gains else x

        norm = _reduce(columns, dtype, _SUM, lambda span: _square(load(span))).intrinsic("sqrt")
        code.store(steps.address, steps.row_stride * row, (norm * (1 / ROW_NORM)).converted(FLOAT32))
        if target is not None:
            factor = ROW_NORM / norm.at_least(1e-100 if dtype == FLOAT64 else 0)
            for span in spans(columns, code.machine.lanes(dtype), UNROLL):
                rounded = (load(span) * factor).converted(FLOAT32) + ROUNDER
                target.store(row, span, rounded.viewed(INT32).converted(INT16))
        return norm

    with code.loop(0, rows) as row:
        norm = scale(row, FLOAT32)
        with code.when(~((norm > 1e-15) & (norm < 1e15)), likely=False):  # its squares may have left float32's range
            scale(row, FLOAT64)
