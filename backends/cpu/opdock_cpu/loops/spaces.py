"""Walks matrices whose rows lie along several axes, and calls generated code on each run of evenly spaced rows."""

from opdock_cpu.loops.memory import call_c, ceil_divide, item, nest, peek, poke, read, resolve, stack_words
from opdock_cpu.records import MAX_OPERANDS, Map, Maps, Space, Task

# Generated code takes its rows, columns and parameters, and then three words for each matrix.
HEADER_BYTES, MATRIX_BYTES = 24, 24
ARGUMENT_WORDS = 3 + 3 * MAX_OPERANDS


@nest
def put(address: int, first: int, second: int, third: int) -> None:
    poke(address, first)
    poke(address + 8, second)
    poke(address + 16, third)


@nest
def locate(space: Space, frame: int, row: int, column: int, matrices: int) -> int:
    """Writes each operand's address and strides at this element. Returns how many rows follow at an even step."""
    entry_words = space.rank + 2
    for operand in range(space.count):
        entry = space.operands + 8 * operand * entry_words
        address = resolve(frame, item(entry, 0)) + column * item(entry, 1)
        put(matrices + operand * MATRIX_BYTES, address, item(entry, 2), item(entry, 1))
    run = 0
    for axis in range(space.rank):
        size, index = item(space.sizes, axis), row
        if axis + 1 < space.rank:
            row, index = divmod(row, size)
        if axis == 0:
            run = size - index
        for operand in range(space.count):
            at = matrices + operand * MATRIX_BYTES
            poke(at, peek(at) + index * item(space.operands, operand * entry_words + 2 + axis))
    return run


@nest
def apply(
    code: int, parameters: int, space: Space, frame: int, block: tuple[int, int, int, int], extra: int, step: int
) -> None:
    """Calls the code on a block of (first row, rows, first column, columns), with one more matrix at `extra`."""
    row, rows, column, columns = block
    arguments = stack_words(ARGUMENT_WORDS)
    while rows > 0:
        run = min(locate(space, frame, row, column, arguments + HEADER_BYTES), rows)
        put(arguments, run, columns, parameters)
        put(arguments + HEADER_BYTES + space.count * MATRIX_BYTES, extra, step, 0)
        call_c(code, arguments, 0)
        row, rows, extra = row + run, rows - run, extra + run * step


@nest
def block_of(number: int, rows: int, columns: int, per_task: tuple[int, int]) -> tuple[int, int, int, int]:
    """The block of a matrix that a task covers. Tasks go along the rows."""
    down, across = divmod(number, ceil_divide(columns, per_task[1]))
    row, column = down * per_task[0], across * per_task[1]
    return row, min(per_task[0], rows - row), column, min(per_task[1], columns - column)


@nest
def map_block(record: int, number: int, frame: int) -> None:
    given = read(Map, record)
    block = block_of(number, given.rows, given.columns, (given.rows_per_task, given.columns_per_task))
    apply(given.code, given.parameters, read(Space, given.space), frame, block, 0, 0)


@nest
def map_blocks(address: int) -> None:
    task = read(Task, address)
    map_block(task.record, task.number, task.frame)


@nest
def map_several(address: int) -> None:
    task = read(Task, address)
    given = read(Maps, task.record)
    for entry in range(given.entries, given.entries + 24 * given.count, 24):
        if 0 <= task.number - item(entry, 0) < item(entry, 1):
            map_block(item(entry, 2), task.number - item(entry, 0), task.frame)
