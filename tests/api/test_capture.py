import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdock
from opdock import Pack, ops

A = np.linspace(-2, 2, 16, dtype=np.float32).reshape(4, 4)


@pytest.fixture
def stream(backend):
    return opdock.Stream(backend)


@pytest.fixture
def x(backend):
    return opdock.tensor(A, backend=backend, name="x")


def test_a_chain_becomes_one_step(device):
    stream, x = opdock.Stream(device), opdock.tensor(A, backend=device)
    with stream.capture() as chain:
        y = ops.tanh(ops.relu(ops.mul(x, 2, stream=stream) + 1) - x)
    assert len(device.compiled[-1].steps) == 1
    with pytest.raises(opdock.InputError, match="until that is replayed"):
        y.numpy()
    for values in (A, -A):
        x.write(values)
        chain.replay(stream)
        assert_allclose(y, np.tanh(np.maximum(values * 2 + 1, 0) - values), atol=1e-6)


def test_what_is_kept_is_an_output_and_the_plan_takes_other_tensors(backend, stream, x):
    with stream.capture() as captured:
        kept = -x
        last = kept * 2 + 1
    assert captured.executor.slots == ("x", "output0", "output1")
    first, second = (opdock.empty(x.spec, backend=backend) for _ in range(2))
    captured.executor.run(Pack({"x": x.T}, {"output0": first, "output1": second}))
    captured.replay()
    for result, expected in [(kept, -A), (last, 1 - 2 * A), (first, -A.T), (second, 1 - 2 * A.T)]:
        assert_allclose(result, expected, atol=1e-6)


def test_updates_in_place_accumulate(stream, x):
    with stream.capture() as step:
        x += 1
        x *= 2
    assert_array_equal(x, A)
    step.replay(stream)
    step.replay(stream)
    assert_allclose(x, 4 * A + 6, atol=1e-5)


def test_views_of_results_and_executors_join_the_plan(backend, stream, x):
    product, y = opdock.plan("MatMul", x, constants={"B": A}, backend=backend), opdock.empty(x.spec, backend=backend)
    with stream.capture() as captured:
        product.run(Pack({"A": x}, {"Y": y}), stream)
        z = y.T[::-1, 1] + y[2]
    captured.replay()
    assert_allclose(y, A @ A, atol=1e-5)
    assert_allclose(z, (A @ A).T[::-1, 1] + (A @ A)[2], atol=1e-5)


def test_a_wrapped_output_is_written_though_its_tensor_is_dropped():
    array, stream = np.zeros_like(A), opdock.Stream("cpu")
    with stream.capture() as captured:
        ops.neg(opdock.tensor(A), out=opdock.wrap(array))
    captured.replay()
    assert_array_equal(array, -A)


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (lambda stream, x: stream.synchronize(), "capturing"),
        (lambda stream, x: stream.record(), "capturing"),
        (lambda stream, x: stream.callback(print), "capturing"),
        (lambda stream, x: None, "no output"),
        (lambda stream, x: ops.neg(x, out=x)[0].write(0), "would run now"),
        (lambda stream, x: ops.neg(x, out=x).numpy(), "until that is replayed"),
        (lambda stream, x: ops.neg(x[1], out=ops.neg(x)[0]), "partly overwrites"),
        (lambda stream, x: (ops.neg(x[1], out=x[0]), -x), "not within one"),
    ],
)
def test_what_cannot_be_captured_is_refused_and_the_stream_recovers(stream, x, misuse, reason):
    with pytest.raises(opdock.Error, match=reason), stream.capture() as captured:
        misuse(stream, x)
    with pytest.raises(opdock.InputError, match="unfinished"):
        captured.replay()
    assert_array_equal(ops.neg(x, stream=stream), -A)
