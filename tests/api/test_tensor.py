import copy
import ctypes
import gc
import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdock
from opdock import Quantization, TensorSpec, ops
from opdock.ir.dtypes import STANDARD

CUBE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
INDICES = [1, -1, np.s_[1:], np.s_[:, ::2], np.s_[::-1, 1, 4:0:-2], np.s_[..., None, 2], np.s_[2, 3, 4], np.s_[5:], ()]


def test_a_tensor_describes_itself(backend):
    x = opdock.tensor(CUBE, backend=backend, name="x")
    assert (x.name, x.dtype, x.shape, x.size, x.nbytes, x.strides) == ("x", "float32", (3, 4, 5), 60, 240, (20, 5, 1))
    assert x.spec == TensorSpec(np.float32, (3, 4, 5))
    assert (x.spec.size, x.spec.nbytes, x.storage.format, x.storage.shape) == (60, 240, "ND", (3, 4, 5))


@pytest.mark.parametrize("dtype", sorted(STANDARD, key=str))
def test_every_dtype_makes_the_round_trip(backend, dtype):
    array = CUBE.astype(dtype)
    result = opdock.tensor(array, backend=backend)[:, ::-1].numpy()
    assert result.dtype == dtype
    assert result.tobytes() == array[:, ::-1].tobytes()


def test_tensor_and_numpy_both_copy(backend):
    array = CUBE.copy()
    x = opdock.tensor(array, backend=backend)
    array[:] = 0
    x.numpy()[:] = 0
    assert_array_equal(x, CUBE)


def test_python_data_gets_default_types():
    assert [opdock.tensor(data).dtype for data in ([1.5], 2, [True], [np.float64(1)])] == ["f4", "i8", "?", "f8"]
    assert opdock.tensor(CUBE.astype(">f4")).dtype == np.float32
    assert opdock.zeros((2, 3)).spec == TensorSpec(np.float32, (2, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: opdock.tensor(["a"]),
        lambda: opdock.tensor([1j]),
        lambda: opdock.tensor([[1], [1, 2]]),
        lambda: opdock.tensor([300], np.uint8),
        lambda: opdock.tensor([0.5], np.int32),
        lambda: opdock.tensor([1e300]),
        lambda: opdock.tensor(np.ma.array([1, 2], mask=[0, 1])),
        lambda: opdock.tensor([1], backend=3),
        lambda: opdock.tensor([1], quantization=0.5),
        lambda: TensorSpec((2, 3), np.float32),
        lambda: opdock.empty((-1,)),
        lambda: opdock.empty((2.5,)),
        lambda: opdock.empty((1 << 30, 1 << 30)),
        lambda: opdock.empty((1,), "no such type"),
        lambda: opdock.empty(TensorSpec(np.float32, ("batch", 2))),
        lambda: opdock.empty((2, 2), format="NHWC"),
        lambda: opdock.empty((2, 2), format="zigzag"),
    ],
)
def test_what_cannot_be_a_tensor_is_refused(make):
    with pytest.raises(opdock.InputError):
        make()


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_slices_are_views_that_read_write_and_compute(backend, index):
    x, expected = opdock.tensor(CUBE, backend=backend), CUBE.copy()
    assert x[index].storage is x.storage
    assert_array_equal(x[index].numpy(), CUBE[index], strict=True)
    assert_array_equal((-x[index]).numpy(), -CUBE[index], strict=True)
    x[index] = 7
    x[index] += x[index]
    expected[index] = 14
    assert_array_equal(x, expected)


@pytest.mark.parametrize("index", [3, (0, 0, 0, 0), [0, 1], True, np.s_[::0], 1.0, (..., ...)], ids=str)
def test_other_indices_are_refused(index):
    with pytest.raises(opdock.InputError, match="index"):
        opdock.tensor(CUBE)[index]


def test_any_strides_and_offset_make_a_view(backend):
    x = opdock.tensor(np.arange(10, dtype=np.int32), backend=backend)
    windows = x.view((3, 2), (2, -1), 4)
    assert (windows.strides, windows.offset, windows.is_contiguous) == ((2, -1), 4, False)
    assert ops.copy(windows).numpy().tolist() == [[4, 3], [6, 5], [8, 7]]
    assert x[2:].view((2, 4)).T.numpy().tolist() == [[2, 6], [3, 7], [4, 8], [5, 9]]


@pytest.mark.parametrize("view", [((11,), (1,), 0), ((2,), (1,), 9), ((3,), (-1,), 1), ((2, 2), (9, 1), 0)])
def test_a_view_beyond_its_storage_is_refused(backend, view):
    with pytest.raises(opdock.InputError, match="beyond its storage"):
        opdock.zeros(10, backend=backend).view(*view)


def blocked(x, axis, block):
    padded = np.pad(x, [(0, -size % block if n == axis else 0) for n, size in enumerate(x.shape)])
    return padded.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])


IMAGE = np.random.default_rng(0).integers(1, 99, (17, 20, 2, 3)).astype(np.float16)
STORED = {
    "NCHW": IMAGE,
    "NHWC": IMAGE.transpose(0, 2, 3, 1),
    "NC1HWC0": blocked(IMAGE, 1, 16).transpose(0, 1, 3, 4, 2),
    "FRACTAL_Z": blocked(blocked(IMAGE, 1, 16), 0, 16).transpose(2, 4, 5, 0, 1, 3).reshape(12, 2, 16, 16),
    "FRACTAL_NZ": blocked(blocked(IMAGE, 3, 16), 2, 16).transpose(0, 1, 4, 2, 3, 5),
}


