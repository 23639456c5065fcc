"""A 3 x 3 convolution as 16 products. A task transforms a few patches, multiplies and transforms back, all in cache."""

from opdock_cpu.loops.memory import address_of, call, ceil_divide, item, nest, read, stack_words
from opdock_cpu.loops.product import CACHE_LINE, after_last_panel, list_starts, prefetch_step, whole_lines
from opdock_cpu.loops.spaces import apply, block_of, locate
from opdock_cpu.records import Planes, Space, Task, Tiler, Tiles, Winograd


@nest
def convolve_patches(address: int) -> None:
    task, found, no_taps = read(Task, address), stack_words(3), address_of((0,))
    given = read(Winograd, task.record)
    tiler, outputs = read(Tiler, given.tiler), read(Space, given.outputs)
    per_task = given.rows_per_task, given.columns_per_task
    first_row, rows, first_column, columns = block_of(task.number, given.rows, given.columns, per_task)

    # A spare line after each plane keeps the 16 of them out of one another's cache sets.
    step, input_step = tiler.width * tiler.word, whole_lines(given.depth * tiler.word)
    input_plane, sums_plane = rows * input_step + CACHE_LINE, rows * step + CACHE_LINE
    starts = task.scratch
    inputs = starts + whole_lines(8 * rows)
    sums = inputs + 16 * input_plane
    pixels = sums + 16 * sums_plane
    list_starts(starts, rows, inputs, input_step)

    done = 0
    while done < rows:
        run = min(locate(read(Space, given.patches), task.frame, first_row + done, 0, found), rows - done)
        steps, target = address_of(Planes(given.line, given.pixel, input_plane)), inputs + done * input_step
        call(given.split, (run, given.channels, steps, target, input_step, 0, item(found, 0), item(found, 1), 0))
        done += run

    plane_bytes = given.depth * step
    patches_across, patches_down = ceil_divide(given.width, 2), ceil_divide(given.height, 2)
    for column in range(first_column, first_column + columns, tiler.width):
        width = min(tiler.width, given.columns - column)
        for plane in range(16):
            panel = given.weights + (column // tiler.width * 16 + plane) * plane_bytes
            upcoming = panel + plane_bytes
            if plane == 15 and column + width == (first_column + columns if task.is_last else given.columns):
                upcoming = after_last_panel(task, given.following, given.weights)
            whole = Tiles(
                rows, ceil_divide(width, tiler.lanes), starts, plane * input_plane, tiler.word, no_taps, 1,
                given.depth, panel, step, sums + plane * sums_plane, step, 0, upcoming, prefetch_step(tiler, rows),
            )  # fmt: skip
            call(tiler.code, whole)
        done = 0
        while done < rows:
            line, across = divmod(first_row + done, patches_across)
            image, down = divmod(line, patches_down)
            run = min(patches_across - across, rows - done)
            steps = address_of(Planes(2 * run * step, step, sums_plane))
            units = given.weight_steps + column * tiler.word, given.columns * tiler.word, 0
            call(given.join, (run, width, steps, pixels, 2 * step, 0, sums + done * step, step, 0, *units))
            for y in range(2 * down, min(2 * down + 2, given.height)):
                pixel = (image * given.height + y) * given.width + 2 * across
                block = pixel, min(2 * run, given.width - 2 * across), column, width
                apply(given.epilogue, 0, outputs, task.frame, block, pixels + y % 2 * 2 * run * step, step)
            done += run
