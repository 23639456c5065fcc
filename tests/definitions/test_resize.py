import numpy as np
import pytest

import opdock
from definitions.oracle import Fixed, assert_agrees, assert_same, draw, floats, ints, run

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
TARGETS = {
    "whole factors": [floats(1, 1, 2, 3)],
    "fractions": [floats(1, 1, 0.7, 1.75)],
    "thirds": [floats(1, 1, 1 / 3, 0.5)],
    "sizes": [None, ints(1, 2, 20, 4)],
    "one row": [None, ints(1, 2, 1, 8)],
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest(target, transformation, rounding):
    attributes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    assert_agrees("Resize", draw(1, 2, 10, 8), None, *TARGETS[target], **attributes)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interpolation(target, transformation, mode):
    attributes = {"coordinate_transformation_mode": transformation, "mode": mode}
    assert_agrees("Resize", draw(1, 2, 10, 8), None, *TARGETS[target], **attributes)


@pytest.mark.parametrize("target", ["fractions", "sizes"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_antialias(target, mode, exclude_outside):
    attributes = {"mode": mode, "antialias": 1, "exclude_outside": exclude_outside}
    assert_agrees("Resize", draw(1, 2, 10, 8), None, *TARGETS[target], **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_extrapolates(mode):
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": mode}
    assert_agrees(
        "Resize", draw(1, 2, 10, 8), floats(0, 0, 0.3, -0.2, 1, 1, 1.3, 0.8), None, ints(1, 2, 7, 6), **attributes
    )


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(policy):
    attributes = {"axes": [2, 3], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    assert_agrees("Resize", draw(1, 2, 10, 8), None, None, ints(7, 7), **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scale", [0.25, 1.5, 3])
def test_rows_longer_than_a_vector(mode, scale):
    assert_agrees("Resize", draw(1, 2, 8, 150), None, floats(1, 1, scale, scale), mode=mode)


@pytest.mark.parametrize("attributes", [{}, {"mode": "cubic"}, {"mode": "cubic", "antialias": 1}], ids=str)
def test_a_stored_image_is_resized_while_planning(attributes):
    assert_agrees("Resize", Fixed(draw(1, 2, 10, 8)), None, *TARGETS["fractions"], **attributes)


def test_integers_interpolate_exactly():
    x = np.array([2**30 + 1, 2**30 + 5], np.int32)
    assert_same(run("Resize", x, None, floats(2), mode="linear"), np.int32(2**30) + np.int32([1, 2, 4, 5]))


@pytest.mark.parametrize("target", [[floats(1, 0)], [floats(2)], [floats(1, np.inf)], [None, ints(2, -1)], []])
def test_bad_targets_are_refused(target):
    with pytest.raises(opdock.Error, match="Resize"):
        run("Resize", draw(2, 2), None, *target)
