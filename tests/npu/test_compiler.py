"""What the conformance suite cannot see: formats, small buffers, and chains of layers."""

import json
import zlib

import numpy as np
import onnxruntime
import pytest

import opdock
from npu.chips import SMALLEST, chip, command, launch_of, load, model_of, node, noise, relative_error
from opdock.tools.observe import observe
from opdock_npu import program
from opdock_npu.compiler.formats import Format


@pytest.mark.parametrize(("dtype", "c0"), [(np.float16, 16), (np.int8, 32)])
def test_the_blocked_formats_are_as_documented(dtype, c0):
    image = (np.arange(18 * 35 * 2 * 3) % 100 + 1).astype(dtype).reshape(18, 35, 2, 3)
    blocks, (n, c, h, w) = -(-35 // c0), np.indices(image.shape)
    expected = np.zeros((18, blocks, 2, 3, c0), dtype)
    expected[n, c // c0, h, w, c % c0] = image
    np.testing.assert_array_equal(Format.NC1HWC0.pack(image).ravel(), expected.ravel())
    expected = np.zeros((blocks * 2 * 3, 2, 16, c0), dtype)
    expected[(c // c0 * 2 + h) * 3 + w, n // 16, n % 16, c % c0] = image
    np.testing.assert_array_equal(Format.FRACTAL_Z.pack(image).ravel(), expected.ravel())
    matrix, (row, column) = image[..., 0, 0], np.indices((18, 35))
    expected = np.zeros((blocks, 2, 16, c0), dtype)
    expected[column // c0, row // 16, row % 16, column % c0] = matrix
    np.testing.assert_array_equal(Format.FRACTAL_NZ.pack(matrix).ravel(), expected.ravel())


def test_a_layer_writes_its_blocks_with_zero_padding():
    feeds, weights = {"x": noise(30, 8)}, {"v": noise(8, 27), "w": noise(27, 5)}
    launch = launch_of(load([node("MatMul", "x v", "h"), node("MatMul", "h w", "y")], feeds, weights), feeds)
    device = opdock.tensor(feeds["x"], backend="emulated_npu")
    workspace = opdock.tensor(np.full(launch.workspace_size // 2, np.nan, np.float16), backend="emulated_npu")
    result = opdock.tensor(np.zeros((30, 5), np.float32), backend="emulated_npu")
    hidden = launch.trace([device.buffer, result.buffer], workspace.buffer, capture=True)[0].outputs[0]
    assert relative_error(hidden, feeds["x"] @ weights["v"]) < 1e-3
    np.testing.assert_array_equal(workspace.numpy(), Format.FRACTAL_NZ.pack(hidden.astype(np.float16)).ravel())


def convolutional():
    nodes = [
        node("Conv", "x stem bias", "a", pads=[1, 2, 0, 1], strides=[2, 1]),
        node("Relu", "a", "b"),
        node("Conv", "b depthwise", "c", group=42, pads=[2] * 4, dilations=[2, 2]),
        node("Conv", "c grouped", "d", group=2),
        node("Add", "d b", "e"),
        node("Concat", "e c", "f", axis=1),
        node("Resize", "f  scales", "g", mode="linear"),
        node("Pad", "g pads", "h", mode="reflect"),
        node("AveragePool", "h", "i", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Transpose", "i", "j", perm=[0, 2, 3, 1]),
        node("MaxPool", "j", "k", kernel_shape=[2, 3], strides=[1, 2]),
        node("Softmax", "k", "y", axis=2),
    ]
    nodes[6].input.insert(1, "")
    constants = {
        "stem": noise(42, 5, 3, 3) / 7,
        "bias": noise(42),
        "depthwise": noise(42, 1, 3, 3) / 3,
        "grouped": noise(42, 21, 1, 1) / 5,
        "scales": np.float32([1, 1, 1.5, 2]),
        "pads": np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
    }
    return nodes, {"x": noise(2, 5, 9, 7)}, constants


def transformer():
    heads = [
        part
        for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
        for part in (
            node("MatMul", f"n w{name}", f"{name}0"),
            node("Reshape", f"{name}0 split", f"{name}1"),
            node("Transpose", f"{name}1", name, perm=order),
        )
    ]
    nodes = [
        node("LayerNormalization", "x gain", "n"),
        *heads,
        node("MatMul", "q k", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "p"),
        node("MatMul", "p v", "mixed"),
        node("Transpose", "mixed", "t", perm=[0, 2, 1, 3]),
        node("Reshape", "t joined", "o"),
        node("MatMul", "o wq", "z"),
        node("Gelu", "z", "u"),
        node("Add", "u n", "y"),
    ]
    constants = {f"w{name}": noise(60, 60, seed=seed) / 12 for seed, name in enumerate("qkv")}
    constants |= {"gain": noise(60), "split": np.int64([2, 45, 3, 20]), "joined": np.int64([2, 45, 60])}
    return nodes, {"x": noise(2, 45, 60), "mask": noise(2, 1, 1, 45)}, constants


@pytest.fixture(params=["server", "edge", "smallest", "odd"])
def backend(request, tmp_path):
    if request.param == "odd":
        sizes = {"staging": 9001, "left": 1500, "right": 1999, "accumulator": 3001, "vector": 9999}
        return chip(tmp_path, cores=5, float16=[8, 24, 40], int8=[32, 8, 8], double_buffering="false", **sizes)
    return f"emulated_npu:{SMALLEST if request.param == 'smallest' else request.param}"


@pytest.mark.parametrize("network", [convolutional, transformer])
def test_a_network_is_right_on_every_chip(backend, network):
    nodes, feeds, constants = network()
    (expected,) = onnxruntime.InferenceSession(model_of(nodes, feeds, constants).SerializeToString()).run(None, feeds)
    model = load(nodes, feeds, constants, backend)
    assert relative_error(model.run(feeds)["y"], expected) < 2e-3
    wanted = "float16 NC1HWC0" if network is convolutional else "float16 FRACTAL_NZ"
    assert wanted in {step.layout for step in launch_of(model, feeds).program.steps}


def test_attention_and_epilogues_are_fused():
    nodes, feeds, constants = transformer()
    steps = launch_of(load(nodes, feeds, constants), feeds).program.steps
    assert [step.op for step in steps] == ["Normalize", "MatMul", "MatMul", "MatMul", "DotProductAttention", "MatMul"]


def test_kernels_conform_when_nothing_fits_the_buffers():
    subjects = ["ConvInteger/*", "MatMulInteger/*", "DotProductAttention/float16", "LayerNormalization/float16"]
    subjects += ["Softmax/float16", "ReduceSum/float16", "MaxPool/uint8", "fused/float16"]
    options = [word for subject in subjects for word in ("--only", subject)]
    report = json.loads(command("conformance", "--backend", f"emulated_npu:{SMALLEST}", "--json", *options))
    assert report["passed"] > 100
    assert report["failed"] == 0


def test_integer_sums_are_exact_beyond_float32():
    feeds = {"a": np.full((3, 20001), 255, np.uint8), "b": np.full((20001, 2), -127, np.int8)}
    feeds["a"][:, ::3] = 254
    expected = feeds["a"].astype(np.int64) @ feeds["b"]
    assert (expected.astype(np.float32) != expected).all()
    model = load([node("MatMulInteger", "a b", "y")], feeds, precision="exact")
    np.testing.assert_array_equal(model.run(feeds)["y"], expected)


def test_what_it_refuses_goes_to_cpu_with_a_reason():
    feeds = {"x": noise(4, 32), "i": np.int64([3, 1])}
    nodes = [node("Relu", "x", "r"), node("Gather", "r i", "g"), node("Softmax", "g", "y")]
    with pytest.raises(opdock.Error, match=r"'the g'.*known when compiling.*emulated_npu:edge,cpu"):
        load(nodes, feeds, backend="emulated_npu:edge")
    seen = observe(load(nodes, feeds, backend="emulated_npu,cpu"), feeds)
    assert [item.step.backend for item in seen] == ["emulated_npu", "cpu", "emulated_npu"]


def test_a_program_past_the_limit_is_refused():
    spec = opdock.TensorSpec(np.float16, (4096, 4096))
    with pytest.raises(opdock.Error, match=r"MatMul.*past 4,000,000 instructions"):
        opdock.plan("MatMul", spec, spec, backend=f"emulated_npu:{SMALLEST}")


def test_a_known_index_out_of_range_names_its_node():
    feeds = {"x": noise(4, 32)}
    with pytest.raises(opdock.Error, match=r"'the y'.*index 4 is out of range"):
        load([node("Gather", "x i", "y")], feeds, {"i": np.int64([0, 4])}).run(feeds)


@pytest.fixture
def saved(tmp_path):
    nodes, feeds, constants = transformer()
    model = load(nodes, feeds, constants)
    expected = model.run(feeds)["y"]
    return model, tmp_path / "model.opdock", feeds, expected


def test_a_saved_model_runs_without_compiling(saved, monkeypatch):
    model, path, feeds, expected = saved
    model.save(path)
    monkeypatch.delattr(program, "assemble")
    np.testing.assert_array_equal(opdock.load(path).run(feeds)["y"], expected)


def test_a_saved_model_is_compiled_anew_for_another_chip(saved):
    model, path, feeds, expected = saved
    model.save(path)
    assert relative_error(opdock.load(path, backend=f"emulated_npu:{SMALLEST}").run(feeds)["y"], expected) < 2e-3


@pytest.mark.parametrize("damage", ["garbage", "a flag"])
def test_a_damaged_stream_is_compiled_anew(saved, damage):
    model, path, feeds, expected = saved
    code, streams = launch_of(model, feeds).simulation.code, model.targets[0].options.saved
    (key,) = streams
    streams[key] = b"garbage" if damage == "garbage" else zlib.compress(np.delete(code, 1).tobytes())
    model.save(path)
    np.testing.assert_array_equal(opdock.load(path).run(feeds)["y"], expected)
