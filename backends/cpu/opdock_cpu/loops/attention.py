"""Attention for one panel of queries, a block of keys at a time, so that the scores never leave the cache.

Everything is transposed: scores are `K @ Q.T`, and outputs are `V.T @ weights`. K and V are then the left sides of
their products, which a tile reads where they lie, and only the few queries are copied.
"""

from opdock_cpu.loops.memory import address_of, call, ceil_divide, copy_bytes, item, nest, read, stack_words
from opdock_cpu.loops.product import list_starts
from opdock_cpu.loops.spaces import locate
from opdock_cpu.records import Attention, Space, Task, Tiler

RUNNING_ROWS = 5


@nest
def at_token(found: int, operand: int, token: int) -> tuple[int, int]:
    """An operand's address at a token, and its stride to the next."""
    stride = item(found, 3 * operand + 2)
    return item(found, 3 * operand) + token * stride, stride


@nest
def queries_of(number: int, given: Attention, tiler: Tiler) -> tuple[int, int, int]:
    """A task's head, first query and number of queries. Panels are as even as whole vectors allow."""
    rest, panel = divmod(number, given.panels_per_part)
    part, head = divmod(rest, given.head_count)
    panel += part * given.panels_per_part
    vectors, panels = ceil_divide(given.queries, tiler.lanes), given.parts * given.panels_per_part
    first, stop = panel * vectors // panels * tiler.lanes, (panel + 1) * vectors // panels * tiler.lanes
    return head, first, min(stop, given.queries) - first


@nest
def attend(address: int) -> None:
    task, found, no_taps = read(Task, address), stack_words(24), address_of((0,))
    given = read(Attention, task.record)
    tiler = read(Tiler, given.tiler)
    head, first, columns = queries_of(task.number, given, tiler)
    locate(read(Space, given.heads), task.frame, head, 0, found)
    (y, y_step), (q, q_step) = at_token(found, 0, first), at_token(found, 1, first)
    (k, k_step), (v, v_step) = at_token(found, 2, 0), at_token(found, 3, 0)
    mask, mask_query_step = at_token(found, 4, first)

    word, step, vectors = tiler.word, tiler.width * tiler.word, ceil_divide(columns, tiler.lanes)
    running = task.scratch
    queries = running + RUNNING_ROWS * step
    outputs = queries + given.depth * step
    scores = outputs + given.width * step
    spare = scores + (given.keys_per_block + 1) * step  # for the mask, and later for integer sums
    key_starts = spare + max(given.keys_per_block, given.width) * step
    feature_starts = key_starts + 8 * given.keys_per_block
    list_starts(key_starts, given.keys_per_block, k, k_step)
    list_starts(feature_starts, given.width, v, given.feature_step)
    call(given.transpose, (given.depth, columns, 0, queries, step, 0, q, word, q_step))
    if given.add_block:
        copy_bytes(running, at_token(found, 5, first)[0], columns * word)
    shared = running, outputs, step, columns, given.width

    for key in range(0, given.keys, given.keys_per_block):
        keys, is_first = min(given.keys_per_block, given.keys - key), int(key == 0)
        left = key_starts, key * k_step, word, no_taps, 1, given.depth
        call(tiler.code, (keys, vectors, *left, queries, step, scores, step, 0, scores, 0))
        masks, mask_step = mask + key * given.mask_key_step, given.mask_key_step
        if given.transposes_mask:
            call(given.transpose, (keys, columns, 0, spare, step, 0, masks, word, mask_query_step))
            masks, mask_step = spare, step
        call(given.weigh, (scores, *shared, keys, is_first, at_token(found, 6, key)[0], masks, mask_step))
        words = ceil_divide(keys, given.keys_per_word)
        left = feature_starts, key * v_step, v_step * given.keys_per_word, no_taps, 1, words
        sums, accumulates = (spare, 0) if given.add_block else (outputs, 1 - is_first)
        call(tiler.code, (given.width, vectors, *left, scores, step, sums, step, accumulates, scores, 0))
        if given.add_block:
            call(given.add_block, (sums, *shared, keys, is_first, 0, 0, 0))
    call(given.finish, (scores, *shared, 0, 0, at_token(found, 7, 0)[0], 0, 0))
    call(given.transpose, (columns, given.width, 0, y, y_step, 0, outputs, word, step))
