"""Code in which each step needs the one before: running totals, scatters and recurrent cells."""

from itertools import product

from opdock.ir.dtypes import FLOAT32, INT64, UINT64
from opdock.plugin import DType
from opdock_cpu.native.linker import generated
from opdock_cpu.native.machine import Machine
from opdock_cpu.records import Cells, Scatter
from opdock_cpu.vector.code import Code, Lanes, Number, Variable
from opdock_cpu.vector.functions import exp, tanh
from opdock_cpu.vector.matrices import Matrix, spans
from opdock_cpu.vector.rows import REDUCTIONS

# For each cell: its gates, and how many vectors of each gate a block of hidden units has. Four sums hide an FMA's wait.
CELL_BLOCKS = {"RNN": (1, 4), "GRU": (3, 1), "LSTM": (4, 1)}


@generated
def scan_along_rows(code: Code, name: str, dtype: DType) -> None:
    """One element after another, so that sums cancel and products overflow exactly as their definition does."""
    rows, columns, _ = code.arguments(3)
    target, source = Matrix.take(code, dtype), Matrix.take(code, dtype)
    with code.loop(0, rows) as row:
        total = Variable(code.constant(REDUCTIONS[name].neutral(dtype), dtype))
        with code.loop(0, columns) as column:
            term = code.load(source.address, source.row_stride * row + source.column_stride * column, dtype)
            total.value = REDUCTIONS[name].combine(total.value, term)
            code.store(target.address, target.row_stride * row + column * dtype.itemsize, total.value)


@generated
def scan_across_rows(code: Code, name: str, dtype: DType) -> None:
    """Each row is the first of several that add up. The parameters are their count and the step between them."""
    rows, columns, parameters = code.arguments(3)
    target, source = Matrix.take(code, dtype), Matrix.take(code, dtype)
    count, step = (code.load(parameters, offset, INT64) for offset in (0, 8))
    with code.loop(0, rows) as row, code.loop(0, count * step, step) as offset:
        for span in spans(columns, code.machine.lanes(dtype)):
            total = Variable(source.shifted(offset).load(row, span))
            with code.when(offset > 0):
                earlier = target.shifted(offset - step).load(row, span)
                total.value = REDUCTIONS[name].combine(earlier, total.value)
            target.shifted(offset).store(row, span, total.value)


@generated
def scatter_rows(code: Code, name: str | None, dtype: DType, single: bool) -> None:
    """It skips an index that is out of range, and leaves it at `culprit`. With `single`, a row is one element."""
    given = Scatter(*code.arguments(len(Scatter._fields)))
    row_bytes = dtype.itemsize if single else given.width * dtype.itemsize
    with code.loop(0, given.count) as number:
        index = code.load(given.indices, 8 * number, INT64)
        row = (index < 0).select(index + given.rows, index)
        is_inside = row.viewed(UINT64) < given.rows.viewed(UINT64)
        with code.when(~is_inside, likely=False):
            code.store(given.culprit, 0, index)
        with code.when(is_inside, likely=True):
            target, update = given.target + row * row_bytes, given.updates + number * row_bytes
            parts = ((span.start, span.count, span.mask) for span in spans(given.width, code.machine.lanes(dtype)))
            for start, count, mask in [(code.word(0), None, None)] if single else parts:
                offset = start * dtype.itemsize
                new = code.load(update, offset, dtype, count, mask)
                if name is not None:
                    new = REDUCTIONS[name].combine(code.load(target, offset, dtype, count, mask), new)
                code.store(target, offset, new, mask)


def rows_per_tile(machine: Machine) -> int:
    return machine.tile_rows * machine.tile_vectors // 4


def _sigmoid(x: Lanes) -> Lanes:
    return 1 / (exp(-x) + 1)


@generated
def step_cells(code: Code, cell: str) -> None:
    """One step for one block of hidden units, in a few rows of the batch."""
    given = Cells(*code.arguments(len(Cells._fields)))
    gates, vectors = CELL_BLOCKS[cell]
    lanes, row_bytes = code.machine.lanes(FLOAT32) * vectors, 4 * given.hidden

    def place(row: Number, gate: int) -> Number:
        return 4 * lanes * (row * gates + gate)

    for rows in code.cases(given.rows, range(1, rows_per_tile(code.machine) + 1)):
        sums = {key: Variable(code.constant(0, FLOAT32, lanes)) for key in product(range(rows), range(gates))}
        with code.loop(0, given.hidden) as unit:
            weights = [code.load(given.weights, place(unit, gate), FLOAT32, lanes) for gate in range(gates)]
            for (row, gate), total in sums.items():
                factor = code.load(given.before, row_bytes * row + 4 * unit, FLOAT32)
                total.value = weights[gate].multiply_add(factor, total.value)
        for key, total in sums.items():
            code.store(given.sums, place(*key), total.value)

    mask, start = code.first_lanes(given.hidden - given.unit, lanes), 4 * given.unit

    def load(base: Lanes, row: Number) -> Lanes:
        return code.load(base, row_bytes * row + start, FLOAT32, lanes, mask)

    with code.loop(0, given.rows) as index:
        fed = [load(given.products, index * gates + gate) for gate in range(gates)]
        fed_back = [code.load(given.sums, place(index, gate), FLOAT32, lanes) for gate in range(gates)]
        totals = [a + b for a, b in zip(fed, fed_back, strict=True)]
        if cell == "RNN":
            hidden = tanh(totals[0])
        elif cell == "GRU":
            update, reset = map(_sigmoid, totals[:2])
            candidate = tanh(reset * (fed_back[2] + load(given.bias, 0)) + fed[2])
            hidden = (1 - update) * candidate + update * load(given.before, index)
        else:
            entering, leaving, staying = map(_sigmoid, totals[:3])
            memory = staying * load(given.before + given.kind_step, index) + entering * tanh(totals[3])
            code.store(given.after + given.kind_step, row_bytes * index + start, memory, mask)
            hidden = leaving * tanh(memory)
        code.store(given.after, row_bytes * index + start, hidden, mask)
