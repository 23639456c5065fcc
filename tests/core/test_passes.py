"""Each pass fires where it should, and changes no result."""

import numpy as np
import pytest

from opdock.ir import dims
from opdock.ir.dims import Sizes
from opdock.plugin import Allocation, Arena
from spelled import RNG, check, noise, spell, steps

LAYER_NORM = """
    m = ReduceMean(x, last)  d = Sub(x, m)  s = Pow(d, two)  v = ReduceMean(s, last)
    e = Add(v, small)  r = Sqrt(e)  n = Div(d, r)  y = Mul(n, gain)
"""
NUMBERS = {"last": [-1], "two": np.float32(2), "small": np.float32(1e-5)}


def operators(loaded):
    return [step.op for step in steps(loaded)]


def test_a_spelled_layer_norm_is_one_step():
    inputs = {"x": noise(5, 40)}
    assert operators(check(spell(LAYER_NORM, inputs, {**NUMBERS, "gain": noise(40)}), inputs)) == ["Normalize"]


def test_a_pattern_keeps_what_others_read():
    inputs = {"x": noise(5, 40)}
    check(spell(LAYER_NORM, inputs, {**NUMBERS, "gain": noise(40)}, "y, d, r"), inputs)


def test_bias_residual_and_activation_join_the_product():
    inputs = {"x": noise(9, 20)}
    model = spell("p = Gemm(x, w, b) s = Add(p, x) y = Gelu(s)", inputs, {"w": noise(20, 20), "b": noise(20)})
    assert operators(check(model, inputs)) == ["MatMul"]


def test_each_of_two_products_keeps_its_own_epilogue():
    inputs = {"x": noise(9, 20)}
    body = "a = MatMul(x, v) b = Relu(a) c = MatMul(x, w) d = Neg(c) y = Add(b, d)"
    loaded = check(spell(body, inputs, {"v": noise(20, 20), "w": noise(20, 20)}), inputs)
    assert [step.epilogue for step in steps(loaded)] == ["Max", "Neg Add"]


def test_transposes_between_convolutions_cost_nothing():
    inputs = {"x": noise(1, 6, 7, 8)}
    body = """
        a = Transpose<perm=[0,3,1,2]>(x)  b = Conv(a, w)  c = Transpose<perm=[0,2,3,1]>(b)  d = Add(c, bias)
        e = Relu(d)  f = Transpose<perm=[0,3,1,2]>(e)  g = Conv(f, w)  h = Transpose<perm=[0,2,3,1]>(g)  y = Add(h, e)
    """
    assert operators(check(spell(body, inputs, {"w": noise(8, 8, 1, 1), "bias": noise(8)}), inputs)) == ["Conv"] * 2


@pytest.mark.parametrize(("outputs", "rows"), [("y", 1), ("y, n", 30)])
def test_only_the_token_that_is_read_is_computed(outputs, rows):
    inputs = {"x": noise(2, 30, 16)}
    body = "a = MatMul(x, w) b = Add(a, x) n = LayerNormalization(b, gain) y = Gather<axis=1>(n, index)"
    loaded = check(spell(body, inputs, {"w": noise(16, 16), "gain": noise(16), "index": -2}, outputs), inputs)
    assert steps(loaded)[0].outputs[0].shape == (2, rows, 16)


def test_a_slice_along_a_normalised_axis_needs_all_of_it():
    inputs = {"x": noise(30, 16)}
    check(
        spell("a = MatMul(x, w) s = Softmax(a) y = Gather<axis=1>(s, i)", inputs, {"w": noise(16, 16), "i": 3}), inputs
    )


@pytest.mark.parametrize("outputs", ["y", "y, a", "y, c"])
def test_concat_inputs_are_written_in_place_and_still_read(outputs):
    inputs = {"x": noise(7, 12)}
    body = "a = MatMul(x, w) b = Relu(x) c = Concat<axis=1>(a, b, a) d = Pad(c, pads) e = Softmax(a) y = Concat<axis=1>(d, e)"  # noqa: E501
    check(spell(body, inputs, {"w": noise(12, 5), "pads": [0, 1, 0, 2]}, outputs), inputs)


def test_a_qdq_network_stays_on_integers():
    inputs = {"x": noise(1, 8, 6, 6, dtype=np.uint8)}
    body = """
        a = DequantizeLinear(x, s, z)  b = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)  c = QuantizeLinear(b, s, z)
        d = DequantizeLinear(c, s, z)  e = Flatten(d)  f = DequantizeLinear<axis=0>(w, scales)  y = Gemm<transB=1>(e, f)
    """
    constants = {"s": np.float32(0.1), "z": np.uint8(9), "w": noise(5, 72, dtype=np.int8), "scales": noise(5) ** 2}
    loaded = check(spell(body, inputs, constants), inputs)
    assert operators(loaded)[-1] == "MatMulInteger"
    assert all(step.outputs[0].dtype != np.float32 for step in steps(loaded)[:-1])


def test_weights_that_stay_float_are_dequantised_once():
    inputs = {"x": noise(3, 20)}
    constants = {"w": noise(20, 5, dtype=np.int8), "s": np.float32(0.1)}
    assert operators(check(spell("f = DequantizeLinear(w, s) y = MatMul(x, f)", inputs, constants), inputs)) == [
        "MatMul"
    ]


@pytest.mark.parametrize("centered", [False, True])
def test_live_allocations_never_overlap(centered):
    length = dims.symbol("length")
    items = [Allocation(int(RNG.integers(1, 300)) * (length if n % 2 else 1)) for n in range(60)]
    uses = [[item, *(items[RNG.integers(max(n - 6, 0), n + 1)] for _ in range(2))] for n, item in enumerate(items)]
    last = {item: n for n, step in enumerate(uses) for item in step}
    arena = Arena(uses, centered=centered)
    for sizes in (Sizes({"length": 1}), Sizes({"length": 1001})):
        offsets = arena.offsets(sizes)
        assert offsets[-1] < sum(sizes[item.nbytes] + 64 for item in items) / 2
        for now in range(len(items)):
            live = sorted((offsets[arena.slot_of[i]], sizes[i.nbytes]) for i in items[: now + 1] if last[i] >= now)
            ends = [start + size for start, size in live]
            assert all(end <= start for end, (start, _) in zip(ends, [*live[1:], (offsets[-1], 0)], strict=True))
