"""Backends without a kernel rely on the decompositions, so each must mean what its NumPy definition does."""

import numpy as np
import pytest

from definitions.oracle import assert_same, draw
from opdock.definitions.checks import evaluated
from opdock.ir.operator import find_operator

TIED = np.where(draw(3, 11, seed=1) > 1, np.nan, np.round(draw(3, 11)))
ROWS = draw(5, 3), np.array([4, 0, -1, 2, 4]), draw(5, 3, seed=1)
REGIONS = {
    "output_height": 2,
    "output_width": 3,
    "sampling_ratio": 2,
    "spatial_scale": 1.0,
    "coordinate_transformation_mode": "half_pixel",
}
CASES = [
    *(("CumSum", [draw(length, 2)], {"axis": 0}) for length in (2, 8, 9)),
    ("CumProd", [draw(2, 7)], {"axis": 1}),
    *(("ScatterRows", ROWS, {"reduction": name}) for name in ("none", "add", "mul", "max", "min")),
    *(("TopIndices", [TIED], {"k": k, "largest": largest}) for k in (1, 4, 11) for largest in (False, True)),
    ("Pad", [draw(2, 3)], {"pads": (0, 2, 1, 0), "constant_value": 7}),
    ("Fourier", [draw(2, 7, 2)], {"length": 7, "inverse": False, "onesided": False}),
    ("Fourier", [draw(2, 4, 2)], {"length": 6, "inverse": True, "onesided": True}),
    *(
        ("RoiAlign", [draw(2, 3, 6, 5), np.float32([[-3, 1, 4, 9]]), np.array([1])], {"mode": mode, **REGIONS})
        for mode in ("avg", "max")
    ),
]


@pytest.mark.parametrize(("op", "arrays", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_a_decomposition_matches_the_definition(op, arrays, attributes):
    operator = find_operator(op)
    (parts,) = evaluated(operator.decompose, *arrays, **attributes)
    assert_same(parts, np.asarray(operator.evaluate(arrays, attributes)[0], parts.dtype))
