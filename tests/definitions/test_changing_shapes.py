"""Random geometry on one loaded model at many sizes, so that each plan's assumptions are put to the test."""

import os

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import opdock
from definitions.oracle import Fixed, assert_same, draw, floats, ints, one_node, onnx_runtime

SEEDS = int(os.environ.get("OPDOCK_TEST_SEEDS", "6"))


def pair(rng, lowest, highest, count=2):
    return rng.integers(lowest, highest + 1, count).tolist()


def pool(rng):
    kernel = pair(rng, 1, 4)
    op, options = [
        ("MaxPool", {"outputs": 2}),
        ("AveragePool", {"count_include_pad": int(rng.integers(2))}),
        ("LpPool", {}),
    ][rng.integers(3)]
    pads = rng.integers(0, kernel * 2).tolist()
    return op, [], {"kernel_shape": kernel, "strides": pair(rng, 1, 3), "pads": pads, "ceil_mode": 1, **options}


def conv(rng):
    padding = (
        {"pads": pair(rng, 0, 3, 4), "dilations": pair(rng, 1, 2)} if rng.integers(2) else {"auto_pad": "SAME_LOWER"}
    )
    return "Conv", [Fixed(draw(4, 1, *pair(rng, 1, 3)))], {"group": 2, "strides": pair(rng, 1, 2), **padding}


def conv_transpose(rng):
    strides = pair(rng, 1, 4)
    geometry = {"strides": strides, "dilations": pair(rng, 1, 3), "output_padding": rng.integers(0, strides).tolist()}
    weights = Fixed(draw(2, 3, *pair(rng, 1, 5))), Fixed(draw(3))
    return "ConvTranspose", weights, {"pads": pair(rng, 0, 3, 4), **geometry}


def resize(rng):
    by_scales = [None, floats(1, 1, *rng.choice([2, 2.25, 2.5, 3, 4], 2))]
    attributes = {
        "mode": rng.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": rng.choice(["half_pixel", "asymmetric", "pytorch_half_pixel"]),
        "nearest_mode": rng.choice(["floor", "round_prefer_floor"]),
    }
    if attributes["mode"] == "nearest" or rng.integers(2):
        return "Resize", by_scales, attributes
    return "Resize", [None, None, ints(*pair(rng, 2, 9))], {"axes": [2, 3], **attributes}


def slice_(rng):
    return (
        "Slice",
        [ints(*pair(rng, -6, 6)), ints(*pair(rng, -6, 6)), ints(2, -1), ints(*rng.choice([-2, -1, 1, 3], 2))],
        {},
    )


def pad(rng):
    return "Pad", [ints(*pair(rng, 0, 3, 4)), None, ints(2, 3)], {"mode": rng.choice(["constant", "edge", "wrap"])}


def along_an_axis(rng):
    axis = int(rng.integers(-4, 4))
    return [
        ("CumSum", [Fixed(np.int64(axis))], {"exclusive": int(rng.integers(2)), "reverse": int(rng.integers(2))}),
        ("ArgMin", [], {"axis": axis}),
        ("TopK", [ints(2)], {"axis": axis, "outputs": 2}),
        ("LogSoftmax", [], {"axis": axis}),
        ("Split", [], {"axis": axis, "num_outputs": 2, "outputs": 2}),
        ("Squeeze", [], {}),
    ][rng.integers(6)]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", [pool, conv, conv_transpose, resize, slice_, pad, along_an_axis])
def test_every_size_agrees(family, seed):
    rng = np.random.default_rng(seed)
    op, others, attributes = family(rng)
    proto, _ = one_node(op, draw(1, 2, 1, 1), *others, symbolic=True, **attributes)
    model, compared = opdock.load(proto), 0
    for shape in [*((rng.integers(1, 3), 2, *pair(rng, 1, 9)) for _ in range(6)), (2, 2, 12, 12)]:
        feeds = {"x0": draw(*shape)}
        try:
            expected = onnx_runtime(proto, feeds)
        except (Fail, InvalidArgument, RuntimeException):  # the input is too small for this geometry
            continue
        if family is pool and not expected[0].size:  # opdock refuses a window that fits nowhere
            continue
        for actual, wanted in zip(model.run(feeds).values(), expected, strict=True):
            assert_same(actual, wanted)
        compared += 1
    assert compared
