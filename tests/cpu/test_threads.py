import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opdock
from opdock_cpu.native import threads
from spelled import noise, spell

X = noise(300, 256)
MODEL = spell(
    "a = MatMul(x, w) b = Softmax(a) y = MatMul(b, w)", {"x": X}, {"w": noise(256, 256)}, shapes={"x": ["n", 256]}
)


def test_the_number_of_threads_does_not_change_a_bit():
    results = [opdock.load(MODEL, backend="cpu", threads=count).run({"x": X})["y"] for count in (1, 2, 3, 16)]
    assert all(np.array_equal(result, results[0]) for result in results)


def test_many_callers_share_models_and_the_pool():
    models = [opdock.load(MODEL, backend="cpu", threads=count) for count in (2, 4)]
    whole = models[0].run({"x": X})["y"]

    def agrees(rows):
        return np.array_equal(models[rows % 2].run({"x": X[:rows]})["y"], whole[:rows])

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(agrees, [*range(1, 300)] * 2))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers():
    model = opdock.load(MODEL, backend="cpu", threads=2)
    before = model.run({"x": X})["y"]

    def in_child():
        assert threads.WORKERS.size == 1
        assert np.array_equal(model.run({"x": X})["y"], before)
        assert threads.WORKERS.size == 2
        assert np.allclose(opdock.ops.mul(opdock.tensor(X), 1.2345).numpy(), X * 1.2345)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_idle_workers_fall_asleep():
    opdock.load(MODEL, backend="cpu", threads=3).run({"x": X})
    seats = (threads.WORKERS.address + threads.SEATS + n * threads.SEAT_BYTES for n in range(1, threads.WORKERS.size))
    flags, deadline = [ctypes.c_int64.from_address(seat + threads.ASLEEP) for seat in seats], time.monotonic() + 120
    while not all(flag.value for flag in flags):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs affinity masks")
def test_the_default_respects_affinity():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from opdock_cpu.native.machine import default_threads; print(default_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"1"
