"""Attention for one panel of queries, a block of keys at a time, so that the scores never leave the cache.

Everything is transposed: scores are `K @ Q.T`, and outputs are `V.T @ weights`. K and V are then the left sides of
their products, which a tile reads where they lie, and only the few queries are copied.
"""

from opdock_cpu.loops.memory import address_of, call, ceil_divide, item, nest, read, stack_words
from opdock_cpu.loops.product import list_starts
from opdock_cpu.loops.spaces import locate
from opdock_cpu.records import Attention, Space, Task, Tiler, Tiles, Weighing


@nest
def attend(address: int) -> None:
    task, found, no_taps = read(Task, address), stack_words(15), address_of((0,))
    given = read(Attention, task.record)
    tiler = read(Tiler, given.tiler)
    head, panel = divmod(task.number, ceil_divide(given.queries, tiler.width))
    first = panel * tiler.width
    columns = min(tiler.width, given.queries - first)
    locate(read(Space, given.heads), task.frame, head, 0, found)
    y, q, k, v, mask = item(found, 0), item(found, 3), item(found, 6), item(found, 9), item(found, 12)
    y_step, q_step, k_step, v_step = item(found, 2), item(found, 5), item(found, 8), item(found, 11)
    mask_query_step = item(found, 14)

    word, step, vectors = tiler.word, tiler.width * tiler.word, ceil_divide(columns, tiler.lanes)
    running = task.scratch
    queries = running + 2 * step
    outputs = queries + given.depth * step
    scores = outputs + given.width * step
    turned_mask = scores + given.keys_per_block * step
    key_starts = turned_mask + given.keys_per_block * step
    feature_starts = key_starts + 8 * given.keys_per_block
    list_starts(key_starts, given.keys_per_block, k, k_step)
    list_starts(feature_starts, given.width, v, word)
    call(given.transpose, (given.depth, columns, 0, queries, step, 0, q + first * q_step, word, q_step))

    for key in range(0, given.keys, given.keys_per_block):
        keys = min(given.keys_per_block, given.keys - key)
        scoring = Tiles(
            keys, vectors, key_starts, key * k_step, word, no_taps, 1, given.depth, queries, step, scores, step, 0,
            scores, 0,
        )  # fmt: skip
        call(tiler.code, scoring)
        masks, mask_step = mask + first * mask_query_step + key * given.mask_key_step, given.mask_key_step
        if given.transposes_mask:
            call(given.transpose, (keys, columns, 0, turned_mask, step, 0, masks, word, mask_query_step))
            masks, mask_step = turned_mask, step
        call(
            given.weigh,
            Weighing(keys, columns, step, scores, running, outputs, given.width, int(key == 0), masks, mask_step),
        )
        mixing = Tiles(
            given.width, vectors, feature_starts, key * v_step, v_step, no_taps, 1, keys, scores, step, outputs, step,
            int(key > 0), scores, 0,
        )  # fmt: skip
        call(tiler.code, mixing)
    call(given.finish, Weighing(0, columns, step, scores, running, outputs, given.width, 0, 0, 0))
    call(given.transpose, (columns, given.width, 0, y + first * y_step, y_step, 0, outputs, word, step))
