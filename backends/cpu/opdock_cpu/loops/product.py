"""Matrix products and convolutions.

The right side lies in panels as wide as a tile. A block of one panel stays in the second-level cache while all of a
task's rows pass over it, and meanwhile the next block is prefetched. A convolution is the same product: its rows start
at the corner of each window, and its depth runs through a list of taps.
"""

from opdock_cpu.loops.memory import call, ceil_divide, item, nest, peek, poke, read, stack_words
from opdock_cpu.loops.spaces import apply, block_of, locate
from opdock_cpu.records import Product, Space, Task, Tile, Tiler

CACHE_LINE = 64


@nest
def whole_lines(size: int) -> int:
    return (size + CACHE_LINE - 1) & -CACHE_LINE


@nest
def run_tile(tiler: Tiler, whole: Tile, row: int, sums: int) -> None:
    """The tile of `whole` that starts at this row. Each prefetches its share of what is upcoming."""
    upcoming = whole.upcoming + row // tiler.rows * whole.tap_count * whole.depth * whole.upcoming_step
    rows, starts = min(tiler.rows, whole.rows - row), whole.starts + 8 * row
    call(tiler.code, (rows, whole.vectors, starts, *whole[3:10], sums, *whole[11:13], upcoming, whole.upcoming_step))


@nest
def run_tiles(tiler: Tiler, whole: Tile) -> None:
    for row in range(0, whole.rows, tiler.rows):
        run_tile(tiler, whole, row, whole.sums + row * whole.sums_step)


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
    matrix, number = divmod(task.number, ceil_divide(given.rows, per_task[0]) * ceil_divide(given.columns, per_task[1]))
    first_row, rows, first_column, columns = block_of(number, given.rows, given.columns, per_task)
    first_row += matrix * given.rows

    step = tiler.width * tiler.word
    starts = task.scratch
    sums = starts + whole_lines(8 * rows)
    packed = sums + max(rows, tiler.rows) * step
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
                whole = Tile(
                    rows, ceil_divide(width, tiler.lanes), starts, start * tiler.word, tiler.word,
                    given.taps + 8 * tap, taps, depth, panel, step, sums, step, int(passed > 0),
                    upcoming, prefetch_step(tiler, rows),
                )  # fmt: skip
                for row in range(0, rows, tiler.rows):
                    tile_sums = sums + row * step if in_blocks else sums
                    run_tile(tiler, whole, row, tile_sums)
                    if is_last:
                        block = first_row + row, min(tiler.rows, rows - row), column, width
                        apply(given.epilogue, 0, outputs, task.frame, block, tile_sums, step)
