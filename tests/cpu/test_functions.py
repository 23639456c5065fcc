"""The generated elementary functions, over the whole range of float32."""

import math

import numpy as np
import pytest

import opdock
from spelled import RNG, spell

EVERYWHERE = np.r_[
    np.arange(0, 2**32, 21_001, np.uint32).view(np.float32),
    np.linspace(-110, 110, 100_001, dtype=np.float32),
    np.float32(np.arange(1, 2000) * np.pi / 2),
    np.float32([0, -0.0, 1, np.inf, -np.inf, np.nan]),
]
EVERYWHERE[np.isnan(EVERYWHERE)] = np.nan  # C's pow tells signalling ones apart, and float64 would lose that


def units_in_the_last_place(op, reference, **inputs):
    result = opdock.load(spell(f"y = {op}({', '.join(inputs)})", inputs), backend="cpu").run(inputs)["y"]
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(np.float64) for x in inputs.values()))
        rounded = exact.astype(result.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(result[~finite], rounded[~finite])
        return np.max(np.abs(result - exact)[finite] / np.spacing(np.abs(rounded[finite])))


@pytest.mark.parametrize(
    ("op", "reference", "bound"),
    [
        ("Exp", np.exp, 2),
        ("Log", np.log, 3),
        ("Sin", np.sin, 3),
        ("Cos", np.cos, 3),
        ("Tanh", np.tanh, 7),
        ("Erf", np.vectorize(math.erf), 7),
    ],
)
def test_float32(op, reference, bound):
    assert units_in_the_last_place(op, reference, x=EVERYWHERE) <= bound


@pytest.mark.parametrize(("op", "reference"), [("Exp", np.exp), ("Log", np.log)])
def test_float64(op, reference):
    x = np.r_[RNG.integers(0, 2**63, 100_000).view(np.float64), np.linspace(-750, 715, 100_001), 0, np.inf]
    assert units_in_the_last_place(op, reference, x=x) <= 3


def test_power():
    exponents = np.r_[RNG.normal(0, 3, 1000), np.arange(-9, 10), 0.5, 200, np.inf, -np.inf, np.nan].astype(np.float32)
    bases = np.r_[EVERYWHERE, RNG.uniform(0.5, 2, 50_000).astype(np.float32)]
    powers = np.r_[RNG.choice(exponents, EVERYWHERE.size), RNG.uniform(-120, 120, 50_000).astype(np.float32)]
    assert units_in_the_last_place("Pow", np.power, a=bases, b=powers) <= 2
