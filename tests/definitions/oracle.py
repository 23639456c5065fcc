"""One-node models, run by opdock and by ONNX Runtime."""

import os
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

import opdock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


@dataclass
class Fixed:
    """An input that the model stores, as it does weights."""

    contents: object


def ints(*numbers):
    return Fixed(np.array(numbers, np.int64))


def floats(*numbers):
    return Fixed(np.array(numbers, np.float32))


def draw(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def one_node(op, *inputs, outputs=1, opset=22, symbolic=False, **attributes):
    """The model and its feeds. With `symbolic`, no size of any feed is declared."""
    names = ["" if item is None else f"x{n}" for n, item in enumerate(inputs)]
    given = {name: item for name, item in zip(names, inputs, strict=True) if name}
    feeds = {name: np.asarray(item) for name, item in given.items() if not isinstance(item, Fixed)}
    stored = [numpy_helper.from_array(np.asarray(given[name].contents), name) for name in given if name not in feeds]
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{name}_{n}" for n in range(x.ndim)] if symbolic else x.shape,
        )
        for name, x in feeds.items()
    ]
    results = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(op, names, results, name="node", **attributes)
    graph = helper.make_graph([node], op, declared, list(map(helper.make_empty_tensor_value_info, results)), stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def run(op, *inputs, **options):
    """opdock's output, or the list of them if there are several."""
    model, feeds = one_node(op, *inputs, **options)
    results = list(opdock.load(model, backend="cpu").run(feeds).values())
    return results if len(results) > 1 else results[0]


def onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_agrees(op, *inputs, **options):
    """Holds opdock to ONNX Runtime's results, with sizes declared and with sizes left open."""
    expected = onnx_runtime(*one_node(op, *inputs, **options))
    for symbolic in (False, True):
        model, feeds = one_node(op, *inputs, symbolic=symbolic, **options)
        for actual, wanted in zip(opdock.load(model, backend="cpu").run(feeds).values(), expected, strict=True):
            assert_same(actual, wanted)
