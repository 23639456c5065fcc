import itertools

import numpy as np
import pytest

import opdock
from definitions.oracle import Fixed, assert_agrees, assert_same, draw, ints, one_node, run


@pytest.mark.parametrize(("kernel", "stride", "dilation"), list(itertools.product([1, 2, 3, 5], [1, 2, 4], [1, 2, 3])))
def test_conv_transpose_phases(kernel, stride, dilation):
    pads = [kernel // 2, kernel // 3]
    geometry = {"strides": [stride], "dilations": [dilation], "pads": pads, "output_padding": [stride // 2]}
    assert_agrees("ConvTranspose", draw(2, 4, 6), Fixed(draw(4, 3, kernel)), Fixed(draw(6)), group=2, **geometry)


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]},
        {"strides": [3, 2], "dilations": [1, 2], "pads": [4, 0, 3, 2]},
        {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 3], "auto_pad": "SAME_LOWER"},
        {"strides": [4, 5], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "VALID"},
        {"strides": [2, 2], "output_shape": [10, 9]},
        {"strides": [3, 2], "output_shape": [16, 13]},
        {"strides": [2, 2], "group": 4},
    ],
    ids=str,
)
def test_conv_transpose_geometry(attributes):
    assert_agrees("ConvTranspose", draw(2, 4, 5, 5), draw(4, 2, 3, 4), **attributes)


def test_conv_transpose_whose_patches_tile_the_image():
    assert_agrees("ConvTranspose", draw(2, 4, 3, 5), Fixed(draw(4, 3, 2, 3)), Fixed(draw(3)), strides=[2, 3])


def test_conv_transpose_in_three_dimensions():
    assert_agrees("ConvTranspose", draw(1, 2, 3, 4, 2), Fixed(draw(2, 3, 2, 3, 1)), strides=[2, 2, 2])


def test_conv_transpose_keeps_a_nan_to_the_outputs_that_read_it():
    x = np.array([[[1, np.nan, 2, 3]]], np.float32)
    y = run("ConvTranspose", x, Fixed(np.ones((1, 1, 3), np.float32)), strides=[2])
    assert_same(y.ravel(), np.array([1, 1, np.nan, np.nan, np.nan, 2, 5, 3, 3], np.float32))


POOLS = [
    {"kernel_shape": [2, 2], "strides": [2, 2]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "strides": [3, 4], "pads": [0, 0, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [3, 2], "dilations": [2, 3], "pads": [2, 1, 0, 1]},
    {"kernel_shape": [4, 3], "strides": [3, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [4, 3], "strides": [3, 2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [8, 7], "strides": [2, 2], "ceil_mode": 1},
]


@pytest.mark.parametrize("geometry", POOLS, ids=str)
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {}),
        ("LpPool", {"p": 3}),
    ],
    ids=str,
)
def test_pool_edges(op, options, geometry):
    # Negative values show padding that takes part, and whole ones make ties.
    assert_agrees(op, -np.abs(np.round(draw(2, 2, 7, 6))) - 1, **options, **geometry)


def test_max_pool_indices_never_point_at_padding():
    x = np.full((1, 1, 3), -np.inf, np.float32)
    _, indices = run("MaxPool", x, kernel_shape=[2], pads=[1, 1], outputs=2)
    assert indices.ravel().tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("shape", [None, ints(2, 2, 7, 6)])
def test_max_unpool_undoes_max_pool(shape):
    geometry = {"kernel_shape": [2, 2], "strides": [2, 2]}
    y, indices = run("MaxPool", draw(2, 2, 6 if shape is None else 7, 6), outputs=2, **geometry)
    assert_agrees("MaxUnpool", y, indices, *filter(None, [shape]), **geometry)


def test_max_unpool_refuses_an_index_outside_its_output():
    with pytest.raises(opdock.Error, match="index 4 is out of range"):
        run("MaxUnpool", draw(1, 1, 2), np.array([[[0, 4]]]), kernel_shape=[2], strides=[2])


def test_col2im_adds_overlaps_and_drops_padding():
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    assert_agrees("Col2Im", draw(2, 12, 12), ints(5, 5), ints(3, 2), **geometry)


@pytest.mark.parametrize(
    ("op", "others", "attributes"),
    [
        ("ConvTranspose", [Fixed(draw(3, 2, 3, 3))], {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ("Resize", [None, Fixed(np.float32([1, 1, 2, 2]))], {}),
        ("Resize", [None, Fixed(np.float32([1, 1, 1.5, 0.7]))], {"mode": "linear"}),
        ("Resize", [None, None, ints(1, 3, 4, 4)], {"mode": "cubic", "antialias": 1}),
        ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ],
)
def test_one_plan_serves_every_image_size(op, others, attributes):
    model = opdock.load(one_node(op, draw(1, 3, 8, 8), *others, symbolic=True, **attributes)[0], backend="cpu")
    for height, width in [(8, 9), (13, 7), (6, 20)]:
        x = draw(1, 3, height, width)
        assert_same(model.run({"x0": x})["y0"], run(op, x, *others, **attributes))
    assert len(model.runner.plans) == 1
