"""ONNX Runtime and OpenVINO, each as a function from feeds to a list of outputs."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from models import Feeds

# Both send telemetry unless they are told not to.
os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

Run = Callable[[Feeds], list[np.ndarray]]


def onnx_runtime(file: Path, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def open_vino(file: Path, threads: int, example: Feeds | None, precision: str = "f32") -> Run:
    """With an example, it is compiled for those shapes alone, which is its fastest."""
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    if example is not None:
        model.reshape({name: list(array.shape) for name, array in example.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())
