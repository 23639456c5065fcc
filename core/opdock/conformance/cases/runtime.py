"""The contracts of Tensor, Pack, Executor, Stream and Event, as users meet them on this backend.

They add small whole numbers, which every type holds exactly.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opdock import ops
from opdock.conformance.case import Call, Case, Data, GraphCase
from opdock.conformance.check import ContractCase, Subject, check_graph
from opdock.conformance.harness import Declined, Violation, expect
from opdock.errors import Error, UnsupportedError
from opdock.ir.dtypes import FLOAT16, FLOAT32, INT8, INT64, UINT8, Array, DType
from opdock.runtime.containers import Pack
from opdock.runtime.creation import empty, tensor
from opdock.runtime.executor import Executor
from opdock.runtime.planning import plan
from opdock.runtime.stream import Stream
from opdock.runtime.tensor import Tensor

SHAPE, STEPS, PATIENCE = (6, 19), 12, 60


@dataclass(frozen=True)
class Bench:
    subject: Subject
    dtype: DType

    def numbers(self, seed: int) -> Array:
        return np.random.default_rng(seed).integers(-4, 5, SHAPE).astype(self.dtype)

    def tensor(self, contents: Array) -> Tensor:
        return tensor(contents, backend=self.subject.backend)

    def pair(self, seed: int) -> tuple[Array, Tensor]:
        return self.numbers(seed), self.tensor(self.numbers(seed))

    def add(self, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        return ops.add(a, b, precision=self.subject.precision, **options)

    def plan(self, *operands: Tensor, **options: Any) -> Executor:
        specs = (operand.spec for operand in operands)
        return plan("Add", *specs, backend=self.subject.backend, precision=self.subject.precision, **options)

    def stream(self) -> Stream:
        return Stream(self.subject.backend)


def _expect_equal(result: Any, expected: Any, complaint: str) -> None:
    expect(np.array_equal(np.asarray(result), expected), complaint)


@contextmanager
def _refused(complaint: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError:
        raise
    except Error:
        return
    raise Violation(complaint)


@contextmanager
def _held(stream: Stream) -> Iterator[None]:
    """The stream starts none of its later work until the block ends."""
    gate = threading.Event()
    stream.callback(gate.wait, PATIENCE)
    try:
        yield
    finally:
        gate.set()


def tensor_views(bench: Bench) -> None:
    array, whole = bench.pair(0)
    for index in (np.s_[1:], np.s_[2, 3:], np.s_[::-2, 1::3], np.s_[4:4]):
        _expect_equal(whole[index], array[index], f"the view {index} does not read its own elements")
        whole[index] = array[index] = array[index] + 1
        _expect_equal(whole, array, f"writing the view {index} changed the wrong elements")


def tensor_operands(bench: Bench) -> None:
    array, whole = bench.pair(0)
    for left, right in ((np.s_[1], np.s_[3]), (np.s_[:, 1:4], np.s_[::-1, 3::6]), (np.s_[4:4], np.s_[2:2])):
        _expect_equal(bench.add(whole[left], whole[right]), array[left] + array[right], "views were added wrongly")


def tensor_outputs(bench: Bench) -> None:
    (a, x), (b, y) = bench.pair(0), bench.pair(1)
    for index in (np.s_[:], np.s_[3], np.s_[1:5, ::2]):
        bench.add(x[index], y[index], out=x[index])
        a[index] += b[index]
        _expect_equal(x, a, f"adding in place to the view {index} went wrong")


def pack_slots(bench: Bench) -> None:
    (a, x), (b, y), (old, out) = (bench.pair(seed) for seed in range(3))
    executor = bench.plan(x, y)
    with _refused("an output in a const slot was accepted"):
        executor.run(Pack(const={"A": x, "B": y, "C": out}))
    _expect_equal(out, old, "a refused pack was written to")
    executor.run(pack := Pack(const={0: x, 1: y}, mutable={2: out}))
    _expect_equal([x.numpy(), y.numpy(), out.numpy()], [a, b, a + b], "a pack's tensors are wrong after a run")
    pack.add_const(1, x)
    executor.run(pack)
    _expect_equal(out, a + a, "a run still read the tensor that a slot held before")


def executor_threads(bench: Bench) -> None:
    executor = bench.plan(*[bench.pair(0)[1]] * 2)

    def rerun(first: int) -> None:
        for seed in range(first, first + STEPS):
            (a, x), (_, y) = bench.pair(seed), bench.pair(seed + 1)
            executor.run(Pack(const={"A": x, "B": x}, mutable={"C": y}))
            _expect_equal(y, a + a, "an executor goes wrong when threads rerun it on other tensors")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(rerun, (0, 100, 200)))


def executor_constants(bench: Bench) -> None:
    (a, x), (_, out) = bench.pair(0), bench.pair(1)
    executors = [bench.plan(x, x, constants={"B": bench.numbers(seed)}) for seed in (2, 3)]
    for seed, executor in enumerate(executors, 2):
        workspace = empty((executor.workspace_size,), UINT8, bench.subject.backend)
        executor.run(Pack(const={"A": x}, mutable={"C": out}), workspace=workspace)
        _expect_equal(out, a + bench.numbers(seed), "an executor does not use its own constants")


def executor_release(bench: Bench) -> None:
    (a, x), (_, out), stream = bench.pair(0), bench.pair(1), bench.stream()
    executor, pack = bench.plan(x, x), Pack(const={"A": x, "B": x}, mutable={"C": out})
    with _held(stream):
        executor.run(pack, stream=stream)
        executor.release()
    stream.synchronize(PATIENCE)
    _expect_equal(out, a + a, "work was lost when its executor was released")
    with _refused("a released executor ran"):
        executor.run(pack)


def stream_order(bench: Bench) -> None:
    """Each step's input is dropped while it still waits to run."""
    (total, x), stream = bench.pair(0), bench.stream()
    with _held(stream):
        for seed in range(1, STEPS):
            x, total = bench.add(x, bench.pair(seed)[1], stream=stream), total + bench.numbers(seed)
        expect(not stream.query(), "a stream says that it is idle while work waits")
    _expect_equal(x, total, "work on a stream ran out of order, or reading its result did not wait for it")
    stream.synchronize(PATIENCE)


