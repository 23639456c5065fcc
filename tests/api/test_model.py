import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import opdock

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def load(text, backend="cpu"):
    return opdock.load(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}'), backend)


def affine(backend="cpu"):
    signature = "g (float[n, 3] x, float[3] b, float k = {2}) => (float[n, 3] y, float[3] z)"
    return load(signature + "{s = Mul(x, k) y = Add(s, b) z = Neg(b)}", backend)


def test_specs_go_by_name_or_position():
    model = affine()
    assert model.inputs["b"] is model.inputs[1]
    assert (model.outputs["z"].nbytes, model.outputs["y"].size, "x" in model.inputs) == (12, None, True)
    with pytest.raises(opdock.InputError, match="no 'w' among x, b"):
        model.inputs["w"]


def test_repeated_runs_check_what_differs_and_return_new_arrays():
    model, b = affine(), X[1]
    results = [
        model.run({"x": x, "b": b})["y"] for x in (X, X + 1, X[:1], X.T.copy().T, X.astype(">f4"), X.astype(np.int8))
    ]
    for result, x in zip(results, (X, X + 1, X[:1], X, X, X), strict=True):
        assert_array_equal(result, 2 * x + b)
    assert_array_equal(model.run({"x": X, "b": b, "k": np.array(3, np.float32)})["y"], 3 * X + b)
    for feeds in ({"x": X, "b": b, "c": b}, {"x": X}, {"x": X, "b": X}, {"x": X / np.float64(3), "b": b}, [X, b]):
        with pytest.raises(opdock.InputError):
            model.run(feeds)


def test_a_bound_model_reads_and_writes_the_callers_tensors(backend):
    x, y = opdock.tensor(X, backend=backend), opdock.zeros((2, 3), backend=backend)
    bound = affine(backend).bind({"x": x}, [y])
    assert bound.inputs[0].storage is x.storage
    assert (bound.outputs.names, y.name) == (["y", "z"], "")
    with pytest.raises(opdock.InputError, match="until the model has run"):
        bound.outputs["z"].numpy()
    bound.run()
    assert_array_equal(y, 2 * X)
    bound.inputs["b"].write(1)
    bound.run(opdock.Stream(backend))
    assert_array_equal(y, 2 * X + 1)
    assert_array_equal(bound.outputs["z"], [-1, -1, -1])


def test_arrays_and_views_bind_too(backend):
    x, y = X.T.copy(), np.zeros((2, 3), np.float32)
    bound = affine(backend).bind({0: x.T, "k": np.array(3, np.float32)}, {"y": y})
    x += 1
    with opdock.Stream(backend) as stream:
        bound.run(stream)
    assert_array_equal(y, 3 * (X + 1))


def test_a_bound_model_can_be_captured():
    bound, stream = affine().bind([X]), opdock.Stream()
    with stream.capture() as captured:
        bound.run()
        result = bound.outputs["y"] + 1
    captured.replay()
    assert_array_equal(result, 2 * X + 1)


@pytest.mark.parametrize(
    ("inputs", "outputs", "reason"),
    [
        (None, None, "no fixed shape"),
        ({"w": X}, None, "no 'w'"),
        ([X.T], None, "input 'x' must be"),
        ([X.astype(float)], None, "input 'x' must be"),
        ([X], [X[:1].copy()], "output 'y' must be"),
        ([X], {"z": X[0]}, "partly overlaps"),
    ],
)
def test_bindings_that_do_not_fit_are_refused(inputs, outputs, reason):
    with pytest.raises(opdock.InputError, match=reason):
        affine().bind(inputs, outputs)


def test_a_tensor_on_another_device_is_refused(device):
    with pytest.raises(opdock.InputError, match="not loaded for"):
        affine().bind([opdock.tensor(X, backend=device)])


def test_shapes_that_depend_on_data_run_but_do_not_bind():
    model = load("g (float[6] x, int64[2] shape) => (float[?, ?] y) {y = Reshape(x, shape)}")
    for shape in ([2, 3], [2, 3], [3, 2]):
        assert model.run({"x": X.ravel(), "shape": np.array(shape)})["y"].shape == tuple(shape)
    with pytest.raises(opdock.UnsupportedError, match="depends on data"):
        model.bind()
