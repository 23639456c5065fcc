"""Matrix products and convolutions.

The right side lies in panels as wide as a tile. A block of one panel stays in the second-level cache while all of a
task's rows pass over it, and meanwhile the next block is prefetched. A convolution is the same product: its rows start
at the corner of each window, and its depth runs through a list of taps.
"""

from opdock_cpu.loops.memory import call, ceil_divide, item, nest, peek, poke, read, stack_words
from opdock_cpu.loops.spaces import apply, block_of, locate
from opdock_cpu.records import Product, Space, Task, Tiler, Tiles

CACHE_LINE = 64
TILES_PER_EPILOGUE = 4  # enough to spread the cost of a call, and their sums still lie in the first-level cache


@nest
def whole_lines(size: int) -> int:
    return (size + CACHE_LINE - 1) & -CACHE_LINE


@nest
def prefetch_step(tiler: Tiler, rows: int) -> int:
    return ceil_divide(tiler.width * tiler.word, ceil_divide(rows, tiler.rows))


@nest
def list_starts(starts: int, rows: int, first: int, step: int) -> None:
    for row in range(rows):
        poke(starts + 8 * row, first + row * step)


@nest
def after_last_panel(task: Task, following: int, first_panel: int) -> int:
    return item(following, task.worker) if task.is_last and following else first_panel


@nest
def multiply(address: int) -> None:
    task, found = read(Task, address), stack_words(3)
    given = read(Product, task.record)
    tiler, outputs = read(Tiler, given.tiler), read(Space, given.outputs)
    per_task = given.rows_per_task, given.columns_per_task
    rest, side = divmod(task.number, given.interleaved)
    matrix, number = divmod(rest, ceil_divide(given.rows, per_task[0]) * ceil_divide(given.columns, per_task[1]))
    matrix += side
    first_row, rows, first_column, columns = block_of(number, given.rows, given.columns, per_task)
    first_row += matrix * given.rows

    step, group = tiler.width * tiler.word, TILES_PER_EPILOGUE * tiler.rows
    starts = task.scratch
    sums = starts + whole_lines(8 * rows)
    packed = sums + rows * step
    listed = 0
    while listed < rows:
        run = min(locate(read(Space, given.left), task.frame, first_row + listed, 0, found), rows - listed)
        list_starts(starts + 8 * listed, run, item(found, 0), item(found, 1))
        listed += run
    locate(read(Space, given.right), task.frame, matrix, 0, found)
    right, across = peek(found), item(found, 2)
    panel_bytes = given.tap_count * given.depth * step
    in_blocks = given.taps_per_block < given.tap_count or given.depth_per_block < given.depth

    for column in range(first_column, first_column + columns, tiler.width):
        width = min(tiler.width, given.columns - column)
        for tap in range(0, given.tap_count, given.taps_per_block):
            for start in range(0, given.depth, given.depth_per_block):
                taps = min(given.taps_per_block, given.tap_count - tap)
                depth = min(given.depth_per_block, given.depth - start)
                passed = tap * given.depth + start
                is_last = passed + taps * depth == given.tap_count * given.depth
                if given.pack:
                    source = right + passed * given.right_step + column * across
                    call(given.pack, (taps * depth, width, 0, packed, step, 0, source, given.right_step, across))
                    panel = upcoming = packed
                else:
                    panel = right + column // tiler.width * panel_bytes + passed * step
                    upcoming = panel + taps * depth * step
                    if is_last and column + width == (first_column + columns if task.is_last else given.columns):
                        upcoming = after_last_panel(task, given.following, right)
                ahead = prefetch_step(tiler, rows)
                for row in range(0, rows, group):
                    count, kept = min(group, rows - row), sums + row * step if in_blocks else sums
                    these = Tiles(
                        count, ceil_divide(width, tiler.lanes), starts + 8 * row, start * tiler.word, tiler.word,
                        given.taps + 8 * tap, taps, depth, panel, step, kept, step, int(passed > 0), upcoming, ahead,
                    )  # fmt: skip
                    call(tiler.code, these)
                    upcoming += TILES_PER_EPILOGUE * taps * depth * ahead
                    if is_last:
                        apply(
                            given.epilogue, 0, outputs, task.frame, (first_row + row, count, column, width), kept, step
                        )
