"""One step of a recurrence in each round. A thread keeps its blocks of hidden units, and so its weights in cache."""

from opdock_cpu.loops.memory import call, ceil_divide, nest, read, resolve
from opdock_cpu.records import Cells, Recurrence, Task


@nest
def recur(address: int) -> None:
    task = read(Task, address)
    given = read(Recurrence, task.record)
    row_bytes, step = 4 * given.hidden, task.round
    kind_step = given.batch * row_bytes
    after = resolve(task.frame, given.states) + step * given.kinds * kind_step
    before = after - given.kinds * kind_step if step else resolve(task.frame, given.initial)
    products = resolve(task.frame, given.products) + step * given.gates * kind_step
    weights, bias = resolve(task.frame, given.weights), resolve(task.frame, given.bias)
    first = task.number * given.blocks_per_task
    count = min(given.blocks_per_task, ceil_divide(given.hidden, given.block) - first)
    for index in range(count):
        # Every other step runs backward, to start with the weights that the cache still has.
        unit = (first + (count - 1 - index if step % 2 else index)) * given.block
        for row in range(0, given.batch, given.tile_rows):
            cells = Cells(
                min(given.tile_rows, given.batch - row),
                unit,
                given.hidden,
                weights + unit * given.gates * row_bytes,
                bias,
                products + row * given.gates * row_bytes,
                before + row * row_bytes,
                after + row * row_bytes,
                kind_step,
                task.scratch,
            )
            call(given.code, cells)
