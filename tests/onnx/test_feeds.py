"""What a model takes as an input."""

import ml_dtypes
import numpy as np
import pytest

import opdock

from .nets import F32, Net, assert_same, ints

GRID = ints([1, 2], [3, 4])


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def doubled(dtype, given, shape=("rows", 2)):
    net = Net()
    x = net.formal(dtype, shape, "x")
    (result,) = opdock.load(net.model(net.Concat(x, x, axis=0))).run({x: given}).values()
    return result


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("dtype", [np.int64, F32])
@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: array.astype(np.int16),
        lambda array: array.tolist(),
        tuple,
        np.ma.masked_array,
        memoryview,
        unaligned,
        OnlyDLPack,
        opdock.tensor,
    ],
)
def test_ordinary_inputs(dtype, disguise):
    assert_same(doubled(dtype, disguise(GRID.astype(dtype))), np.tile(GRID, (2, 1)).astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "given"),
    [(np.int64, np.int32(GRID)), (np.int32, GRID), (bool, GRID % 2), (F32, [[0.1, np.nan]]), (np.uint8, [[0, 255]])],
)
def test_conversions_that_lose_nothing(dtype, given):
    assert_same(doubled(dtype, given), np.tile(np.array(given, dtype), (2, 1)))


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        (F32, GRID / 3),
        (F32, GRID * 1.0),
        (F32, [[1e300, 0.0]]),
        (F32, [[2**24 + 1, 0]]),
        (np.float64, GRID + 2**53),
        (np.int64, F32(GRID)),
        (np.int64, [[1.5, 2]]),
        (np.int64, np.uint64([[2**63, 0]])),
        (np.int32, GRID << 31),
        (np.uint64, -GRID),
        (bool, GRID),
    ],
)
def test_conversions_that_would_lose_information(dtype, given):
    with pytest.raises(opdock.InputError, match=rf"'x' must be {np.dtype(dtype)}.*\.astype\(np\.{np.dtype(dtype)}\)"):
        doubled(dtype, given)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (F32([1, 2]), r"shape \[rows, 2\], not \[2\]"),
        (F32([[1, 2, 3]]), r"shape \[rows, 2\], not \[1, 3\]"),
        ([[1.0, 2.0], [3.0]], "rows differ in length"),
        (None, "it is NoneType"),
        ("text", "it is <U4"),
        (GRID * 1j, "it is complex128"),
        (np.ma.masked_equal(F32(GRID), 1), "masked"),
    ],
)
def test_inputs_that_do_not_fit(given, cause):
    with pytest.raises(opdock.InputError, match=f"'x'.*{cause}"):
        doubled(F32, given)


def test_bfloat16_by_dlpack():
    array = GRID.astype(ml_dtypes.bfloat16)
    assert_same(doubled(array.dtype, OnlyDLPack(opdock.tensor(array))), np.tile(array, (2, 1)))


def test_a_tensor_on_a_device():
    assert_same(doubled(F32, opdock.tensor(F32(GRID), backend="emulated_npu")), np.tile(F32(GRID), (2, 1)))


def test_missing_and_unknown_inputs():
    net = Net()
    model = opdock.load(net.model(net.Add(net.formal(F32, [], "a"), net.formal(F32, [], "b"))))
    assert_same(list(model.run({"a": 1, "b": F32(2)}).values()), [np.array(3, F32)])
    with pytest.raises(opdock.InputError, match=r"'b'.*missing"):
        model.run({"a": 1})
    with pytest.raises(opdock.InputError, match="no input 'c'"):
        model.run({"a": 1, "b": 2, "c": 3})
