"""The kinds of model that runtimes get wrong. Right values come from float64, Python's integers or counting.

OPDOCK_BACKEND chooses the backend.
"""

import itertools
import math

import numpy as np
import pytest

import opdock

from .nets import F32, Net, assert_same, code, draw, ints

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def wide(array):
    return np.asarray(array, np.float64)


def windows(x, kernel, stride=1):
    return np.lib.stride_tricks.sliding_window_view(wide(x), kernel, axis=(2, 3))[:, :, ::stride, ::stride]


def padded(x, amount=1, **options):
    return np.pad(wide(x), [(0, 0), (0, 0), (amount, amount), (amount, amount)], **options)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def normalized(x, epsilon=1e-5):
    spread = wide(x) - wide(x).mean(-1, keepdims=True)
    return spread / np.sqrt((spread**2).mean(-1, keepdims=True) + epsilon)


def convolution(net, name, x, filters=4):
    weights = draw(filters, x.shape[1], 3, 3)
    return net.Conv(name, weights, pads=[1] * 4), np.einsum("ncyxij,fcij->nfyx", windows(padded(x), (3, 3)), weights)


def batch_normalization(net, name, x):
    channels = x.shape[1]
    parts = np.linspace(-1.5, 2, channels), *draw(2, channels), np.linspace(0.5, 3, channels)
    gain, bias, mean, variance = (wide(F32(part))[:, None, None] for part in parts)
    return net.BatchNormalization(name, *map(F32, parts)), (x - mean) / np.sqrt(variance + 1e-5) * gain + bias


def relu(net, name, x):
    return net.Relu(name), np.maximum(x, 0)


def negated(net, name, x):
    return net.Mul(name, F32(-2)), x * -2


def max_pool(net, name, x):
    return net.MaxPool(name, kernel_shape=[2, 2]), windows(x, (2, 2)).max((4, 5))


class TestRewrites:
    @pytest.mark.parametrize("layers", list(itertools.permutations([batch_normalization, relu, convolution])))
    @pytest.mark.parametrize("exposed", [[2], [0, 2], [1, 2]])
    def test_layers_keep_their_order_and_other_readers(self, layers, exposed):
        net, x = Net(), draw(1, 3, 5, 5)
        steps = list(itertools.accumulate(layers, lambda last, layer: layer(net, *last), initial=(net.input(x), x)))
        net.gives(dict(steps[1 + index] for index in exposed))

    def test_a_negative_scale_does_not_cross_a_max_pool(self):
        net, x = Net(), draw(1, 3, 5, 5)
        net.gives(dict([max_pool(net, *negated(net, *convolution(net, net.input(x), x)))]))

    def test_a_fused_result_that_is_also_the_residual(self):
        net, x = Net(), draw(1, 4, 5, 5)
        name, y = convolution(net, net.input(x), x)
        net.gives({net.Add(net.Relu(name), name): np.maximum(y, 0) + y})

    def test_shared_weights_take_different_normalizations(self):
        net, x, weights = Net(), draw(1, 3, 4, 4), draw(4, 3, 1, 1)
        operands, y = (net.input(x), net.constant(weights)), np.einsum("ncyx,fc->nfyx", wide(x), weights[..., 0, 0])
        net.gives(dict([batch_normalization(net, net.Conv(*operands), y), negated(net, net.Conv(*operands), y)]))

    @pytest.mark.parametrize("filler", [0, 7])
    def test_a_pad_takes_part_in_the_window_after_it(self, filler):
        net, x, weights = Net(), -1 - np.abs(draw(1, 2, 5, 5)), draw(3, 2, 3, 3)
        name = net.Pad(net.input(x), ints(0, 0, 1, 1, 0, 0, 1, 1), F32(filler))
        seen = windows(padded(x, constant_values=filler), (3, 3), 2)
        window = {"kernel_shape": [3, 3], "strides": [2, 2]}
        net.gives({
            net.MaxPool(name, **window): seen.max((4, 5)),
            net.AveragePool(name, **window): seen.mean((4, 5)),
            net.Conv(name, weights, **window): np.einsum("ncyxij,fcij->nfyx", seen, weights),
        })  # fmt: skip

    @pytest.mark.parametrize(
        ("through", "x", "y"),
        [
            (np.float16, [2049.25, 1.0003, 70000, -70000, 0.5], [2050, 1, np.inf, -np.inf, 0.5]),
            (np.int32, [2.75, -2.75, 0.5], [2, -2, 0]),
            (bool, [0, -0.0, 0.25, np.nan], [0, 0, 1, 1]),
        ],
    )
    def test_a_cast_and_back_is_no_identity(self, through, x, y):
        net = Net()
        net.gives({net.Cast(net.Cast(net.input(F32(x)), to=code(through)), to=code(F32)): wide(y)}, rtol=0, atol=0)

    def test_arithmetic_that_looks_idle_keeps_its_effect(self):
        net, x = Net(), F32([np.inf, np.nan, 1])
        name = net.input(x)
        net.gives({
            net.Mul(name, F32(0)): [np.nan, np.nan, 0],
            net.Sub(name, name): [np.nan, np.nan, 0],
            net.Add(name, np.zeros((2, 1), F32)): [x, x],
            net.Pow(name, np.ones((1, 1), F32)): [x],
            net.Sub(net.Add(name, F32(2**25)), F32(2**25)): [np.inf, np.nan, 0],
        })  # fmt: skip

    def test_attention_weights_that_are_also_an_output(self):
        net, (q, k, v) = Net(), draw(3, 2, 5, 4)
        weights = net.Softmax(net.MatMul(net.input(q), net.Transpose(net.input(k), perm=[0, 2, 1])))
        wanted = softmax(wide(q) @ k.swapaxes(1, 2))
        net.gives({weights: wanted, net.MatMul(weights, net.input(v)): wanted @ v})


