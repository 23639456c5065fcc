"""Profiles to test with, and ways to see what the NPU made of a model."""

import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

import opdock
from opdock.tools.observe import observe

SMALLEST = Path(__file__).with_name("profiles") / "smallest-v1.toml"


def profile_text(name="edge", **changes):
    """A built-in profile, with the last line that sets each key changed."""
    text = (files("opdock_npu") / "profiles" / f"{name}.toml").read_text()
    for key, value in changes.items():
        *_, line = re.finditer(rf"^{key} = .*", text, re.MULTILINE)
        text = text[: line.start()] + ("" if value is None else f"{key} = {value}") + text[line.end() :]
    return text


def chip(folder, name="edge", **changes):
    """The backend for a changed profile."""
    path = folder / f"{len(list(folder.iterdir()))}.toml"
    path.write_text(profile_text(name, **changes))
    return f"emulated_npu:{path}"


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], name=f"the {output}", **attributes)


def model_of(nodes, feeds, constants=None, outputs="y"):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    graph = helper.make_graph(nodes, "test", inputs, results, stored)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def load(nodes, feeds, constants=None, backend="emulated_npu", precision="fast", outputs="y"):
    return opdock.load(model_of(nodes, feeds, constants, outputs), backend=backend, precision=precision)


def launch_of(model, feeds):
    runner, inputs = model.prepare(feeds)
    (launch,) = runner.bind(inputs)[1].launches
    return launch


def counters(model, feeds):
    return [seen.trace.counters for seen in observe(model, feeds)]


def command(*words, folder=None):
    program = Path(sys.executable).with_name("opdock")
    done = subprocess.run([program, *words], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def noise(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def relative_error(result, expected):
    return np.linalg.norm(result.astype(np.float64) - expected) / np.linalg.norm(expected)
