"""Each failure is an `opdock.Error` that says what to do, and none hangs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import opdock
from opdock_opencl import program

from .programs import model, noise, python

LOOKUP = model("(int64[n] ids) => (float[n, 8] y) { [lookup] y = Gather(table, ids) }", table=noise(5, 8))
CHAIN = model("(float[n, 64] x) => (float[n, 64] y) { a = Softmax(x) b = Softmax(a) c = Softmax(b) y = Add(a, c) }")
TRY_TO_USE = """
import opdock
try:
    opdock.tensor([1.0], backend="opencl")
except opdock.Error as error:
    print(error)
print([backend.problem for backend in opdock.backends() if backend.name == "opencl"])
"""
FORK = """
import gc, os, sys, numpy as np, opdock
from programs import model
negate = model("(float[3] x) => (float[3] y) { y = Neg(x) }")
feeds = {"x": np.ones(3, np.float32)}
if not os.fork():
    print("before", opdock.load(negate, backend="opencl").run(feeds)["y"][0], flush=True)
    sys.exit()
os.wait()
loaded, x = opdock.load(negate, backend="opencl"), opdock.tensor(feeds["x"], backend="opencl")
loaded.run(feeds)
if not os.fork():
    for use in (lambda: loaded.run(feeds), x.numpy, lambda: -x, lambda: opdock.load(negate, backend="opencl")):
        try:
            use()
        except opdock.Error as error:
            print(error, flush=True)
    del loaded, x
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
print("parent", loaded.run(feeds)["y"][0])
"""
FILL_MEMORY = """
import opdock, opdock_opencl.backend
handle = opdock_opencl.backend.OpenClBackend("opencl", None).device.handle
for nbytes in (handle.max_mem_alloc_size // 4, handle.max_mem_alloc_size):
    held = []
    try:
        for _ in range(handle.global_mem_size // nbytes + 1):
            held.append(opdock.empty(opdock.TensorSpec("uint8", [nbytes]), backend="opencl"))
    except opdock.Error as error:
        print(error if len(held) > 2 else "what was released is still counted")
"""


def test_no_driver(tmp_path):
    output, _ = python("-c", TRY_TO_USE, OCL_ICD_VENDORS=tmp_path)
    assert output.count("no OpenCL driver with a device was found. Install") == 2


def test_no_pyopencl():
    output, _ = python("-c", f"import sys; sys.modules['pyopencl'] = None{TRY_TO_USE}")
    assert output.count('pip install ".[opencl]"') == 2


def test_a_driver_that_cannot_compile():
    output, _ = python("-c", TRY_TO_USE, PYOPENCL_BUILD_OPTIONS="-Dglobal=broken")
    assert output.count("cannot compile. Install") == 2


def test_use_after_fork():
    output, _ = python("-c", FORK)
    assert output.count('get_context("spawn")') == 4
    assert "before -1.0" in output
    assert "parent -1.0" in output


@pytest.mark.parametrize("number", ["99", "-1", "gpu"])
def test_no_such_device(number):
    with pytest.raises(opdock.BackendError, match="there are: opencl:0"):
        opdock.load(LOOKUP, backend=f"opencl:{number}")


def test_a_device_without_float64(device, monkeypatch):
    monkeypatch.setattr(device, "has_float64", False)
    negate = model("(double[3] x) => (double[3] y) { y = Neg(x) }")
    with pytest.raises(opdock.UnsupportedError, match=r'has no float64.*backend="opencl,cpu"'):
        opdock.load(negate, backend="opencl")


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_harms_no_other_run(index):
    lookup = opdock.load(LOOKUP, backend="opencl")

    def run(number):
        if number % 2:
            with pytest.raises(opdock.InputError, match=f"'lookup'.*index {index} is out of range .* size 5"):
                lookup.run({"ids": np.array([0, index, 1])})
        else:
            np.testing.assert_array_equal(lookup.run({"ids": np.array([4, -5, 1])})["y"], noise(5, 8)[[4, 0, 1]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(40)))


def test_a_tensor_larger_than_any_buffer(device):
    with pytest.raises(opdock.BackendError, match=r"out of memory.*smaller batch"):
        opdock.empty(opdock.TensorSpec(np.uint8, [device.largest_buffer + 1]), backend="opencl")


def test_more_tensors_than_the_device_holds():
    output, _ = python("-c", FILL_MEMORY, POCL_MEMORY_LIMIT=1)
    assert output.count("is out of memory") == 2
    assert output.count("smaller batch") == 2


def test_memory_that_runs_out_at_first_use(monkeypatch):
    def exhausted(*_):
        raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueue", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, ""))

    chain, feeds = opdock.load(CHAIN, backend="opencl"), {"x": noise(3, 64)}
    expected = chain.run(feeds)["y"]
    with monkeypatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", exhausted)
        with pytest.raises(opdock.BackendError, match=r"out of memory.*smaller batch"):
            chain.run(feeds)
    np.testing.assert_array_equal(chain.run(feeds)["y"], expected)


def test_an_arena_larger_than_any_buffer_comes_in_chunks(device, monkeypatch):
    feeds = {"x": noise(1000, 64)}
    expected = opdock.load(CHAIN, backend="opencl").run(feeds)["y"]
    monkeypatch.setattr(device, "largest_buffer", feeds["x"].nbytes * 3 // 2)
    np.testing.assert_array_equal(opdock.load(CHAIN, backend="opencl").run(feeds)["y"], expected)


def test_more_elements_than_kernels_can_index():
    spread = model(
        "(float[1] x) => (float[1] y) { wide = Expand(x, shape) y = ReduceSum(wide) }", shape=np.array([2**31])
    )
    with pytest.raises(opdock.UnsupportedError, match=f"up to {program.MAX_ELEMENTS:,} elements"):
        opdock.load(spread, backend="opencl").run({"x": noise(1)})
