import numpy as np
import pytest

import opdock
from definitions.oracle import Fixed, assert_agrees, assert_same, draw, floats, ints, one_node, run
from opdock.ir.dtypes import extremes

TIED = np.round(draw(3, 9, 4))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("last", [0, 1])
def test_arg_extremes_break_ties(op, axis, last):
    assert_agrees(op, TIED, axis=axis, select_last_index=last, keepdims=last)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_arg_extremes_find_the_first_nan(op):
    assert run(op, np.float32([np.inf, -np.inf, np.nan, np.nan])).tolist() == [2]


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 1, 4, 9])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_top_k_prefers_lower_indices(largest, k, dtype):
    assert_agrees("TopK", TIED.astype(dtype), ints(k), axis=1, largest=largest, outputs=2)


@pytest.mark.parametrize(("largest", "expected"), [(1, [1, 4, 3, 0, 2]), (0, [0, 2, 3, 1, 4])])
def test_top_k_ranks_nan_highest(largest, expected):
    x = np.float32([-0.0, np.nan, 0, np.inf, np.nan])
    assert run("TopK", x, ints(5), largest=largest, outputs=2)[1].tolist() == expected


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.uint64, np.float16])
def test_top_k_spans_the_whole_type(dtype):
    x = np.array([1, *extremes(np.dtype(dtype))[::-1], 2], dtype)
    assert run("TopK", x, ints(4), outputs=2)[1].tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_long_rows(largest):
    assert_agrees("TopK", np.round(draw(2, 5000) * 10), ints(70), largest=largest, outputs=2)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_take_repeats_in_order(reduction):
    indices = np.array([[0, -1, 0, 2], [1, 1, 1, -4]])
    assert_agrees("ScatterElements", draw(3, 4), indices, draw(2, 4), axis=1, reduction=reduction)
    assert_agrees("ScatterND", draw(3, 4, 5), np.array([[0, 1], [2, -1], [0, -3]]), draw(3, 5), reduction=reduction)


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.bool_])
@pytest.mark.parametrize(("reduction", "expected"), [("none", [0, 1, 0]), ("max", [1, 1, 0]), ("mul", [0, 0, 0])])
def test_scatters_of_small_types(dtype, reduction, expected):
    y = run("ScatterElements", dtype([1, 0, 0]), np.array([0, 1]), dtype([0, 1]), reduction=reduction)
    assert_same(y, dtype(expected))


def test_a_large_scatter():
    indices = np.random.default_rng(0).integers(-5000, 5000, (3000, 1))
    assert_agrees("ScatterND", np.arange(10000).reshape(5000, 2), indices, indices.repeat(2, 1), reduction="add")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("GatherElements", [np.array([[3], [0]])], {"axis": 1}),
        ("GatherElements", [np.array([[0], [-4]])], {"axis": 1}),
        ("GatherND", [np.array([[0, 3]])], {}),
        ("ScatterElements", [np.array([[3], [0]]), draw(2, 1)], {"axis": 1}),
        ("ScatterND", [np.array([[1, -4]]), draw(1)], {}),
        ("ScatterND", [np.array([[2]]), draw(1, 3)], {}),
        ("ReverseSequence", [np.array([1, 3, 2])], {}),
    ],
)
def test_an_index_past_its_own_axis_is_refused(op, inputs, attributes):
    with pytest.raises(opdock.InputError, match=r"'node'.*out of range"):
        run(op, draw(2, 3), *inputs, **attributes)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_running_sums(exclusive, reverse, axis):
    assert_agrees("CumSum", draw(1, 13, 4), Fixed(np.int32(axis)), exclusive=exclusive, reverse=reverse)


def test_a_running_sum_keeps_infinity_to_later_elements():
    y = run("CumSum", np.float32([1, 2, np.inf, 3]), Fixed(np.int64(0)), exclusive=1)
    assert_same(y, np.float32([0, 1, 3, np.inf]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [(1, 2, 2, 0), (0, -1, 1, 2), (-1, 0, -1, 3), (9, 0, 4, 5)], ids=str)
def test_pad(mode, pads):
    x, (top, left, bottom, right) = draw(4, 5), np.minimum(pads, 0)
    expected = np.pad(x[-top : 4 + bottom, -left : 5 + right], np.maximum(pads, 0).reshape(2, 2).T, mode)
    assert_same(run("Pad", x, ints(*pads), mode=mode, symbolic=True), expected)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_at_every_size(step):
    for start, end in [(-9, 9), (9, -9), (2, -1), (-2, 1), (0, 2**62), (-1, -(2**63)), (3, 3)]:
        for size in (1, 5):
            assert_agrees("Slice", draw(size), ints(start), ints(end), ints(0), ints(step))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Trilu", [draw(2, 3, 4), np.int64(-1)], {}),
        ("Trilu", [np.full((3, 4), np.nan, np.float32), np.int64(1)], {"upper": 0}),
        ("OneHot", [np.array([[0, -1], [5, -4]]), ints(3), floats(2, 7)], {"axis": 1}),
        ("EyeLike", [draw(3, 4)], {"k": -1}),
        ("Hardmax", [TIED], {"axis": 1}),
        ("GatherND", [draw(2, 3, 4), np.array([[[1], [-1]], [[0], [2]]])], {"batch_dims": 1}),
        ("ReverseSequence", [draw(3, 4, 2), np.array([4, 1, 3])], {"batch_axis": 0, "time_axis": 1}),
        ("TensorScatter", [draw(2, 2, 4, 3), draw(2, 2, 2, 3), np.array([3, 1])], {"mode": "circular", "opset": 24}),
        ("NonZero", [TIED], {}),
        ("Compress", [TIED, np.array([False, True, True])], {"axis": 1}),
        ("Unique", [TIED], {"sorted": 0, "outputs": 4}),
        ("Unique", [np.abs(TIED[0, :, :2])], {"axis": 0, "outputs": 4}),
        ("Split", [draw(7, 2)], {"num_outputs": 3, "outputs": 3}),
        ("Tile", [draw(2, 3), ints(2, 0)], {}),
    ],
)
def test_agreement(op, inputs, attributes):
    assert_agrees(op, *inputs, **attributes)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("CumSum", [Fixed(np.int64(1))], {}),
        ("ArgMax", [], {"axis": 0}),
        ("TopK", [ints(2)], {"outputs": 2}),
        ("Trilu", [], {}),
        ("NonZero", [], {}),
        ("Softmax", [], {"axis": 1}),
        ("LogSoftmax", [], {"axis": 1}),
        ("ReduceL2", [ints(1)], {}),
        ("Pad", [ints(0, 1, 0, 0, 1, 0)], {}),
    ],
)
def test_empty_inputs(op, inputs, attributes):
    assert_agrees(op, draw(2, 0, 3), *inputs, **attributes)


@pytest.mark.parametrize("centered", [0, 1])
def test_non_max_suppression(centered):
    boxes, scores = np.abs(draw(2, 600, 4)), np.round(draw(2, 3, 600), 1)
    assert_agrees("NonMaxSuppression", boxes, scores, ints(70), floats(0.3), floats(0.5), center_point_box=centered)


def test_a_diagonal_stays_symbolic():
    model = opdock.load(one_node("Einsum", draw(3, 3), equation="ii->i", symbolic=True)[0], backend="cpu")
    for size in (3, 8):
        assert_same(model.run({"x0": draw(size, size)})["y0"], draw(size, size).diagonal())
    assert len(model.runner.plans) == 1
