import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import opdock
from npu.chips import launch_of, relative_error
from opdock.tools.observe import observe
from plugin.resnet import resnet50


def reference(model, feeds):
    """Without optimisation, ONNX Runtime computes each quantised layer as its QDQ nodes spell it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


@pytest.fixture(scope="module")
def resnet():
    return resnet50()


def test_resnet50_in_float16(resnet):
    source, feeds = resnet
    (result,) = opdock.load(source, backend="emulated_npu", precision="fast").run(feeds).values()
    assert 1e-5 < relative_error(result, reference(source, feeds)[0]) < 1e-2


def test_minilm_in_float16_with_padding():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = opdock.load(path, backend="emulated_npu,cpu", precision="fast")
    for length in (37, 8):
        ids = np.random.default_rng(length).integers(1000, 20000, (3, length))
        mask = (np.arange(length) < np.array([[length], [5], [0]])).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        assert relative_error(model.run(feeds)["last_hidden_state"], reference(path, feeds)[0]) < 1e-2
    steps = [seen.step for seen in observe(model, feeds)]
    on_cpu = [step for step in steps if step.backend == "cpu"]
    assert steps[: len(on_cpu)] == on_cpu
    assert {name.rsplit("/")[-1].split("_")[0] for step in on_cpu for name in step.sources} <= {
        "Gather",
        "Cast",
        "Unsqueeze",
    }


def worst_layer_errors(model, feeds):
    """In quantisation steps, with each layer of the reference given the NPU's own inputs. Then the final result."""
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [n.output[0] for n in model.graph.node if n.op_type == "QuantizeLinear" and n.input[0] not in weights]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    results = opdock.load(model, backend="emulated_npu", precision="exact").run(feeds)
    for node in model.graph.node:
        node.input[:] = [f"given {name}" if name in names else name for name in node.input]
    given = {f"given {name}": results[name] for name in names}
    for name, array in given.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    expected = reference(model.SerializeToString(), feeds | given)[-len(names) :]
    errors = [np.abs(results[name].astype(int) - right).max() for name, right in zip(names, expected, strict=True)]
    return errors, next(iter(results.values()))


def test_resnet50_in_int8_is_within_one_step_at_every_layer(resnet, tmp_path):
    source, feeds = resnet

    class Samples(quantization.CalibrationDataReader):
        remaining = iter([feeds])

        def get_next(self):
            return next(self.remaining, None)

    path = tmp_path / "int8.onnx"
    quantization.quantize_static(onnx.load_from_string(source), path, Samples(), per_channel=True)
    model = opdock.load(path, backend="emulated_npu")
    products = [step.op for step in launch_of(model, feeds).program.steps if step.kernel.startswith("matrix")]
    assert products == ["ConvInteger"] * 53 + ["MatMulInteger"]
    errors, unfused = worst_layer_errors(onnx.load(path), feeds)
    assert len(errors) > 70
    assert max(errors) <= 1
    np.testing.assert_array_equal(*model.run(feeds).values(), unfused)
