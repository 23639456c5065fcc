"""What the conformance suite's sizes do not reach, and how kernels are shared."""

import math

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import opdock
from opdock.conformance.case import Call
from opdock_opencl.tiling import Tile, Tiling

from .kernel_cases import check, fed, weights
from .programs import model, noise

CPU, GPU = Tiling.for_cpu(8), Tiling.for_gpu(256)
ONE_ROW = Call("MatMul", fed(1, 70), weights(70, 261))
TWO_PASSES = Call("ReduceMax", fed(3, 70001), axes=[1])
PADDED_CONV = Call("Conv", fed(1, 19, 9, 11), weights(70, 19, 3, 3), pads=[1] * 4)
SHAPED = {
    "one-row": (CPU, ONE_ROW),
    "one-row-gpu": (GPU, ONE_ROW),
    "narrow": (CPU, Call("MatMul", fed(301, 70), weights(70, 13))),
    "two-passes": (CPU, TWO_PASSES),
    "two-passes-gpu": (GPU, TWO_PASSES),
    "staged": (GPU, PADDED_CONV),
    "unstaged": (Tiling(4, 64, 1, Tile(4, 2, 8, 8)), PADDED_CONV),
    "many-tiles-gpu": (GPU, Call("DotProductAttention", fed(2, 37, 70), fed(2, 131, 70), fed(2, 131, 67), scale=0.1)),
}


@pytest.mark.parametrize("name", SHAPED)
def test_tilings(name, device, monkeypatch):
    tiling, call = SHAPED[name]
    monkeypatch.setattr(device, "tiling", tiling)
    check(call, name)


def test_a_long_sum_stays_accurate():
    x = np.full(1 << 23, 0.1, np.float32)
    summed = opdock.load(model("(float[n] x) => (float[1] y) { y = ReduceSum(x) }"), backend="opencl")
    np.testing.assert_allclose(summed.run({"x": x})["y"], x.sum(dtype=np.float64), rtol=5e-6)


def test_erf_is_within_two_ulps():
    x = np.concatenate([np.linspace(-6, 6, 200001), np.geomspace(1e-30, 1, 1001)]).astype(np.float32)
    y = opdock.load(model("(float[n] x) => (float[n] y) { y = Erf(x) }"), backend="opencl").run({"x": x})["y"]
    expected = np.array([math.erf(number) for number in x.tolist()])
    assert (np.abs(y - expected) <= 2 * np.spacing(np.abs(y))).all()


def test_fast_halves_weights_of_any_magnitude():
    a, b = noise(9, 128), noise(128, 64) * np.geomspace(1e-30, 1e30, 64, dtype=np.float32)
    b[:, 5] = 0
    layer = model("(float[9, 128] a) => (float[9, 64] y) { y = MatMul(a, b) }", b=b)
    y, expected = opdock.load(layer, backend="opencl", precision="fast").run({"a": a})["y"], a.astype(np.float64) @ b
    assert (np.linalg.norm(y - expected, axis=0) <= 1e-3 * np.linalg.norm(expected, axis=0)).all()
    specs = opdock.TensorSpec(a.dtype, a.shape), opdock.TensorSpec(b.dtype, b.shape)
    exact, fast = (
        opdock.plan("MatMul", *specs, constants={"B": b}, backend="opencl", precision=precision).memory.persistent
        for precision in ("exact", "fast")
    )
    assert fast < 0.52 * exact


def test_fast_keeps_weights_that_are_not_finite():
    b = np.array([[np.inf, 1, np.nan], [1, 2, 1]], np.float32)
    layer = model("(float[2, 2] a) => (float[2, 3] y) { y = MatMul(a, b) }", b=b)
    y = opdock.load(layer, backend="opencl", precision="fast").run({"a": np.ones((2, 2), np.float32)})["y"]
    np.testing.assert_array_equal(y, [[np.inf, 3, np.nan]] * 2)


def test_other_shapes_strides_and_literals_need_no_build(device, monkeypatch):
    def run(rows, depth, columns, slope):
        signature = f"(float[{rows}, {depth}] a) => (float[{rows}, {columns}] y)"
        a, b = noise(rows, depth), noise(depth, columns)
        layer = model(f"{signature} {{ p = MatMul(a, b)  y = LeakyRelu<alpha={slope}>(p) }}", b=b)
        y = opdock.load(layer, backend="opencl").run({"a": a})["y"]
        np.testing.assert_allclose(y, np.where(a @ b < 0, a @ b * slope, a @ b), atol=1e-4)

    run(7, 33, 70, 0.1)
    monkeypatch.setattr(device, "_compile", None)
    run(130, 64, 200, 0.3)


def test_minilm_at_any_length_with_one_build(device, monkeypatch):
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ours, theirs = opdock.load(file, backend="opencl"), onnxruntime.InferenceSession(file)
    monkeypatch.setattr(device, "_compile", None)
    monkeypatch.setattr(device, "upload", None)
    for shape in ((1, 128), (3, 17), (1, 1), (1, 128)):
        ids = np.random.default_rng(shape).integers(1000, 20000, shape)
        mask = (np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None]).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        (result,), (expected,) = ours.run(feeds).values(), theirs.run(None, feeds)
        assert np.linalg.norm(result - expected) <= 1e-4 * np.linalg.norm(expected)
