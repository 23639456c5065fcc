"""The contracts of Buffer, Program, Launch, Queue and Mark, tried on a graph that the backend has got right."""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from opdock.conformance.case import Call, Case, Data, GraphCase, between
from opdock.conformance.check import ContractCase, Subject, check_graph
from opdock.conformance.harness import Declined, Run, expect
from opdock.ir.dtypes import FLOAT16, FLOAT32, INT8, UINT8, Array, DType
from opdock.plugin.buffer import Buffer, HostBuffer

THREADS, REPEATS = 4, 8


def _candidates(dtype: DType) -> Iterator[Call]:
    """Each maps a tensor to one of the same kind, so that it can run on its own output."""
    x = Data(dtype, (48, 48))
    if dtype == INT8:
        scale, zero = Data.of(0.06, FLOAT32, constant=True), Data.of(0, INT8, constant=True)
        weights = Data(INT8, x.shape, between(-4, 4), constant=True)
        yield Call("QLinearMatMul", x, scale, zero, weights, scale, zero, scale, zero)
    else:
        weights = Data(dtype, x.shape, between(-0.25, 0.25), constant=True)
        yield Call("MatMul", Call("MatMul", x, weights), weights)
    yield Call("Add", x, weights)


def _proven_run(subject: Subject, case: Case) -> Run:
    *others, last = (GraphCase(case.subject, case.dtype, case.variant, (call,)) for call in _candidates(case.dtype))
    for graph in others:
        with suppress(Declined):
            return check_graph(subject, graph)[0]
    return check_graph(subject, last)[0]


def _holding(run: Run, contents: Array) -> Buffer:
    buffer = run.backend.allocate(contents.size)
    buffer.write(contents)
    return buffer


def _contents(buffer: Buffer) -> Array:
    buffer.read(contents := np.empty(buffer.nbytes, UINT8))
    return contents


def _blank(run: Run) -> Buffer:
    return _holding(run, np.zeros_like(run.outputs[0]))


def _workspace(run: Run) -> Buffer:
    return run.backend.allocate(run.launch.workspace_size)


def _successors(run: Run) -> list[Array]:
    """The input, and then the launch's output on each in turn."""
    states, workspace = [run.inputs[0]], _workspace(run)
    for _ in range(REPEATS):
        run.launch.run([_holding(run, states[-1]), output := _blank(run)], workspace)
        states.append(_contents(output))
    return states


def _expect_holds(buffers: Sequence[Buffer], states: Sequence[Array], complaint: str) -> None:
    for buffer, state in reversed(list(zip(buffers, states, strict=True))):
        expect(np.array_equal(_contents(buffer), state), complaint)


def buffer_parts(run: Run) -> None:
    expected = np.arange(251, dtype=UINT8)
    whole = _holding(run, expected.copy())
    inner = whole.part(8, 100).part(3, 17)
    expect((whole.nbytes, inner.nbytes) == (251, 17), "a buffer's nbytes is not what was asked for")
    expect(isinstance(whole, HostBuffer) or not run.backend.host_memory, "host_memory is true, but not of its buffers")
    _expect_holds([inner], [expected[11:28]], "a part of a part does not read its own bytes")
    inner.write(np.full(5, 255, UINT8))
    expected[11:16] = 255
    _expect_holds([whole], [expected], "a short write to a part changed the wrong bytes")


def buffer_ownership(run: Run) -> None:
    given = run.inputs[0].copy()
    part = _holding(run, given).part(64, 128)
    given[:] = 0
    _expect_holds([part], [run.inputs[0][64:192]], "a buffer changed with the array that was written to it")
    gc.collect(0)
    others = [_holding(run, np.full_like(given, number)) for number in range(REPEATS)]
    _expect_holds([part], [run.inputs[0][64:192]], "a part's memory was reused once its whole was dropped")
    _expect_holds(others, [np.full_like(given, n) for n in range(REPEATS)], "two live buffers share memory")


def buffer_copies(run: Run) -> None:
    data = run.inputs[0][:200]
    source, target, host = _holding(run, data), _holding(run, np.zeros(200, UINT8)), HostBuffer(np.zeros(200, UINT8))
    expected = np.concatenate([np.zeros(5, UINT8), data[3:103], np.zeros(95, UINT8)])
    for buffer in (target, host):
        source.part(3, 100).copy_to(buffer.part(5, 150))
    _expect_holds([target, host], [expected] * 2, "copy_to did not copy exactly its own bytes to the target's start")
    expect(run.backend.allocate(0).nbytes == 0, "an empty buffer has a size")


def launch_bound(run: Run) -> None:
    states, source, output = _successors(run), _blank(run), _blank(run)
    again = run.launch.bound([source, output], _workspace(run))
    for state, successor in itertools.pairwise(states):
        source.write(state)
        again()
        _expect_holds([output], [successor], "a bound launch does not compute on its buffers' present contents")


def launch_threads(run: Run) -> None:
    states = _successors(run)

    def work(index: int) -> None:
        source, workspace = _holding(run, states[index]), _workspace(run)
        for _ in range(REPEATS):
            run.launch.run([source, output := _blank(run)], workspace)
            _expect_holds([output], [states[index + 1]], "a launch goes wrong when several threads run it at once")

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


def launch_trace(run: Run) -> None:
    steps = run.program.steps
    expect(any(step.sources for step in steps), "no step names the nodes that it stands for")
    for capture in (False, True):
        traces = run.launch.trace(
            [_holding(run, run.inputs[0]), output := _blank(run)], _workspace(run), capture=capture
        )
        _expect_holds([output], run.outputs, "trace does not write what run does")
        expect(len(traces) == len(steps), f"trace reports on {len(traces)} steps, but the program has {len(steps)}")
        expect(all(trace.seconds >= 0 for trace in traces), "a step took less than no time")
    for step, trace in zip(steps, traces, strict=True):
        captured, stated = ([tuple(item.shape) for item in items] for items in (trace.outputs, step.outputs))
        expect(captured == stated, f"trace captured the shapes {captured} of a step whose outputs are {stated}")


def queue_order(run: Run) -> None:
    states, queue, workspace = _successors(run), run.backend.queue(), _workspace(run)
    buffers = [_holding(run, states[0]), *(_blank(run) for _ in states[1:])]
    for pair in itertools.pairwise(buffers):
        queue.submit(run.launch, list(pair), workspace)
    queue.mark().wait()
    _expect_holds(buffers, states, "queued launches ran out of order, or a mark did not wait for them")


def queue_marks(run: Run) -> None:
    queue, workspace, source, output = run.backend.queue(), _workspace(run), _holding(run, run.inputs[0]), _blank(run)
    before = queue.mark()
    queue.submit(run.launch, [source, output], workspace)
    after = queue.mark()
    if after.reached():
        _expect_holds([output], run.outputs, "a mark says that it is reached before the work ahead of it is done")
    times = [mark.wait() for mark in (after, before, after)]
    expect(before.reached() and after.reached(), "a mark that was waited for says that it is not reached")
    expect(times[1] <= times[0] == times[2], "the times of marks change, or run backward")


def _on_proven_run(check: Callable[[Run], None], subject: Subject, case: Case) -> None:
    check(_proven_run(subject, case))


def cases() -> Iterator[Case]:
    checks = (buffer_parts, buffer_ownership, buffer_copies, launch_bound, launch_threads, launch_trace)
    for dtype, check in itertools.product((FLOAT32, FLOAT16, INT8), (*checks, queue_order, queue_marks)):
        part, variant = check.__name__.split("_")
        yield ContractCase(part, dtype, variant, partial(_on_proven_run, check))
