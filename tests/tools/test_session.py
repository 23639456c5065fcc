import numpy as np
import onnx
import onnxruntime
import pytest

import opdock
from tools.small_models import noise, parse


def script(ort):
    """As people write it for ONNX Runtime."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession("two.onnx", sess_options=options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: noise(2, 3)}
    return {
        "arguments": [(item.name, item.type, item.shape) for item in (*session.get_inputs(), *session.get_outputs())],
        "providers": (session.get_providers(), "CPUExecutionProvider" in ort.get_available_providers()),
        "metadata": session.get_modelmeta().custom_metadata_map,
        "all": session.run(None, feed),
        "some": session.run(output_names=["best"], input_feed=feed, run_options=ort.RunOptions()),
    }


def test_a_script_switches_by_one_import():
    model = parse("g (float[n, 3] x) => (float[n, 3] y, int64[n, 1] best) { y = Abs(x) best = ArgMax<axis = 1>(x) }")
    onnx.helper.set_model_props(model, {"names": "a,b,c"})
    onnx.save(model, "two.onnx")
    np.testing.assert_equal(script(opdock), script(onnxruntime))


def test_providers_are_backends():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = opdock.InferenceSession(
            "model.onnx", providers=[("CUDAExecutionProvider", {}), "emulated_npu", "CPUExecutionProvider"]
        )
    assert session.get_providers() == ["emulated_npu", "CPUExecutionProvider"]
    with pytest.raises(opdock.BackendError, match="abacus"):
        opdock.InferenceSession("model.onnx", providers=["abacus"])


def test_threads_reach_the_backend_and_a_wrong_output_is_named():
    session = opdock.InferenceSession("model.onnx", opdock.SessionOptions(intra_op_num_threads=3))
    assert session.model.targets[0].options.threads == 3
    with pytest.raises(opdock.InputError, match="no output 'z'; its outputs are y"):
        session.run(["z"], {"x": noise(1, 16)})
