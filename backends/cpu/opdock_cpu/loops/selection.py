"""The best few elements of each row, by a heap whose root is the worst that is kept."""

from opdock_cpu.loops.memory import item, nest, peek_int32, poke, read, resolve
from opdock_cpu.records import Selection, Task

HIGHEST = (1 << 63) - 1


@nest
def key_of(given: Selection, row: int, index: int) -> int:
    """An integer that is higher for a better element."""
    bits: int = item(row, index) if given.item_bytes == 8 else peek_int32(row + 4 * index)
    if given.infinity:
        size = bits & (HIGHEST >> (64 - 8 * given.item_bytes))
        bits = HIGHEST if size > given.infinity else -size if bits < 0 else size
    flipped: int = bits ^ given.flips
    return flipped


@nest
def is_worse(key: int, index: int, heap: int, place: int) -> bool:
    return key < item(heap, 2 * place) or (key == item(heap, 2 * place) and index > item(heap, 2 * place + 1))


@nest
def sink(heap: int, count: int, place: int, key: int, index: int) -> None:
    """Puts an element in the heap's empty `place`, or below it."""
    while 2 * place + 1 < count:
        child = 2 * place + 1
        if child + 1 < count and is_worse(item(heap, 2 * child + 2), item(heap, 2 * child + 3), heap, child):
            child += 1
        if is_worse(key, index, heap, child):
            break
        poke(heap + 16 * place, item(heap, 2 * child))
        poke(heap + 16 * place + 8, item(heap, 2 * child + 1))
        place = child
    poke(heap + 16 * place, key)
    poke(heap + 16 * place + 8, index)


@nest
def select(address: int) -> None:
    task = read(Task, address)
    given, heap = read(Selection, task.record), task.scratch
    first, kept = task.number * given.rows_per_task, given.kept
    for number in range(first, min(first + given.rows_per_task, given.rows)):
        row = resolve(task.frame, given.source) + number * given.columns * given.item_bytes
        for index in range(kept - 1, -1, -1):
            sink(heap, kept, index, key_of(given, row, index), index)
        for index in range(kept, given.columns):
            key = key_of(given, row, index)
            if key > item(heap, 0):
                sink(heap, kept, 0, key, index)
        target = resolve(task.frame, given.target) + 8 * number * kept
        for last in range(kept - 1, -1, -1):
            poke(target + 8 * last, item(heap, 1))
            sink(heap, last, 0, item(heap, 2 * last), item(heap, 2 * last + 1))
