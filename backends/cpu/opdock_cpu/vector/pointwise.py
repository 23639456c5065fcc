"""Code for expressions and copies."""

from opdock.plugin import DType
from opdock_cpu.native.linker import generated
from opdock_cpu.vector.code import Code, Lanes
from opdock_cpu.vector.matrices import Epilogue, Matrix, Span, Writer, spans


@generated
def pointwise(code: Code, epilogue: Epilogue) -> None:
    rows, columns, _ = code.arguments(3)
    writer = Writer(code, epilogue)
    with code.loop(0, rows) as row:
        for span in spans(columns, epilogue.lanes(code), epilogue.unroll(4)):
            writer.write(row, span)


@generated
def transposing_copy(code: Code, dtype: DType) -> None:
    """From a source that is contiguous down its columns, in squares that are turned over in registers."""
    rows, columns, _ = code.arguments(3)
    target, source = Matrix.take(code, dtype), Matrix.take(code, dtype)
    turned = Matrix(source.address, source.column_stride, source.row_stride, dtype)
    side = min(code.machine.lanes(dtype), 16)
    for down in spans(rows, side):
        for across in spans(columns, side):
            lines = [
                (across.start + n).at_most(columns - 1) if across.active else across.start + n for n in range(side)
            ]
            square = _transposed([turned.load(line, down) for line in lines])
            for n in reversed(range(side)):  # rows past the end land on the last one, before its own values do
                row = (down.start + n).at_most(rows - 1) if down.active else down.start + n
                target.store(row, across, square[n])


@generated
def repeating_copy(code: Code, dtype: DType, times: int) -> None:
    """Each element of the source goes to several neighbouring ones of the target."""
    rows, columns, _ = code.arguments(3)
    target, source, lanes = Matrix.take(code, dtype), Matrix.take(code, dtype), code.machine.lanes(dtype)
    with code.loop(0, rows) as row:
        for span in spans(columns, lanes):
            repeated = source.load(row, span).shuffled([lane // times for lane in range(lanes * times)])
            target.store(row, Span(span.start * times, lanes * times, span.active and span.active * times), repeated)


def _transposed(square: list[Lanes]) -> list[Lanes]:
    """Interleaving each row with the one half a square below, once for each bit of the side, transposes."""
    side, half = len(square), len(square) // 2
    zips = [[start + n // 2 + n % 2 * side for n in range(side)] for start in (0, half)]
    for _ in range(half.bit_length()):
        square = [square[n].shuffled(picks, square[n + half]) for n in range(half) for picks in zips]
    return square