def stream_callbacks(bench: Bench) -> None:
    (a, x), (b, y), stream = bench.pair(0), bench.pair(1), bench.stream()
    seen: list[Array] = []
    for _ in range(STEPS):
        bench.add(x, y, out=x, stream=stream)
        stream.callback(lambda: seen.append(x.peek().copy()))
    stream.synchronize(PATIENCE)
    _expect_equal(seen, [a + step * b for step in range(1, STEPS + 1)], "a callback ran before or after its turn")


def stream_failure(bench: Bench) -> None:
    (a, x), (old, out), stream = bench.pair(0), bench.pair(1), bench.stream()
    indices = bench.tensor(np.array([0, SHAPE[0]], INT64))
    lookup = plan("Gather", x.spec, indices.spec, backend=bench.subject.backend, precision=bench.subject.precision)
    rows = empty(lookup.outputs[0], backend=bench.subject.backend)
    lookup.run(Pack(const={0: x, 1: indices}, mutable={2: rows}), stream=stream)
    bench.add(x, x, out=out, stream=stream)
    with _refused("an index out of range did not surface when the stream was synchronised"):
        stream.synchronize(PATIENCE)
    _expect_equal(out.peek(), old, "work ran after a failure on its stream")
    _expect_equal(bench.add(x, x, stream=stream), a + a, "a stream does not work again after a reported failure")


def event_wait(bench: Bench) -> None:
    (a, x), first, second = bench.pair(0), bench.stream(), bench.stream()
    with _held(first):
        doubled = bench.add(x, x, stream=first)
        second.wait(made := first.record())
        tripled, done = bench.add(doubled, x, stream=second), second.record()
        expect(not made.query() and not done.query(), "an event was reached before the work ahead of it")
    done.synchronize(PATIENCE)
    _expect_equal(tripled.peek(), 3 * a, "an event was reached before the work of the stream that it waited for")


def event_times(bench: Bench) -> None:
    (_, x), stream = bench.pair(0), bench.stream()
    start = stream.record()
    bench.add(x, x, stream=stream)
    seconds = start.elapsed_time(stream.record())
    expect(0 <= seconds < PATIENCE, f"an addition took {seconds} s by the device's clock")


def _once_add_is_right(check: Callable[[Bench], None], subject: Subject, case: Case) -> None:
    addition = Call("Add", Data(case.dtype, SHAPE), Data(case.dtype, SHAPE))
    check_graph(subject, GraphCase(case.subject, case.dtype, case.variant, (addition,)))
    try:
        check(Bench(subject, case.dtype))
    except UnsupportedError as error:
        raise Declined(str(error)) from error


CHECKS = (
    *(tensor_views, tensor_operands, tensor_outputs, pack_slots),
    *(executor_threads, executor_constants, executor_release),
    *(stream_order, stream_callbacks, stream_failure, event_wait, event_times),
)


def cases() -> Iterator[Case]:
    for dtype, check in itertools.product((FLOAT32, FLOAT16, INT8), CHECKS):
        part, variant = check.__name__.split("_")
        yield ContractCase(part, dtype, variant, partial(_once_add_is_right, check))
