"""Each function against ONNX Runtime's operator of the same meaning, or against plain Python where ONNX has none."""

import inspect

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdock
from opdock import Quantization, ops
from opdock.ir.dtypes import FLOATS, INTEGERS, NUMBERS
from opdock.plugin import HostCall

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _native_kernels_only(monkeypatch):
    monkeypatch.setattr(HostCall, "__call__", lambda call, _: pytest.fail(f"{call.step.kernel.op} ran on NumPy"))


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def octets(*shape, dtype=np.uint8):
    return RNG.integers(0, 256, shape).astype(dtype)


def by_onnx_runtime(op, inputs, attributes, count):
    feeds = {f"in{n}": np.asarray(array) for n, array in enumerate(inputs) if array is not None}
    reads, outputs = [f"in{n}" * (x is not None) for n, x in enumerate(inputs)], [f"out{n}" for n in range(count)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, reads, outputs, **attributes)],
        op,
        [],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in feeds.items()],
    )
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})


def case(function, op, *inputs, onnx=None, **attributes):
    """Arrays become tensors. `onnx` has ONNX's attributes, where they are not the function's."""
    return pytest.param(function, op, inputs, attributes, attributes if onnx is None else onnx, id=op)


X, Y, ROW, IMAGE, VOLUME = floats(3, 37), floats(3, 37), floats(37), floats(2, 4, 9, 8), floats(1, 2, 5, 6, 4)
SCALE, ZERO, SIGNED_ZERO = np.float32(0.05), np.uint8(120), np.int8(0)
WINDOW = {"strides": [2, 1], "pads": [1, 0, 0, 1]}
CASES = [
    *(
        case(getattr(ops, op.lower()), op, X)
        for op in ["Abs", "Exp", "Floor", "Neg", "Round", "Sin", "Relu", "Sigmoid", "Tanh", "Softplus"]
    ),
    *(case(getattr(ops, op.lower()), op, abs(X)) for op in ("Log", "Sqrt")),
    *(
        case(getattr(ops, op.lower()), op, X, ROW)
        for op in ["Add", "Sub", "Mul", "Div", "Less", "Greater", "PRelu", "MatMul"]
    ),
    *(case(getattr(ops, op.lower()), op, X, ROW, Y) for op in ("Max", "Min")),
    case(ops.pow, "Pow", abs(X), Y),
    case(ops.equal, "Equal", X.round(), Y.round()),
    case(ops.less_or_equal, "LessOrEqual", X.round(), Y.round()),
    case(ops.greater_or_equal, "GreaterOrEqual", X.round(), Y.round()),
    case(ops.and_, "And", X > 0, ROW > 0),
    case(ops.or_, "Or", X > 0, ROW > 0),
    case(ops.not_, "Not", X > 0),
    case(ops.clip, "Clip", X, None, np.float32(0.5)),
    case(ops.leaky_relu, "LeakyRelu", X, alpha=0.3),
    case(ops.elu, "Elu", X, alpha=0.7),
    case(ops.hard_swish, "HardSwish", 3 * X),
    case(ops.gelu, "Gelu", X),
    case(ops.gelu, "Gelu", X, approximate="tanh"),
    case(ops.softmax, "Softmax", IMAGE, axis=1),
    case(ops.log_softmax, "LogSoftmax", X),
    case(ops.gemm, "Gemm", X, Y, ROW, alpha=0.5, beta=2.0, trans_a=True, onnx={"alpha": 0.5, "beta": 2.0, "transA": 1}),
    case(ops.gemm, "Gemm", X, Y, trans_b=True, onnx={"transB": 1}),
    case(ops.matmul_integer, "MatMulInteger", octets(5, 33), octets(33, 7), ZERO, np.uint8(3)),
    case(ops.qlinear_matmul, "QLinearMatMul", octets(5, 9), SCALE, ZERO, octets(9, 7), SCALE, ZERO, 20 * SCALE, ZERO),
    case(ops.conv, "Conv", floats(2, 3, 20), floats(5, 3, 3), floats(5), dilations=[2]),
    case(ops.conv, "Conv", IMAGE, floats(6, 2, 3, 2), group=2, **WINDOW),
    case(ops.conv, "Conv", IMAGE, floats(4, 1, 3, 3), floats(4), group=4, auto_pad="SAME_UPPER"),
    case(ops.conv, "Conv", VOLUME, floats(3, 2, 2, 3, 2)),
    case(
        ops.qlinear_conv,
        "QLinearConv",
        *(octets(1, 3, 6, 6), SCALE, ZERO),
        *(octets(2, 3, 3, 3), np.float32([0.01, 0.02]), np.uint8([128, 128])),
        *(10 * SCALE, ZERO, np.int32([500, -500])),
        **WINDOW,
    ),
    case(ops.conv_transpose, "ConvTranspose", IMAGE, floats(4, 3, 3, 2), floats(3), output_padding=[1, 0], **WINDOW),
    case(ops.max_pool, "MaxPool", IMAGE, kernel_shape=[3, 2], ceil_mode=1, **WINDOW),
    case(ops.max_pool, "MaxPool", VOLUME, kernel_shape=[2, 2, 2], return_indices=True, onnx={"kernel_shape": [2] * 3}),
    case(ops.average_pool, "AveragePool", IMAGE, kernel_shape=[3, 2], count_include_pad=1, **WINDOW),
    case(ops.average_pool, "AveragePool", VOLUME, kernel_shape=[2, 3, 2]),
    case(ops.lp_pool, "LpPool", IMAGE, kernel_shape=[3, 2], p=3, **WINDOW),
    case(ops.lp_pool, "LpPool", VOLUME, kernel_shape=[2, 3, 2]),
    case(ops.max_unpool, "MaxUnpool", floats(1, 1, 1, 2), np.int64([[[[5, 2]]]]), kernel_shape=[2, 2], strides=[2, 2]),
    case(
        ops.lstm,
        "LSTM",
        *(floats(5, 2, 3), floats(2, 16, 3), floats(2, 16, 4), floats(2, 32), np.int32([5, 3]), None, floats(2, 2, 4)),
        hidden_size=4,
        direction="bidirectional",
    ),
    case(lambda *parts, axis: ops.concat(parts, axis), "Concat", X, Y[:, :5], axis=1),
    case(ops.slice, "Slice", IMAGE, [1, -1], [99, 0], [1, 3], [2, -3]),
    case(ops.transpose, "Transpose", IMAGE, perm=[2, 0, 3, 1]),
    case(ops.reshape, "Reshape", IMAGE, [0, -1, 6]),
    case(ops.flatten, "Flatten", IMAGE, axis=3),
    case(ops.copy, "Identity", X),
    case(ops.cast, "Cast", 9 * X, to=np.int16, onnx={"to": onnx.TensorProto.INT16}),
    case(
        lambda x, _, s, **kw: ops.resize(x, scales=np.asarray(s), **kw), "Resize", IMAGE, None, np.float32([1, 1, 2, 3])
    ),
    case(
        lambda x, _, __, s, **kw: ops.resize(x, sizes=s, **kw),
        "Resize",
        IMAGE,
        None,
        None,
        [2, 4, 5, 19],
        mode="linear",
    ),
    case(ops.quantize_linear, "QuantizeLinear", 4 * X, SCALE, SIGNED_ZERO),
    case(ops.dequantize_linear, "DequantizeLinear", octets(3, 4), np.float32([1, 2, 3]), octets(3), axis=0),
]


