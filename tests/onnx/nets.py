"""Small ONNX models, written as expressions: `net.Relu(net.Add(net.input(x), bias))`."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import opdock

F32 = np.float32
_SERIALS = itertools.count()


def draw(*shape, seed=None, dtype=F32):
    return np.random.default_rng(shape if seed is None else seed).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def decoded(item):
    """An input or an expected output of one of ONNX's node tests."""
    if item is None or isinstance(item, list):
        return item
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


class Net:
    """An operator's inputs are names, None, or arrays, which become initializers."""

    def __init__(self, opset=21):
        self.opset = opset
        self.nodes, self.inputs, self.initializers, self.feeds = [], [], [], {}

    def input(self, array, shape=None, name=None):
        array = np.asarray(array)
        name = self.formal(array.dtype, array.shape if shape is None else shape, name)
        self.feeds[name] = array
        return name

    def formal(self, dtype=None, shape=None, name=None):
        """An input without a feed."""
        self.inputs.append(_declared(name or f"x{next(_SERIALS)}", dtype, shape))
        return self.inputs[-1].name

    def constant(self, array, name=None):
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name or f"c{next(_SERIALS)}"))
        return self.initializers[-1].name

    def node(self, op, *inputs, outputs=1, **attributes):
        domain, _, op = op.rpartition(".")
        names = [item if isinstance(item, str) else "" if item is None else self.constant(item) for item in inputs]
        made = [f"{op}{next(_SERIALS)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, names, made, domain=domain, **attributes))
        return made[0] if outputs == 1 else made

    def __getattr__(self, op):
        return lambda *inputs, **keywords: self.node(op, *inputs, **keywords)

    def graph(self, *outputs):
        """An output is a name, or `(name, dtype, shape)`."""
        declared = [_declared(item) if isinstance(item, str) else _declared(*item) for item in outputs]
        return helper.make_graph(self.nodes, "net", self.inputs, declared, self.initializers)

    def model(self, *outputs, functions=()):
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in sorted(domains))]
        return helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10, functions=functions)

    def run(self, *outputs, **options):
        """The outputs on opdock, as a list."""
        before = {name: array.copy() for name, array in self.feeds.items()}
        results = list(opdock.load(self.model(*outputs), **options).run(self.feeds).values())
        assert_same(list(self.feeds.values()), list(before.values()), rtol=0, atol=0)
        return results

    def gives(self, outputs, **tolerances):
        """Checks outputs against their values, with those in float64 standing for float32."""
        wanted = [np.asarray(value) for value in outputs.values()]
        wanted = [value.astype(F32) if value.dtype == np.float64 else value for value in wanted]
        assert_same(self.run(*outputs), wanted, **tolerances)

    def matches_onnxruntime(self, *outputs, **tolerances):
        assert_same(self.run(*outputs), session(self.model(*outputs)).run(None, self.feeds), **tolerances)


def _declared(name, dtype=None, shape=None):
    if dtype is None:
        return onnx.ValueInfoProto(name=name)
    return helper.make_tensor_value_info(name, code(dtype), shape)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def assert_same(actual, wanted, rtol=1e-4, atol=1e-5):
    """Types and shapes exactly, and all values but floats too."""
    if isinstance(wanted, list):
        assert len(actual) == len(wanted)
        for ours, theirs in zip(actual, wanted, strict=True):
            assert_same(ours, theirs, rtol, atol)
        return
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    if "float" in wanted.dtype.name:
        np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), rtol, atol)
    else:
        np.testing.assert_array_equal(actual, wanted)
