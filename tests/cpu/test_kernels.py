"""Sizes beyond conformance's: several tasks, panels and blocks, on several numbers of threads."""

import ctypes
import mmap

import numpy as np
import pytest

import opdock
from spelled import check, error, expected, kernels, noise, spell

MODES = [pytest.param("exact", 2e-6, id="exact"), pytest.param("fast", 2e-3, id="fast")]


@pytest.fixture(params=[1, 2, 5], ids=["alone", "two", "five"])
def threads(request):
    return request.param


@pytest.mark.parametrize(("precision", "bound"), MODES)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1700, 333), (97, 801, 130), (700, 33, 75), (290, 900, 200), (13, 64, 1000)]
)
def test_matmul_with_bias_and_residual(rows, depth, columns, precision, bound, threads):
    inputs = {"x": noise(rows, depth), "r": noise(rows, columns)}
    body = "p = MatMul(x, w) q = Add(p, b) s = Add(q, r) y = Relu(s)"
    model = spell(body, inputs, {"w": noise(depth, columns), "b": noise(columns)})
    check(model, inputs, bound, precision=precision, threads=threads)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("left", "right"), [((3, 70, 300), (300, 77)), ((2, 1, 9, 140), (3, 140, 200)), ((300, 500), (500, 1))]
)
def test_matmul_of_two_inputs(left, right, transposed, threads):
    order = [*range(len(right) - 2), len(right) - 1, len(right) - 2] if transposed else list(range(len(right)))
    inputs = {"a": noise(*left), "b": noise(*np.take(right, order))}
    check(spell(f"t = Transpose<perm={order}>(b) y = MatMul(a, t)", inputs), inputs, threads=threads)


CONVOLUTIONS = {
    "winograd": ((2, 33, 19, 22), (70, 33, 3, 3), "pads=[1,1,1,1]"),
    "winograd-wide": ((1, 140, 7, 7), (200, 140, 3, 3), "pads=[1,0,1,2]"),
    "stem": ((2, 3, 61, 50), (40, 3, 7, 7), "pads=[3,3,3,3], strides=[2,2]"),
    "deep-taps": ((1, 300, 9, 9), (20, 300, 3, 3), "strides=[2,2], pads=[1,1,1,1]"),
    "pixelwise-strided": ((2, 65, 15, 15), (130, 65, 1, 1), "strides=[2,2], pads=[1,0,0,1]"),
    "grouped-dilated": ((1, 48, 20, 20), (36, 16, 3, 3), "group=3, dilations=[2,2]"),
    "depthwise": ((2, 70, 17, 30), (70, 1, 3, 3), "group=70, pads=[1,1,1,1]"),
    "depthwise-strided": ((1, 40, 33, 33), (40, 1, 5, 5), "group=40, strides=[2,2], pads=[2,2,2,2]"),
    "depthwise-long": ((1, 24, 300), (24, 1, 15), "group=24, dilations=[2], pads=[14,14]"),
    "audio": ((1, 31, 900), (64, 31, 5), "strides=[3]"),
    "volume": ((1, 9, 7, 8, 9), (20, 9, 3, 2, 3), "pads=[1,0,1,1,0,1]"),
}


@pytest.mark.parametrize(("precision", "bound"), MODES)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, channels_last, precision, bound, threads):
    shape, weights, attributes = CONVOLUTIONS[name]
    order = [0, len(shape) - 1, *range(1, len(shape) - 1)] if channels_last else list(range(len(shape)))
    inputs = {"x": noise(*np.take(shape, np.argsort(order)))}
    body = f"t = Transpose<perm={order}>(x) c = Conv<{attributes}>(t, w, b) y = Relu(c)"
    model = spell(body, inputs, {"w": noise(*weights), "b": noise(weights[0])})
    check(model, inputs, bound, precision=precision, threads=threads)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_sums_are_exact_at_the_extremes(types, constant, threads):
    """The instruction that AVX2 has for bytes would saturate here."""
    a, b = (
        np.full(shape, np.iinfo(kind).max, kind) for shape, kind in zip([(50, 3301), (3301, 70)], types, strict=True)
    )
    a[::2], b[:, ::3] = noise(25, 3301, dtype=a.dtype), np.iinfo(b.dtype).min
    zeros = {"az": noise(dtype=a.dtype), "bz": noise(70, dtype=b.dtype)}
    inputs = {"a": a} if constant else {"a": a, "b": b, **zeros}
    model = spell("y = MatMulInteger(a, b, az, bz)", inputs, {"b": b, **zeros} if constant else {})
    result = opdock.load(model, backend="cpu", threads=threads).run(inputs)["y"]
    np.testing.assert_array_equal(result, (a.astype(int) - zeros["az"]) @ (b.astype(int) - zeros["bz"]))


ATTENTION = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) c = Mul(s, scale) m = Add(c, mask) p = Softmax(m) y = MatMul(p, v)"  # noqa: E501


@pytest.mark.parametrize(("precision", "bound"), MODES)
@pytest.mark.parametrize("mask", ["padding", "causal", "leading-infinity"])
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"), [(197, 301, 64, 50), (100, 133, 48, 200), (1, 400, 7, 9)]
)
def test_attention(queries, keys, depth, width, mask, precision, bound, threads):
    hidden = {
        "padding": np.where(np.arange(keys) > [[[[20]]], [[[keys]]]], np.finfo(np.float32).min, 0),
        "causal": np.triu(np.full((queries, keys), -np.inf), 1),
        "leading-infinity": np.where(np.arange(keys) < keys - 5, -np.inf, 0),
    }[mask]
    inputs = {"q": noise(2, 3, queries, depth), "k": noise(2, 3, keys, depth), "v": noise(2, 3, keys, width)}
    inputs["mask"] = hidden.astype(np.float32)
    model = spell(ATTENTION, inputs, {"scale": np.float32(depth**-0.5)})
    assert "Attention" in kernels(check(model, inputs, bound, precision=precision, threads=threads))[-1]


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 0, 1), (2, 1, 0)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(131, 3, 259), (70, 90, 3)])
def test_transpose(shape, dtype, order, threads):
    inputs = {"x": noise(*shape, dtype=dtype)}
    loaded = opdock.load(spell(f"y = Transpose<perm={list(order)}>(x)", inputs), backend="cpu", threads=threads)
    np.testing.assert_array_equal(loaded.run(inputs)["y"], inputs["x"].transpose(order))