@pytest.mark.parametrize(("function", "op", "inputs", "attributes", "onnx_attributes"), CASES)
def test_against_onnx_runtime(function, op, inputs, attributes, onnx_attributes):
    results = function(*(opdock.tensor(x) if isinstance(x, np.ndarray) else x for x in inputs), **attributes)
    results = results if isinstance(results, tuple) else [results]
    for result, expected in zip(results, by_onnx_runtime(op, inputs, onnx_attributes, len(results)), strict=True):
        assert_allclose(result.numpy(), expected, rtol=1e-5, atol=1e-5, strict=True)


def test_the_operators_that_onnx_lacks():
    x, y = opdock.tensor(X), opdock.tensor(Y)
    assert_allclose(ops.rsqrt(abs(x)), abs(X) ** -0.5, rtol=1e-6)
    assert_allclose(ops.swish(x, alpha=2), X / (1 + np.exp(-2 * X)), rtol=1e-5)
    assert_array_equal(ops.squared_diff(x, y), (X - Y) ** 2)
    assert_array_equal(ops.not_equal(opdock.tensor([1, 2, np.nan]), opdock.tensor([1, 1, np.nan])), [0, 1, 1])
    result, total = ops.add_mul_add(x, y, ROW, 3, return_sum=True)
    assert_allclose(result, (X + Y) * ROW + 3, atol=1e-6)
    assert_array_equal(total, X + Y)


@pytest.mark.parametrize("other", [(5, 37, 2), (37, 2), (2,)])
def test_complex_mul(other):
    a, b = floats(5, 37, 2), floats(*other)
    assert_allclose(ops.complex_mul(a, b), (a.view(np.complex64) * b.view(np.complex64)).view(np.float32), atol=1e-6)
    with pytest.raises(opdock.InputError, match="size 2"):
        ops.complex_mul(a, b[..., :1])


