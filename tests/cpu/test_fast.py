"""The limits of norm-scaled int16."""

import numpy as np
import pytest

import opdock
from opdock_cpu.native.machine import host
from spelled import error, kernels, noise, spell

pytestmark = pytest.mark.skipif(not host().has_quick_int16, reason="fast is float32 on this processor")


def multiply(x, w):
    loaded = opdock.load(spell("y = MatMul(x, w)", {"x": x}, {"w": w}), backend="cpu", precision="fast")
    assert "ScaledInt16" in kernels(loaded)
    with np.errstate(invalid="ignore"):
        return loaded.run({"x": x})["y"], x.astype(np.float64) @ w


def convolve(x, w, stride):
    model = spell(f"y = Conv<strides=[{stride},{stride}]>(x, w)", {"x": x}, {"w": w})
    fast, exact = (opdock.load(model, backend="cpu", precision=mode) for mode in ("fast", "exact"))
    assert any(kernel.startswith("Scaled") for kernel in kernels(fast))
    return fast.run({"x": x})["y"], exact.run({"x": x})["y"]


@pytest.mark.parametrize("depth", [64, 8192])
def test_parallel_vectors_do_not_overflow(depth):
    """Cauchy-Schwarz is an equality here, and every element rounds the same way."""
    x = np.ones((3, depth), np.float32) * np.float32([[1], [-1], [0.3]])
    assert error(*multiply(x, np.ones((depth, 64), np.float32))) < 2e-3


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("channels", [3, 900])
def test_a_uniform_image_does_not_overflow(channels, stride):
    assert (
        error(*convolve(np.ones((1, channels, 9, 9), np.float32), np.ones((128, channels, 3, 3), "f"), stride)) < 3e-3
    )


def test_each_row_has_its_own_scale():
    x = noise(7, 256) * np.float32([1e-36, 1e-25, 1e-10, 1, 1e19, 1e25, 1e35])[:, None]
    assert max(map(error, *multiply(x, noise(256, 64)))) < 1e-3


def test_each_column_has_its_own_scale():
    result, reference = multiply(noise(64, 256), noise(256, 64) * np.logspace(-30, 30, 64, dtype=np.float32))
    assert max(map(error, result.T, reference.T)) < 1e-3


@pytest.mark.parametrize("stride", [1, 2])
def test_each_image_has_its_own_scale(stride):
    x = noise(3, 32, 9, 9) * np.float32([1e-25, 1, 1e25])[:, None, None, None]
    assert max(map(error, *convolve(x, noise(64, 32, 3, 3), stride))) < 1e-3


def test_zeros_stay_zero():
    x, w = noise(3, 256), noise(256, 64)
    x[1], w[:, 5] = 0, 0
    result, reference = multiply(x, w)
    assert not result[1].any()
    assert not result[:, 5].any()
    assert error(result, reference) < 1e-3


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_stays_so_and_stays_put(bad):
    x, w = noise(3, 256), noise(256, 64)
    x[1, 7], w[9, 5] = bad, bad
    result, reference = multiply(x, w)
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(reference))
    assert error(result[np.isfinite(result)], reference[np.isfinite(reference)]) < 1e-3


def test_a_deep_product_is_split():
    assert error(*multiply(noise(5, 70_001), noise(70_001, 64))) < 1.5e-3


@pytest.mark.parametrize("weight", [1e-3, 0])
def test_a_huge_feature_with_tiny_weights_drowns_nothing(weight):
    x, w = noise(16, 256), noise(256, 64)
    x[:, 3] *= 1000
    w[3] *= weight
    assert error(*multiply(x, w)) < 1e-3


def test_exact_mode_never_uses_it():
    x = noise(16, 256)
    assert kernels(opdock.load(spell("y = MatMul(x, w)", {"x": x}, {"w": noise(256, 64)}), backend="cpu")) == ["Tiled"]