class TestWindowsAndIndices:
    @pytest.mark.parametrize(("op", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
    def test_ceil_mode_keeps_a_partial_window_but_not_one_in_the_padding(self, op, reduce):
        net, x = Net(22), draw(1, 2, 5, 6)
        name = net.node(op, net.input(x), kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1)
        rows, columns = [(0, 1), (1, 3), (3, 5)], [(0, 3), (2, 5), (4, 6)]
        cells = [[reduce(wide(x)[..., a:b, c:d], (2, 3)) for c, d in columns] for a, b in rows]
        net.gives({name: np.transpose(cells, (2, 3, 0, 1))})

    @pytest.mark.parametrize("dtype", [np.int8, np.uint8])
    @pytest.mark.parametrize("width", [2, 6, 70])
    def test_max_pool_of_bytes(self, dtype, width):
        net, x = Net(), np.random.default_rng(width).integers(-128, 40, (1, 3, 4, width)).astype(dtype)
        name = net.input(x)
        net.gives({
            net.MaxPool(name, kernel_shape=[2, 2], strides=[2, 2]): windows(x, (2, 2), 2).max((4, 5)).astype(dtype),
            net.MaxPool(name, kernel_shape=[3, 3], pads=[1] * 4):
                windows(padded(x, constant_values=-999), (3, 3)).max((4, 5)).astype(dtype),
        })  # fmt: skip

    @pytest.mark.parametrize(("mode", "before"), [("SAME_UPPER", 0), ("SAME_LOWER", 1)])
    def test_odd_padding_goes_to_the_stated_side(self, mode, before):
        net, x = Net(), draw(1, 1, 4)
        y = np.convolve(np.pad(wide(x[0, 0]), (before, 1 - before)), [10, 1], "valid")
        net.gives({net.Conv(net.input(x), F32([[[1, 10]]]), auto_pad=mode): y[None, None]})

    def test_a_nan_reaches_only_the_windows_that_read_it(self):
        net, x = Net(), draw(1, 16, 12, 12)
        x[0, 3, 5, 5] = np.nan
        net.gives(dict([convolution(net, net.input(x), x, filters=16)]), atol=1e-4)

    @pytest.mark.parametrize(
        ("start", "end", "step", "kept"),
        [
            (-1, LOWEST, -3, [6, 3, 0]),
            (1, 4, -1, []),
            (HIGHEST, 4, -1, [6, 5]),
            (-100, HIGHEST, 4, [0, 4]),
            (2, HIGHEST, HIGHEST, [2]),
            (7, 9, 1, []),
        ],
    )
    @pytest.mark.parametrize("shape", [None, [2, "n"]])
    def test_slice_limits(self, start, end, step, kept, shape):
        net, x = Net(), draw(2, 7)
        net.gives({net.Slice(net.input(x, shape), ints(start), ints(end), ints(1), ints(step)): x[:, kept]})

    @pytest.mark.parametrize("dtype", [np.int32, np.int64])
    def test_negative_indices_that_are_fed(self, dtype):
        net, x, indices = Net(), draw(2, 5), np.array([[-1, -5, 2], [-2, 0, -4]], dtype)
        operands = net.input(x), net.input(indices)
        net.gives({
            net.Gather(*operands, axis=1): x[:, indices],
            net.GatherElements(*operands, axis=1): np.take_along_axis(x, indices, 1),
        })  # fmt: skip

    @pytest.mark.parametrize("shapes", [(None, None), ([3, "k"], ["k", 5])])
    def test_sums_over_nothing(self, shapes):
        net = Net()
        a, b = net.input(np.zeros((3, 0), F32), shapes[0]), net.input(np.zeros((0, 5), F32), shapes[1])
        net.gives({
            net.MatMul(a, b): np.zeros((3, 5)),
            net.Gemm(a, b, F32([2])): np.full((3, 5), 2.0),
            net.ReduceSum(a, ints(1), keepdims=0): np.zeros(3),
            net.ReduceProd(a, ints(1), keepdims=0): np.ones(3),
            net.Concat(a, np.ones((3, 1), F32), axis=1): np.ones((3, 1)),
        })  # fmt: skip

    @pytest.mark.parametrize("opset", [7, 11, 12])
    def test_old_softmax_flattens(self, opset):
        net, x = Net(opset), draw(2, 3, 5)
        name, y = net.input(x), softmax(wide(x).reshape(2, 15)).reshape(x.shape)
        net.gives({net.Softmax(name): y, net.LogSoftmax(name): np.log(y), net.Softmax(name, axis=2): softmax(wide(x))})


class TestArithmetic:
    @pytest.mark.parametrize("dtype", [np.int32, np.int64])
    def test_integer_division_truncates_exactly(self, dtype):
        top = int(np.iinfo(dtype).max)
        pairs = [(top, 3), (11 - top, 7), (123456789, 1), (-7, 2), (7, -2), (-9, -4), (top, top - 1)]
        net, quotients = Net(), [abs(a) // abs(b) * (1 if a * b > 0 else -1) for a, b in pairs]
        a, b = (net.input(np.array(column, dtype)) for column in zip(*pairs, strict=True))
        net.gives(
            {net.Div(a, b): np.array(quotients, dtype), net.Mod(a, b): np.array([a % b for a, b in pairs], dtype)}
        )

    @pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
    def test_integer_division_that_would_trap(self, dtype):
        net, lowest = Net(), np.iinfo(dtype).min
        a, b = net.input(np.array([5, lowest], dtype)), net.input(np.array([0, -1], dtype))
        net.gives({net.Div(a, b): np.array([0, lowest], dtype), net.Mod(a, b, fmod=1): np.zeros(2, dtype)})

    def test_integers_past_the_floats_stay_exact(self):
        net, x = Net(), ints(2**53 + 1, 2**53, 3)
        name = net.input(x)
        net.gives({
            net.ReduceSum(name, keepdims=0): np.int64(2**54 + 4),
            net.ReduceMax(name, keepdims=0): x[0],
            net.Equal(name, x[1]): [False, True, False],
            net.Clip(name, None, x[0]): x,
            net.MatMul(name, ints(1, -1, 1)): np.int64(4),
            net.Pow(net.input(ints(3, 7)), ints(39, 22)): ints(3**39, 7**22),
        })  # fmt: skip

    @pytest.mark.parametrize("depth", [34, 1030])
    @pytest.mark.parametrize("dtype", [np.uint8, np.int8])
    def test_byte_products_never_saturate(self, depth, dtype):
        net, rng = Net(), np.random.default_rng(depth)
        a = (np.iinfo(dtype).max - rng.integers(25, size=(3, depth))).astype(dtype)
        b = (rng.integers(110, 128, (depth, 4)) * [1, -1, 1, -1]).astype(np.int8)
        net.gives({net.MatMulInteger(net.input(a), b, dtype(9)): ((a.astype(np.int64) - 9) @ b).astype(np.int32)})

    def test_quantised_padding_is_the_zero_point(self):
        net, x = Net(), np.full((1, 1, 2, 2), 200, np.uint8)
        name = net.ConvInteger(net.input(x), np.ones((1, 1, 3, 3), np.uint8), np.uint8(190), pads=[1] * 4)
        net.gives({name: np.full((1, 1, 2, 2), 40, np.int32)})

    def test_ties_round_to_even_before_the_zero_point(self):
        net, halves = Net(), F32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 400, -400])
        net.gives({
            net.QuantizeLinear(net.input(halves / 4), F32(0.25), np.int8(3)): np.int8([1, 1, 3, 3, 5, 5, 127, -128]),
            net.QuantizeLinear(net.input(halves * 7), F32(7), np.uint8(3)): np.uint8([1, 1, 3, 3, 5, 5, 255, 0]),
            net.Round(net.input(halves)): wide([-2, -2, 0, 0, 2, 2, 400, -400]),
        })  # fmt: skip

    def test_equal_elements_keep_their_order(self):
        net = Net()
        x = net.input(F32([1, 3, 3, 0, 3, 0]))
        net.gives({
            net.ArgMax(x): ints(1),
            net.ArgMax(x, select_last_index=1): ints(4),
            net.ArgMin(x): ints(3),
            net.Hardmax(x): wide([0, 1, 0, 0, 0, 0]),
        })  # fmt: skip

    @pytest.mark.parametrize("width", [16, 256])
    def test_normalising_a_small_spread_about_a_large_mean(self, width):
        # Whole numbers and a width that is a power of two make the float32 mean exact, in any order of summing.
        net, x = Net(), F32(np.random.default_rng(width).integers(-4, 5, (1, 3, width)) + 30000)
        x[0, 2] = 30000
        name, (gain, bias) = net.input(x), draw(2, width)
        net.gives({
            net.LayerNormalization(name, gain, bias): normalized(x) * gain + bias,
            net.InstanceNormalization(name, np.ones(3, F32), np.zeros(3, F32)): normalized(x),
        })  # fmt: skip

    def test_large_arguments_do_not_overflow(self):
        net, x = Net(), F32([[-1000, -90, 0, 90, 1000]])
        name, shifted = net.input(x), wide(x) - 1000
        net.gives({
            net.Softmax(name): softmax(shifted),
            net.LogSoftmax(name): shifted,
            net.ReduceLogSumExp(name): [[1000.0]],
            net.Softplus(name): [[0, 0, math.log(2), 90, 1000]],
            net.Sigmoid(name): [[0, 0, 0.5, 1, 1]],
            net.Tanh(name): np.sign(x),
            net.Gelu(name, approximate="tanh"): np.maximum(x, 0),
        })  # fmt: skip

    def test_long_sums_do_not_stall(self):
        net = Net()
        net.gives({
            net.ReduceSum(net.input(np.ones(5000, np.float16)), keepdims=0): np.float16(5000),
            net.ReduceMean(net.input(np.full(1 << 21, 0.1, F32)), keepdims=0): 0.1,
        })  # fmt: skip

    def test_a_query_with_every_key_masked_gives_zeros(self):
        net, q, (k, v) = Net(23), draw(1, 2, 3, 4), draw(2, 1, 2, 5, 4)
        mask = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)
        y = softmax(np.where(mask, wide(q) @ k.swapaxes(2, 3) / 2, -1e30)) @ v * mask.any(1, keepdims=True)
        net.gives({net.Attention(*map(net.input, (q, k, v, mask))): y})


