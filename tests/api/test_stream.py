import gc
import multiprocessing
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdock
from opdock import ops

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def stream(backend):
    return opdock.Stream(backend)


@pytest.fixture
def x(backend):
    return opdock.tensor(X, backend=backend)


def fail(x, stream):
    return ops.apply("Gather", x, np.array([0, 99]), stream=stream)


def test_work_is_asynchronous_and_in_order(stream, x, hold):
    gate, seen = hold(stream), []
    for _ in range(3):
        ops.add(x, x, out=x, stream=stream)
        stream.callback(lambda: seen.append((x.numpy()[1], threading.current_thread() is threading.main_thread())))
    assert (stream.query(), seen) == (False, [])
    gate.set()
    stream.synchronize()
    assert (stream.query(), seen) == (True, [(2, False), (4, False), (8, False)])


def test_a_timeout_leaves_the_work_running(stream, x, hold):
    gate, y, event = hold(stream), ops.neg(x, stream=stream), stream.record()
    for waiter in (stream, event):
        with pytest.raises(opdock.StreamTimeoutError):
            waiter.synchronize(timeout=0.01)
    assert not event.query()
    gate.set()
    event.synchronize()
    assert event.query()
    assert_array_equal(y, -X)


def test_reading_waits_for_the_writer_and_writing_for_the_readers(stream, x, hold):
    threading.Timer(0.05, hold(stream).set).start()
    y = ops.neg(x, stream=stream)
    x.write(1)
    threading.Timer(0.05, hold(stream).set).start()
    z = ops.add(y, x, stream=stream)
    assert_array_equal(z[1:] * 2, (1 - X[1:]) * 2)


def test_an_event_orders_two_streams(backend, stream, hold):
    other, order, gate = opdock.Stream(backend), [], hold(stream)
    stream.callback(order.append, "first")
    other.wait(opdock.Event().record(stream))
    other.callback(order.append, "second")
    with pytest.raises(opdock.StreamTimeoutError):
        other.synchronize(timeout=0.02)
    gate.set()
    other.synchronize()
    assert order == ["first", "second"]


def test_streams_that_share_tensors_need_no_events(backend, x, hold):
    streams = [opdock.Stream(backend) for _ in range(3)]
    gate, y = hold(streams[0]), opdock.empty(x.spec, backend=backend)
    for step in range(30):
        ops.add(x, 1, out=y, stream=streams[step % 3])
        ops.copy(y, out=x, stream=streams[step % 2])
    gate.set()
    assert_array_equal(x, X + 30)


def test_events_time_the_work_between_them(stream):
    before = time.perf_counter()
    start = stream.record()
    stream.callback(time.sleep, 0.02)
    assert 0.02 <= start.elapsed_time(stream.record()) <= time.perf_counter() - before
    with pytest.raises(opdock.InputError, match="not been recorded"):
        stream.wait(opdock.Event())


def test_a_failure_names_its_operator_and_skips_later_work_until_reported(backend, stream, x):
    y, called = opdock.zeros(x.spec, backend=backend), []
    before, failed = ops.neg(x, stream=stream), fail(x, stream)
    ops.neg(x, out=y, stream=stream)
    stream.callback(called.append, 1)
    for wait in (y.numpy, stream.record().synchronize, stream.synchronize):
        with pytest.raises(opdock.InputError, match=r"Gather.*99"):
            wait()
    stream.synchronize()
    assert (called, y.numpy().any(), before.numpy()[1]) == ([], False, -1)
    assert_array_equal(ops.neg(x, out=y, stream=stream), -X)
    with pytest.raises(opdock.InputError, match="Gather"):
        failed.numpy()  # it never got any contents


def test_a_failure_reaches_the_streams_that_depend_on_it(backend, stream, x):
    reader, waiter, bystander = (opdock.Stream(backend) for _ in range(3))
    ops.neg(fail(x, stream), stream=reader)
    waiter.wait(stream.record())
    ops.neg(x, stream=bystander)
    bystander.synchronize()
    for dependent in (reader, waiter, stream):
        with pytest.raises(opdock.InputError, match="Gather"):
            dependent.synchronize()


def test_a_device_that_fails_late_is_reported(device):
    stream, x = opdock.Stream(device), opdock.tensor(X, backend=device)
    bound = opdock.plan("Neg", x, backend=device).bind(opdock.Pack({"X": x}, {"Y": opdock.empty(x, backend=device)}))
    bound.invocation.call.bound.launches[0].launch = None
    bound.run(stream)
    with pytest.raises(opdock.BackendError, match="Neg raised AttributeError"):
        stream.synchronize()
    assert_array_equal(ops.abs(x, stream=stream), X)


@pytest.mark.parametrize("error", [ValueError("no"), SystemExit("no")])
def test_a_callback_that_raises_fails_the_stream(stream, error):
    def objector():
        raise error

    stream.callback(objector)
    with pytest.raises(opdock.Error, match="objector raised") as caught:
        stream.synchronize()
    assert caught.value.__cause__ is error


def test_a_callback_that_waits_for_its_own_stream_is_an_error_not_a_hang(stream):
    stream.callback(stream.synchronize)
    with pytest.raises(opdock.InputError, match="its own stream"):
        stream.synchronize(timeout=60)


def test_memory_lives_until_its_work_is_done(hold):
    stream, freed = opdock.Stream("cpu"), []
    gate = hold(stream)
    y = ops.neg(opdock.wrap(X.copy(), deleter=lambda: freed.append(1)), stream=stream)
    gc.collect()
    assert not freed
    gate.set()
    stream.synchronize()
    assert (freed, y.numpy().tolist()) == ([1], (-X).tolist())


def test_a_dropped_stream_finishes_its_work_and_ends_its_thread(x, backend):
    stream, threads = opdock.Stream(backend), []
    stream.callback(lambda: threads.append(threading.current_thread()))
    y = ops.neg(x, stream=stream)
    del stream
    assert_array_equal(y, -X)
    threads[0].join(60)
    assert not threads[0].is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_errors_not_hangs(hold):
    stream = opdock.Stream("cpu")
    hold(stream)
    y = ops.neg(opdock.tensor(X), stream=stream)

    def child():
        for use in (y.numpy, stream.record):
            with pytest.raises(opdock.BackendError, match="fork"):
                use()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