@pytest.mark.parametrize("name", STORED)
def test_storage_has_a_format_and_dimensions_of_its_own(backend, name):
    x = opdock.tensor(IMAGE, backend=backend, format=name)
    assert (x.shape, x.storage.format, x.storage.shape) == (IMAGE.shape, name, STORED[name].shape)
    assert_array_equal(x.view(x.storage.shape, offset=0), STORED[name])
    assert_array_equal(x.to(format="ND"), IMAGE)
    assert_array_equal(ops.neg(x, out=opdock.empty(x.spec, backend=backend, format=name)), -IMAGE)


def test_to_moves_only_when_it_must(device):
    x = opdock.tensor(CUBE, name="x", quantization=Quantization(0.5))
    assert x.to("cpu") is x
    moved = x[:, 1].to(device)
    assert (moved.backend, moved.quantization) == ("cpu:remote", x.quantization)
    assert_array_equal(moved.to("cpu"), CUBE[:, 1])


def test_copies_and_pickles():
    x = opdock.tensor(CUBE, name="x")
    shallow, deep, restored = copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))
    x.write(0)
    assert not shallow.numpy().any()
    assert_array_equal(deep, CUBE)
    assert (restored.name, restored.numpy().tolist()) == ("x", CUBE.tolist())


def test_per_axis_quantisation_follows_views():
    x = opdock.tensor(CUBE, np.int8, quantization=Quantization([1, 2, 3, 4], [0, 1, 2, 3], axis=1))
    real = (CUBE - np.arange(4)[:, None]) * np.arange(1, 5)[:, None]
    assert x[0, ::-2].quantization == Quantization((4, 2), (3, 1), axis=0)
    assert x[:, 2].quantization == Quantization(3, 2)
    assert_array_equal(ops.dequantize_linear(x[1:, 1:].T), real[1:, 1:].T)


@pytest.mark.parametrize("fields", [(0.0,), (np.nan,), ([1, 2],), ([1, 2], 0, 1), (1, 0.5), (1, 0, 3), (1, 200)])
def test_quantisation_must_fit(fields):
    with pytest.raises(opdock.InputError, match="quantisation"):
        opdock.tensor(CUBE, np.int8, quantization=Quantization(*fields))


def test_wrapping_shares_the_callers_memory():
    array, raw = CUBE.copy(), bytearray(8)
    x = opdock.wrap(array[::-1, :, ::2])
    x += 1
    assert_array_equal(array[:, :, ::2], CUBE[:, :, ::2] + 1)
    assert_array_equal(array[:, :, 1::2], CUBE[:, :, 1::2])
    assert np.shares_memory(np.asarray(x), array)
    opdock.wrap(raw, TensorSpec(np.uint16, (4,))).write(0x0101)
    assert raw == bytes([1] * 8)


def test_memory_that_cannot_be_shared_is_refused(device):
    odd = np.zeros(9, np.uint8)[1:].view(np.float32)
    for arguments in ([odd], [[1, 2]], [CUBE.astype(">f4")], [bytes(3), TensorSpec(np.int32, (1,))], [0, CUBE], [64]):
        with pytest.raises(opdock.InputError):
            opdock.wrap(*arguments)
    with pytest.raises(opdock.InputError, match="cannot use host memory"):
        opdock.wrap(CUBE, backend=device)


def test_read_only_memory_stays_unwritten():
    x = opdock.wrap(bytes(8), TensorSpec(np.float32, (2,)))
    assert x[1:].readonly
    assert not np.asarray(x).flags.writeable
    for write in (lambda: x.write(1), lambda: ops.exp(x, out=x)):
        with pytest.raises(opdock.InputError, match="read-only"):
            write()


def test_the_deleter_runs_once_after_the_last_view():
    memory, freed = (ctypes.c_float * 4)(1, 2, 3, 4), []
    x = opdock.wrap(ctypes.addressof(memory), TensorSpec(np.float32, (4,)), deleter=lambda: freed.append(1))
    view, exported = x[1:], np.from_dlpack(x[2:])
    del x
    assert (view.numpy().tolist(), freed) == ([2, 3, 4], [])
    del view
    assert (exported.tolist(), freed) == ([3, 4], [])
    del exported
    gc.collect()
    assert freed == [1]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_python_operators_mean_what_they_do_in_numpy(name, dtype):
    function, a, b = getattr(operator, name), np.array([-7, 7, 2, -6, 0], dtype), np.array([2, -2, 2, -4, 3], dtype)
    x, y = opdock.tensor(a), opdock.tensor(b)
    for result, expected in [(function(x, y), function(a, b)), (function(3, y), function(3, b))]:
        assert_array_equal(result.numpy(), expected, strict=True)
    assert_array_equal(function(a, y).numpy(), function(a, b), strict=True)


def test_the_other_python_operators(backend):
    a = CUBE[0, :, :4]
    x = opdock.tensor(a, backend=backend)
    assert_allclose(abs(-x) ** 2 + x @ x.T + 2 ** (x / 8), a**2 + a @ a.T + 2 ** (a / 8), rtol=1e-5)
    assert_array_equal(~(x < 3) & (x < 9) | (x > 15) ^ True, ~(a < 3) & (a < 9) | (a > 15) ^ True)
    assert (float(x[0, 1]), int(x[1, 0]), bool(x[0, 0]), len(x), len(list(x))) == (1.0, 5, False, 4, 4)
    assert x not in [None, "x"]
    with pytest.raises(opdock.InputError, match="16 elements"):
        bool(x)


def test_numbers_take_the_tensors_type_but_never_lose_their_value():
    halves, integers = opdock.tensor([1], ml_dtypes.bfloat16), opdock.tensor([1], np.uint8)
    assert (halves * 0.1).dtype == halves.dtype
    assert [np.signbit((halves * zero).item()) for zero in (0.0, -0.0)] == [False, True]
    for number in (0.5, 256, -1):
        with pytest.raises(opdock.InputError, match="does not fit uint8"):
            integers * number
