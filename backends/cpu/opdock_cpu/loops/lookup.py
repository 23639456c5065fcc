"""Gathers and scatters. These are the only places where data decides an address, so every index is checked."""

from opdock_cpu.loops.memory import call, copy_bytes, item, nest, peek, peek_int32, poke, read, resolve
from opdock_cpu.records import WORKSPACE, Lookup, Scatter, Task


@nest
def copy_item(target: int, source: int, count: int) -> None:
    """A count that LLVM can see becomes one move in place of a call."""
    if count == 4:
        copy_bytes(target, source, 4)
    elif count == 8:
        copy_bytes(target, source, 8)
    else:
        copy_bytes(target, source, count)


@nest
def faults(task: Task, index: int, size: int) -> bool:
    """Whether the index is out of range, which then ends the run."""
    if -size <= index < size:
        return False
    fault = item(task.frame, WORKSPACE)
    poke(fault + 8, index)
    poke(fault + 16, size)
    poke(fault, 1)
    return True


@nest
def look_up(address: int) -> None:
    task = read(Task, address)
    given = read(Lookup, task.record)
    target, source = resolve(task.frame, given.target), resolve(task.frame, given.source)
    indices, first = resolve(task.frame, given.indices), task.number * given.items_per_task
    outer, position = divmod(first, given.index_count)
    for number in range(first, min(first + given.items_per_task, given.items)):
        index = peek(indices + 8 * position) if given.index_bytes == 8 else peek_int32(indices + 4 * position)
        if faults(task, index, given.size):
            return
        found = outer * given.size + (index + given.size if index < 0 else index)
        copy_item(target + number * given.item_bytes, source + found * given.item_bytes, given.item_bytes)
        position += 1
        if position == given.index_count:
            outer, position = outer + 1, 0


@nest
def scatter(address: int) -> None:
    task = read(Task, address)
    code, target, indices, updates, count, rows, width, _ = read(Scatter, task.record)
    target, indices, updates = resolve(task.frame, target), resolve(task.frame, indices), resolve(task.frame, updates)
    poke(task.scratch, 0)
    call(code, Scatter(code, target, indices, updates, count, rows, width, task.scratch))
    faults(task, peek(task.scratch), rows)
