"""Accuracy where formulas cancel or overflow, exact integers, and ties."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from definitions.oracle import Fixed, assert_agrees, assert_same, draw, ints, run

MAGNITUDES = np.array([0, 1e-30, 1e-9, 1e-4, 0.3, 0.99999, 1, 1.00001, 1.5, 19, 21, 89, 1e4, 3e8, 1e30, np.inf])
FUNCTIONS = {
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Tan": np.tan,
    "Log1p": np.log1p,
    "Expm1": np.expm1,
    "Sign": np.sign,
    "Ceil": np.ceil,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(-x, 0)),
}


@pytest.mark.parametrize("op", FUNCTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_keep_their_relative_accuracy(op, dtype):
    x = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[op](x.astype(np.float64)).astype(dtype)
    limits = np.finfo(dtype)
    np.testing.assert_allclose(run(op, x, opset=29), expected, rtol=16 * limits.eps, atol=limits.tiny)


def test_log_softmax_of_a_confident_row_is_not_zero():
    y = run("LogSoftmax", np.float32([[0, -30, -np.inf], [5, 5, -np.inf]]))
    np.testing.assert_allclose(y, [[-math.exp(-30), -30, -np.inf], [-math.log(2), -math.log(2), -np.inf]], rtol=1e-6)


def test_log_sum_exp_does_not_overflow():
    x = np.float32([[1e4, 1e4], [-1e4, -1e4], [-np.inf, -np.inf], [np.inf, 0]])
    expected = np.float32([1e4 + math.log(2), -1e4 + math.log(2), -np.inf, np.inf])
    assert_same(run("ReduceLogSumExp", x, ints(1), keepdims=0), expected)


def test_l2_keeps_float64():
    assert run("ReduceL2", np.array([3, 4]) * (1 + 2.0**-40), keepdims=0) == pytest.approx(5 + 5 * 2.0**-40, rel=1e-15)


@pytest.mark.parametrize(
    ("op", "parameters", "attributes"),
    [
        ("InstanceNormalization", [1, 0], {"epsilon": 0.0}),
        ("GroupNormalization", [1, 0], {"epsilon": 0.0, "num_groups": 2}),
        ("BatchNormalization", [1, 0, 0, 1], {"epsilon": 0.0, "training_mode": 1, "outputs": 3}),
        ("MeanVarianceNormalization", [], {}),
    ],
)
def test_a_large_mean_does_not_cancel_the_spread(op, parameters, attributes):
    spread = np.round(draw(1, 2, 4, 4) * 3)
    y = run(op, spread + 30000, *(Fixed(np.full(2, number, np.float32)) for number in parameters), **attributes)
    expected = (spread - spread.mean((2, 3), keepdims=True)) / spread.std((2, 3), keepdims=True)
    assert_same(y[0] if isinstance(y, list) else y, expected)


@pytest.mark.parametrize(
    ("op", "others", "attributes", "expected"),
    [
        ("CumSum", [Fixed(np.int64(0))], {}, [2048, 2048, 2050, 2052, 2052]),
        ("ReduceSum", [], {}, [2052]),
        ("Einsum", [], {"equation": "i->"}, 2052),
    ],
)
def test_float16_sums_are_rounded_once(op, others, attributes, expected):
    assert_same(run(op, np.float16([2048, 1, 1, 1, 1]), *others, **attributes), np.float16(expected))


LARGE = 2**53 + 1


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("CumSum", [[LARGE, 2, 2], 0], {}, [LARGE, LARGE + 2, LARGE + 4]),
        ("ArgMax", [[LARGE - 1, LARGE, LARGE - 1]], {}, [1]),
        ("ReduceMean", [[LARGE, LARGE + 4]], {}, [LARGE + 2]),
        ("Mod", [[LARGE, -LARGE, LARGE], [10, 10, -10]], {}, [3, 7, -7]),
        ("Mod", [[LARGE, -LARGE], [10, 10]], {"fmod": 1}, [3, -3]),
        ("Pow", [[3, -1, 2, 7, 2], [39, 101, -1, 0, 62]], {}, [3**39, -1, 0, 1, 2**62]),
        ("Clip", [[0, 2**60], LARGE, LARGE + 2], {}, [LARGE, LARGE + 2]),
        ("Range", [LARGE, LARGE + 5, 2], {}, [LARGE, LARGE + 2, LARGE + 4]),
        ("Pad", [[1], [1, 0], LARGE], {}, [LARGE, 1]),
        ("Einsum", [[LARGE, 1], [1, 1]], {"equation": "i,i"}, LARGE + 1),
        ("Gemm", [[[LARGE]], [[1]], [2]], {"alpha": 2.0, "beta": -1.0}, [[2 * LARGE - 2]]),
        ("ScatterElements", [[2**62], [0, 0], [2**62, 2**62 + 5]], {"reduction": "mean"}, [2**62 + 1]),
    ],
)
def test_int64_is_exact(op, inputs, attributes, expected):
    assert_same(run(op, *map(np.int64, inputs), opset=29, **attributes), np.int64(expected))


def test_a_float_takes_an_integer_exponent():
    assert_agrees("Pow", draw(20), Fixed(np.int64(-5)))


def test_powers_of_a_half_precision_base_are_rounded_once():
    x = np.abs(draw(200, dtype=np.float16))
    np.testing.assert_array_equal(run("Pow", x, Fixed(np.float16(3))), (x.astype(np.float32) ** 3).astype(np.float16))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_quantisation_ties_go_to_even_before_the_zero_point(dtype):
    x = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 1e6, -1e6, 1e30, -np.inf]) / 4
    assert_agrees("QuantizeLinear", x, Fixed(np.float32(0.25)), Fixed(dtype(3)))


def test_four_bit_quantisation_saturates():
    y = run("QuantizeLinear", np.float32([-100, -0.5, 1.5, 100]), Fixed(np.float32(1)), Fixed(ml_dtypes.int4(1)))
    assert y.astype(int).tolist() == [-8, 1, 3, 7]


def test_a_last_block_may_be_short():
    x = np.arange(10, dtype=np.int8).reshape(2, 5)
    assert_agrees("DequantizeLinear", x, draw(2, 3), np.int8([[1, 2, 3], [4, 5, 6]]), axis=1, block_size=2)


@pytest.mark.parametrize("x", [np.zeros(3), [1, 2, 3], [-1, -2, -3], [-1.5, 0.5, 126]], ids=str)
def test_dynamic_quantisation_includes_zero(x):
    assert_agrees("DynamicQuantizeLinear", np.float32(x), outputs=3)


@pytest.mark.parametrize(("saturate", "expected"), [(1, [448, -448, 0.3125]), (0, [np.nan, np.nan, 0.3125])])
def test_float8_saturates_on_request(saturate, expected):
    y = run("Cast", np.float32([1e3, -np.inf, 0.3]), to=TensorProto.FLOAT8E4M3FN, saturate=saturate)
    assert_same(y.astype(np.float32), np.float32(expected))
