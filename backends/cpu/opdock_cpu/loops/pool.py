"""Runs a table of commands on the pool's threads.

A command's tasks are dealt out in equal ranges, so that a thread tends to meet the data that it wrote last time. A
thread that runs out steals from the far end of another's range. So the caller never waits for a thread that is asleep,
descheduled or missing, unless that thread is in the middle of a task.
"""

from opdock_cpu.loops.memory import acquire, atomic_add, call, call_c, item, nest, pause, poke, read, release, swap_if
from opdock_cpu.native.threads import ASLEEP, DONE, JOB, LOCK, POOL, RANGE, SEAT_BYTES, SEATS, TAKEN, Job, Services
from opdock_cpu.records import WORKSPACE, Command, Fault, Segment, Task

SPINS_PER_YIELD = 256
YIELDS_BEFORE_SLEEP = 200
COMMAND_BYTES = 8 * len(Command._fields)


@nest
def seat_of(pool: int, worker: int) -> int:
    return pool + SEATS + worker * SEAT_BYTES


@nest
def claim(seat: int, steals: bool) -> int:
    """A task from either end of a range, which is one word with its stop in the high half. -1 if it is empty."""
    while True:
        both: int = acquire(seat + RANGE)
        start, stop = both & 0xFFFFFFFF, both >> 32
        if start >= stop:
            return -1
        if swap_if(seat + RANGE, both, both - (1 << 32) if steals else both + 1):
            return stop - 1 if steals else start


@nest
def perform(job: Job, number: int, worker: int, last: int) -> None:
    command = read(Command, job.command)
    scratch = job.scratch + worker * job.scratch_bytes
    call(command.nest, Task(command.record, number, job.frame, scratch, worker, int(number == last), job.round))


@nest
def take_part(pool: int, worker: int, number: int) -> None:
    """The job cannot change before this counts its tasks as done, provided that it starts with one in hand."""
    job, finished = read(Job, pool + JOB), 0
    last = (worker + 1) * read(Command, job.command).tasks // job.threads - 1
    for distance in range(job.threads):
        seat = seat_of(pool, (worker + distance) % job.threads)
        if distance > 0:
            number = claim(seat, True)
        while number >= 0:
            perform(job, number, worker, last)
            finished += 1
            number = claim(seat, distance > 0)
    atomic_add(pool + DONE, finished)


@nest
def wait_a_moment(pool: int, spins: int) -> None:
    """Yielding lets a thread with work have the core, when there are more threads than cores."""
    if spins % SPINS_PER_YIELD == 0:
        call_c(read(Services, pool).yield_core, 0, 0)
    pause()


@nest
def serve(seat: int) -> None:
    """The life of a worker."""
    pool, spins = acquire(seat + POOL), 0
    while True:
        number = claim(seat, False)
        spins += 1
        if number >= 0:
            take_part(pool, (seat - seat_of(pool, 0)) // SEAT_BYTES, number)
            spins = 0
        elif spins < SPINS_PER_YIELD * YIELDS_BEFORE_SLEEP:
            wait_a_moment(pool, spins)
        else:
            release(seat + ASLEEP, 1)
            call_c(read(Services, pool).acquire_lock, acquire(seat + LOCK), 1)
            spins = 0


@nest
def share(pool: int, job: Job, tasks: int) -> None:
    for index in range(len(job)):
        poke(pool + JOB + 8 * index, job[index])
    release(pool + DONE, 0)
    release(seat_of(pool, 0) + RANGE, 1 | (tasks // job.threads) << 32)
    for worker in range(1, job.threads):
        seat = seat_of(pool, worker)
        release(seat + RANGE, worker * tasks // job.threads | ((worker + 1) * tasks // job.threads) << 32)
        if acquire(seat + ASLEEP) and swap_if(seat + ASLEEP, 1, 0):
            call_c(read(Services, pool).release_lock, acquire(seat + LOCK), 0)
    take_part(pool, 0, 0)
    spins = 0
    while acquire(pool + DONE) < tasks:
        spins += 1
        wait_a_moment(pool, spins)


@nest
def run_commands(address: int, frame: int) -> int:
    """Returns the number of the command that faulted, or -1. While another run has the pool, this one works alone."""
    segment, workspace = read(Segment, address), item(frame, WORKSPACE)
    has_pool, faulted = False, -1
    poke(workspace, 0)
    for number in range(segment.first, segment.stop):
        command = segment.commands + number * COMMAND_BYTES
        _, _, tasks, rounds = read(Command, command)
        threads = min(tasks, segment.threads)
        if threads > 1 and not has_pool:
            has_pool = swap_if(segment.pool + TAKEN, 0, 1)
        for turn in range(rounds):
            job = Job(command, frame, workspace + segment.scratch, segment.scratch_bytes, threads, turn)
            if threads > 1 and has_pool:
                share(segment.pool, job, tasks)
            else:
                for task in range(tasks):
                    perform(job, task, 0, tasks - 1)
        if read(Fault, workspace).happened:
            faulted = number
            break
    if has_pool:
        release(segment.pool + TAKEN, 0)
    return faulted