class TestMemoryAndReruns:
    def test_outputs_share_nothing_and_survive_later_runs(self):
        net, stored = Net(), draw(2, 3)
        x, weights = net.formal(F32, [2, 3]), net.constant(stored)
        y = net.Neg(x)
        model = opdock.load(net.model(y, x, net.Identity(y), net.Reshape(x, ints(6)), weights))
        feeds = [draw(2, 3, seed=seed) for seed in range(3)]
        for array in model.run({x: feeds[0].copy()}).values():
            array[...] = 0
        results = [list(model.run({x: feed}).values()) for feed in feeds]
        assert_same(results, [[-feed, feed, -feed, feed.ravel(), stored] for feed in feeds])
        arrays = [*feeds, *itertools.chain(*results)]
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))

    def test_a_value_is_read_beside_its_own_transpose(self):
        net, x = Net(), draw(20, 20)
        y = net.Relu(net.input(x))
        net.gives({net.Neg(net.Add(y, net.Transpose(y))): -(np.maximum(x, 0) + np.maximum(x, 0).T)})

    def test_feeds_are_read_by_their_strides(self):
        net, a, b, c = Net(), draw(4, 3).T, draw(3, 8)[::-1, ::2], np.broadcast_to(draw(4), (3, 4))
        net.gives({net.Mul(net.Sub(net.input(a), net.input(b)), net.input(c)): (wide(a) - b) * c})

    def test_an_initializer_that_is_an_input_is_only_a_default(self):
        net, x, (default, other, third) = Net(), draw(2, 3), draw(3, 4, 3)
        weights = net.constant(default, net.formal(F32, [4, 3]))
        y = net.MatMul(net.input(x), net.Transpose(weights))
        model = opdock.load(net.model(y))
        assert [spec.name for spec in model.inputs] == list(net.feeds)
        for fed in None, other, third, None:
            result = model.run(net.feeds if fed is None else {**net.feeds, weights: fed})[y]
            assert_same(result, x @ (default if fed is None else fed).T)

    def test_shapes_are_worked_out_afresh(self):
        net = Net()
        x = net.formal(F32, [1, 2, "h", "w"])
        y = net.Transpose(net.Reshape(net.Reshape(x, ints(1, 2, -1)), net.Shape(x)), perm=[0, 1, 3, 2])
        model = opdock.load(net.model(y))
        feeds = [draw(1, 2, *size) for size in [(4, 6), (6, 4), (3, 8), (1, 1), (7, 9), (4, 6)]]
        assert_same([model.run({x: feed})[y] for feed in feeds], [feed.swapaxes(2, 3) for feed in feeds])

    def test_a_size_that_broadcasts_in_some_runs_only(self):
        net = Net()
        a, b = net.formal(F32, ["n"]), net.formal(F32, ["n"])
        y = net.Add(a, b)
        model = opdock.load(net.model(y))
        for left, right in (4, 4), (1, 4), (4, 1), (1, 1), (0, 1), (3, 3):
            assert_same(model.run({a: draw(left), b: draw(right)})[y], draw(left) + draw(right))

    def test_a_shape_that_is_fed_is_read_on_every_run(self):
        net = Net()
        x, shape = net.input(draw(12)), net.formal(np.int64, [2])
        y = net.Reshape(x, shape)
        model, fed = opdock.load(net.model(y)), ints(0, 0)
        for fed[:] in (3, 4), (4, 3), (-1, 2), (1, 12), (3, 4):
            assert_same(model.run({**net.feeds, shape: fed})[y], draw(12).reshape(fed))
