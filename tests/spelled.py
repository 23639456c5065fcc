"""Small models from ONNX's text syntax, checked against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import opdock

RNG = np.random.default_rng(0)


def noise(*shape, dtype=np.float32):
    if np.dtype(dtype).kind in "iu":
        return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return RNG.standard_normal(shape).astype(dtype)


def spell(body, inputs, constants=(), outputs="y", shapes=()):
    """`shapes` declares some inputs' shapes in place of those of their examples."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g () => ({outputs}) {{ {body} }}')
    for name, array in inputs.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, dict(shapes).get(name, array.shape)))
    for name, array in dict(constants).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def expected(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def error(result, reference):
    assert result.shape == reference.shape
    reference = reference.astype(np.float64)
    return np.linalg.norm(result - reference) / max(np.linalg.norm(reference), 1e-300)


def steps(loaded):
    return [step for section in loaded.runner.plans[0].pipeline.sections for step in section.program.steps]


def kernels(loaded):
    return [step.kernel for step in steps(loaded)]


def check(model, inputs, bound=2e-6, **options):
    loaded = opdock.load(model, backend="cpu", **options)
    for result, reference in zip(loaded.run(inputs).values(), expected(model, inputs), strict=True):
        assert error(result, reference) <= bound
    return loaded
