import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opdock
from opdock import ops


def matrix():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1, 1::2], np.s_[1, 2, ...]], ids=str)
def test_both_directions_share_memory_with_numpy(index):
    array = matrix()
    x = opdock.from_dlpack(array[index])
    back = np.from_dlpack(x)
    assert np.shares_memory(back, array)
    x.write(-1)
    assert_array_equal(back, np.full_like(array[index], -1))


def test_the_producer_lives_as_long_as_the_tensor():
    array = matrix()
    alive, x = weakref.ref(array), opdock.from_dlpack(array)
    del array
    assert_array_equal(x, matrix())
    del x
    gc.collect()
    assert alive() is None


def test_read_only_is_honoured_both_ways():
    array = matrix()
    array.flags.writeable = False
    x = opdock.from_dlpack(array)
    assert x.readonly
    assert not np.from_dlpack(x).flags.writeable
    with pytest.raises(BufferError):
        x.__dlpack__()  # only a versioned capsule can say so


def test_capsules_have_the_version_asked_for_and_are_consumed_once():
    x = opdock.tensor(matrix())
    assert '"dltensor"' in repr(x.__dlpack__())
    capsule = x.__dlpack__(max_version=(1, 0))
    assert '"dltensor_versioned"' in repr(capsule)
    assert_array_equal(opdock.from_dlpack(capsule), matrix())
    with pytest.raises(opdock.InputError, match="consumed"):
        opdock.from_dlpack(capsule)


def test_bfloat16_passes_although_numpy_lacks_it():
    x = opdock.tensor(matrix(), ml_dtypes.bfloat16)
    y = opdock.from_dlpack(x[:, ::2])
    x.write(1.5)
    assert (y.dtype, y.numpy().tolist()) == (x.dtype, [[1.5, 1.5]] * 3)


def test_copies_are_made_on_request_or_of_necessity(device):
    array, odd = matrix(), np.arange(9, dtype=np.uint8)[1:].view(np.int32)
    assert not np.shares_memory(opdock.from_dlpack(array, copy=True), array)
    assert_array_equal(opdock.from_dlpack(odd), odd)
    remote = opdock.from_dlpack(array, device)
    assert_array_equal(np.from_dlpack(remote, device="cpu"), array)
    assert_array_equal(opdock.from_dlpack(remote), array)
    for share in (
        lambda: opdock.from_dlpack(odd, copy=False),
        lambda: opdock.from_dlpack(remote, copy=False),
        lambda: np.from_dlpack(remote),
        lambda: np.asarray(remote, copy=False),
    ):
        with pytest.raises(opdock.InputError):
            share()


def test_exporting_waits_for_the_stream():
    stream, x = opdock.Stream("cpu"), opdock.tensor(matrix())
    for _ in range(20):
        x = ops.add(x, 1, stream=stream)
    assert_array_equal(np.from_dlpack(x), matrix() + 20)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "int64", "uint8"])
def test_both_directions_share_memory_with_pytorch(name):
    torch = pytest.importorskip("torch")
    theirs = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    x = opdock.from_dlpack(theirs.T[1:])
    assert (x.dtype, x.strides) == (name, (1, 4))
    x += 1
    assert theirs.tolist() == (matrix() + np.array([0, 1, 1, 1])).tolist()
    back = torch.from_dlpack(x)
    assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs.T[1:].data_ptr())