@pytest.mark.parametrize("axes", [[0], [2], [0, 2], [0, 1, 2]])
def test_long_reductions(axes, threads):
    inputs = {"x": noise(1100, 9, 37) + 1}
    loaded = opdock.load(spell("y = ReduceSum(x, axes)", inputs, {"axes": axes}), backend="cpu", threads=threads)
    assert error(loaded.run(inputs)["y"], inputs["x"].sum(tuple(axes), np.float64, keepdims=True)) < 1e-6


@pytest.mark.parametrize(("precision", "bound"), MODES)
def test_one_plan_serves_every_image_size(precision, bound, threads):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w1)  b = Relu(a)  c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(b)
        d = Concat<axis=1>(b, c)  e = Conv<pads=[1,1,1,1]>(d, w2)  f = Add(e, b)
        y = Conv<auto_pad="SAME_UPPER", strides=[2,2], group=32>(f, w3)
    """
    weights = {"w1": noise(32, 3, 3, 3), "w2": noise(32, 64, 3, 3), "w3": noise(32, 1, 2, 2)}
    model = spell(body, {"x": noise(1, 3, 8, 8)}, weights, shapes={"x": ["batch", 3, "height", "width"]})
    loaded = opdock.load(model, backend="cpu", precision=precision, threads=threads)
    for shape in [(1, 3, 2, 2), (2, 3, 31, 48), (1, 3, 64, 5), (3, 3, 10, 11)]:
        inputs = {"x": noise(*shape)}
        assert error(loaded.run(inputs)["y"], expected(model, inputs)[0]) <= bound
    assert len(loaded.runner.plans) == 1


def test_a_bad_index_in_any_task_names_its_node(threads):
    inputs = {"ids": np.zeros(5000, np.int64)}
    model = spell("[lookup] y = Gather(table, ids)", inputs, {"table": noise(10, 64)})
    loaded = opdock.load(model, backend="cpu", threads=threads)
    with pytest.raises(opdock.InputError, match=r"'lookup'.*index -11 is out of range"):
        loaded.run({"ids": np.r_[np.zeros(4999, np.int64), -11]})
    np.testing.assert_array_equal(loaded.run(inputs)["y"], expected(model, inputs)[0])


def at_the_end_of_memory(array):
    """A copy whose next byte cannot be touched."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    placed = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


@pytest.mark.parametrize(
    ("body", "shape", "constants"),
    [
        ("y = MatMulInteger(x, w)", (5, 7), {"w": noise(7, 9, dtype=np.int8)}),
        ("y = BitwiseNot(x) z = MatMulInteger(y, w)", (5, 7), {"w": noise(7, 9, dtype=np.int8)}),
        ("y = Cast<to=1>(x) z = MatMul(w, y)", (7, 19), {"w": noise(3, 7)}),
        ("y = Cast<to=1>(x) z = Transpose(y)", (19, 21), {}),
        ("y = Cast<to=1>(x) z = MaxPool<kernel_shape=[3,3], strides=[2,2]>(y)", (1, 2, 17, 37), {}),
        ("y = Cast<to=1>(x) z = Softmax(y)", (3, 37), {}),
    ],
)
def test_nothing_is_read_past_a_callers_buffer(body, shape, constants):
    inputs = {"x": noise(*shape, dtype=np.uint8)}
    model = spell(body, inputs, constants, "y, z" if "z =" in body else "y")
    references = expected(model, inputs)
    results = [at_the_end_of_memory(np.zeros_like(reference)) for reference in references]
    opdock.load(model, backend="cpu").bind([at_the_end_of_memory(inputs["x"])], results).run()
    assert max(map(error, results, references)) < 1e-6


def test_an_integer_product_of_symbolic_depth():
    def example(rows, depth, columns):
        shapes = {"a": (rows, depth), "b": (depth, columns), "az": (), "bz": ()}
        return {name: noise(*shape, dtype=np.uint8) for name, shape in shapes.items()}

    model = spell("y = MatMulInteger(a, b, az, bz)", example(1, 1, 1), shapes={"a": ["m", "k"], "b": ["k", "n"]})
    loaded = opdock.load(model, backend="cpu")
    for sizes in [(3, 1, 2), (40, 130, 70), (7, 64, 1)]:
        a, b, a_zero, b_zero = (inputs := example(*sizes)).values()
        np.testing.assert_array_equal(loaded.run(inputs)["y"], (a.astype(int) - a_zero) @ (b.astype(int) - b_zero))


def test_one_weight_under_two_zero_points():
    inputs = {"x": noise(1, 4, 5, 5, dtype=np.uint8)}
    constants = {"w": noise(3, 4, 1, 1, dtype=np.uint8), "none": np.uint8(0), "low": np.uint8(3), "high": np.uint8(200)}
    model = spell("y = ConvInteger(x, w, none, low) z = ConvInteger(x, w, none, high)", inputs, constants, "y, z")
    check(model, inputs, bound=0)