@pytest.mark.parametrize("dtype", sorted(INTEGERS, key=str))
def test_saturating_mul_stops_at_the_limits(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    numbers = [n for n in (low, low + 1, low // 2, -3, -2, -1, 0, 1, 2, 3, high // 3, high // 2 + 1, high) if n >= low]
    row = np.array(numbers, dtype)
    result = ops.mul(row[:, None], row, saturate=True)
    assert result.numpy().tolist() == [[min(max(a * b, low), high) for b in numbers] for a in numbers]


def test_crop_stays_inside():
    assert_array_equal(ops.crop(IMAGE, [2, 1], [3, 4]), IMAGE[:, :, 2:5, 1:5])
    assert_array_equal(ops.crop(IMAGE, [1], [2], axes=[1]), IMAGE[:, 1:3])
    for offset in (-1, 6):
        with pytest.raises(opdock.InputError, match="do not lie within"):
            ops.crop(IMAGE, [offset], [3])


def test_fill_and_copy(backend):
    x = ops.fill((2, 3), 1.5, backend=backend)
    duplicate = ops.copy(x)
    ops.fill((2,), 7, out=x[:, 1])
    assert (x.dtype, x.numpy().tolist()) == (np.float32, [[1.5, 7, 1.5]] * 2)
    assert_array_equal(duplicate, np.full((2, 3), 1.5))
    assert ops.fill((), 2**64 - 1, np.uint64).item() == 2**64 - 1


@pytest.mark.parametrize("dtype", sorted(NUMBERS, key=str))
def test_every_dtype_computes(dtype):
    array = np.arange(1, 7).astype(dtype).reshape(2, 3)
    x = opdock.tensor(array)
    assert (x * x + 1).numpy().tolist() == [[2, 5, 10], [17, 26, 37]]
    assert (x @ x.T).numpy().tolist() == [[14, 32], [32, 77]]
    if dtype in FLOATS:
        assert_allclose(ops.sqrt(x * x).numpy().astype(float), array.astype(float), rtol=ml_dtypes.finfo(dtype).eps)


def test_empty_tensors_flow_through(backend):
    nothing, x = opdock.empty((0, 37), backend=backend), opdock.tensor(X, backend=backend)
    assert ops.softmax(nothing + x[0]).numpy().shape == (0, 37)
    assert_array_equal(ops.concat([nothing, x]), X)
    assert_array_equal(nothing.T @ nothing, np.zeros((37, 37)))


def test_quantising_labels_the_result():
    stored = ops.quantize_linear(
        opdock.tensor([[-1.0, 0.5], [2.0, 9.0]]), [0.5, 0.25], [1, 2], axis=0, output_dtype="i1"
    )
    assert stored.quantization == Quantization((0.5, 0.25), (1, 2), axis=0)
    assert ops.dequantize_linear(stored).numpy().tolist() == [[-1, 0.5], [2, 9]]
    with pytest.raises(opdock.InputError, match="needs a scale"):
        ops.dequantize_linear(opdock.tensor([1], np.int8))


def test_any_operator_runs_by_name():
    x = opdock.tensor(X)
    assert_allclose(ops.apply("ReduceSum", x, [1], keepdims=0), X.sum(1), atol=1e-5)
    assert_array_equal(ops.apply("Where", x > 0, x, 0), np.maximum(X, 0))
    assert_array_equal(ops.apply("Gather", x, [2, 0]), X[[2, 0]])
    assert [part.shape for part in ops.apply("Split", x, [1, 2])] == [(1, 37), (2, 37)]
    assert ops.apply("ConstantOfShape", [2], value=np.int8([3])).numpy().tolist() == [3, 3]


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (lambda x: ops.add(x, x[:, :2]), "broadcast"),
        (lambda x: ops.add(x, x.astype(int)), "one type"),
        (lambda x: ops.add(x, "1"), "real numbers"),
        (lambda x: ops.add(x, None), "needs its input"),
        (lambda x: ops.add(x, x, out=X), "must be a Tensor"),
        (lambda x: ops.add(x, x, out=x[0]), "out must be"),
        (lambda x: ops.add(x, x, precision="sloppy"), "precision"),
        (lambda x: ops.add(x, x, stream="cpu"), "Stream"),
        (lambda x: ops.softmax(x, axis=2), "out of range"),
        (lambda x: ops.softmax(x, dim=1), "no attribute 'dim'"),
        (lambda x: ops.concat([]), "needs its input"),
        (lambda x: ops.cast(x, str), "real numbers"),
        (lambda x: ops.reshape(x, [5]), "cannot be reshaped"),
    ],
)
def test_misuse_is_named(misuse, reason):
    with pytest.raises(opdock.InputError, match=reason):
        misuse(opdock.tensor(X))


@pytest.mark.parametrize("name", ops.__all__)
def test_every_function_is_typed_and_documented(name):
    function = getattr(ops, name)
    assert function.__doc__
    assert function.__annotations__.keys() == {"return", *inspect.signature(function).parameters}
