import numpy as np
import pytest

import opdock
from npu.chips import load, node, noise

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("op", ["MatMul", "Add"])
def test_float32_is_refused_under_exact(op):
    feeds = {"x": noise(4, 4)}
    with pytest.raises(opdock.Error, match=r"'the y'.*no float32.*precision=\"fast\""):
        load([node(op, "x x", "y")], feeds, precision="exact")


def test_float32_inside_a_float16_model_stays_exact():
    feeds = {"x": np.float16([[60000, 1, 0.001]])}
    nodes = [node("Cast", "x", "w", to=1), node("Mul", "w w", "s"), node("Concat", "s w", "y", axis=1)]
    wide = feeds["x"].astype(np.float32)
    np.testing.assert_array_equal(load(nodes, feeds, precision="exact").run(feeds)["y"], np.hstack([wide * wide, wide]))


def test_fast_really_rounds_to_float16():
    feeds = {"x": np.float32([[2049]])}
    assert load([node("MatMul", "x w", "y")], feeds, {"w": np.float32([[1]])}).run(feeds)["y"] == 2048


TWO_LAYERS = [node("MatMul", "x v", "hidden"), node("MatMul", "hidden w", "y")]


def layers(dtype, precision="fast"):
    weights = {"v": np.full((16, 16), 100, dtype), "w": np.full((16, 16), 1 / 1024, dtype)}
    return load(TWO_LAYERS, {"x": np.ones((16, 16), dtype)}, weights, precision=precision)


@pytest.mark.parametrize(("size", "tensor"), [(100, "hidden"), (70000, "x")])
def test_an_overflow_in_a_float32_model_is_an_error_that_names_the_layer(size, tensor):
    model = layers(np.float32)
    with pytest.raises(opdock.Error, match=f"node 'the hidden' .MatMul.: float16 overflow: the tensor '{tensor}'"):
        model.run({"x": np.full((16, 16), size, np.float32)})
    assert (model.run({"x": np.ones((16, 16), np.float32)})["y"] == 25).all()


def test_an_overflow_in_a_float16_model_is_infinity_and_a_warning():
    with pytest.warns(RuntimeWarning, match="node 'the hidden' .MatMul.: float16 overflow"):
        result = layers(np.float16, "exact").run({"x": np.full((16, 16), 100, np.float16)})
    assert np.isposinf(result["y"]).all()


def test_an_infinite_input_is_no_overflow():
    assert np.isposinf(layers(np.float32).run({"x": np.full((16, 16), np.inf, np.float32)})["y"]).all()


def test_a_weight_beyond_float16_is_refused_when_loading():
    with pytest.raises(opdock.Error, match=r"node 'the y'.*float16 overflow: a constant holds 100000"):
        load([node("MatMul", "x w", "y")], {"x": noise(2, 2)}, {"w": np.float32([[1, 2], [1e5, 3]])})


@pytest.mark.parametrize("spelling", ["added", "selected", "shared"])
def test_a_mask_of_float32s_lowest_value_gives_no_nan(spelling):
    feeds = {"q": noise(3, 20, 8), "k": noise(3, 8, 300), "v": noise(3, 300, 8), "keep": np.ones((3, 1, 300), "f")}
    feeds["keep"][0, :, :280] = feeds["keep"][1] = 0  # whole blocks of keys, and every key
    masking = [node("Sub", "one keep", "drop"), node("Mul", "drop lowest", "mask"), node("Add", "s mask", "masked")]
    if spelling == "selected":
        masking = [node("Cast", "keep", "kept", to=9), node("Where", "kept s lowest", "masked")]
    nodes = [node("MatMul", "q k", "s"), *masking, node("Softmax", "masked", "p"), node("MatMul", "p v", "y")]
    outputs = "y p" if spelling == "shared" else "y"
    model = load(nodes, feeds, {"one": np.float32(1), "lowest": LOWEST}, outputs=outputs)
    scores = np.where(feeds["keep"], feeds["q"] @ feeds["k"], LOWEST).astype(np.float64)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    np.testing.assert_allclose(model.run(feeds)["y"], powers / powers.sum(-1, keepdims=True) @ feeds["v"], atol=1e-2)
