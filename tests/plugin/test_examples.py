"""The example packages and a new backend, installed as wheels by tox's `plugin` environment."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import opdock
from plugin.resnet import resnet50

EXAMPLES = Path(__file__).parents[2] / "examples"


def conformance(*arguments):
    command = [sys.executable, "-m", "opdock.cli", "conformance", "--json", *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    report = json.loads(run.stdout)
    assert run.returncode == 0, [case for case in report["cases"] if case["status"] == "failed"]
    return report


def one_node(node):
    header = '<ir_version: 10, opset_import: ["": 21, "com.example": 1]>'
    return onnx.parser.parse_model(f"{header} graph (float[3, 19] x) => (float[3, 19] y) {{ y = {node} }}")


def test_the_tiny_backend_is_short_and_keeps_its_claims():
    assert len(metadata.distribution("opdock-tiny").locate_file("opdock_tiny.py").read_text().splitlines()) <= 100
    assert conformance("--backend", "tiny", "--claims", EXAMPLES / "tiny_backend" / "claims.txt")["passed"] > 1000


def minilm():
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 12))
    feeds = {"input_ids": ids, "attention_mask": np.tri(2, 12, 8, np.int64), "token_type_ids": np.zeros_like(ids)}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds


@pytest.mark.parametrize("build", [minilm, resnet50])
def test_the_tiny_backend_runs_a_real_model_on_its_own(build):
    model, feeds = build()
    (expected,) = onnxruntime.InferenceSession(model).run(None, feeds)
    (result,) = opdock.load(model, backend="tiny").run(feeds).values()
    assert np.abs(result - expected).max() <= 1e-4 * np.abs(expected).max()


def test_a_plugins_operator_runs_at_once_and_joins_the_suite():
    x = np.linspace(-3, 3, 57, dtype=np.float32).reshape(3, 19)
    result = opdock.load(one_node("com.example.Snake<alpha = 2.0>(x)")).run({"x": x})["y"]
    np.testing.assert_allclose(result, x + np.sin(2 * x) ** 2 / 2, atol=1e-6)
    assert conformance("--backend", "cpu", "--only", "com.example.Snake")["declined"] == 0


def test_an_override_runs_only_when_it_is_enabled():
    assert "softmax_in_float64" not in str(opdock.load(one_node("Softmax(x)")).explain())
    explanation = str(opdock.load(one_node("Softmax(x)"), overrides="extras").explain())
    assert "softmax_in_float64" in explanation
    assert "opdock-extras" in explanation
    assert conformance("--backend", "cpu", "--overrides", "extras", "--only", "Softmax/float32")["declined"] == 0


def test_a_new_backend_passes_as_it_is_written():
    folder = Path(os.environ["FRESH_BACKEND"])
    command = [sys.executable, "-P", "-m", "pytest", "-q"]  # -P: import the wheel, not the folder
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-3000:]
    report = conformance("--backend", "fresh", "--claims", folder / "claims.txt", "--record", folder / "claims.txt")
    assert f"{report['passed'] + 1} passed" in run.stdout  # one more checks that something is claimed
    assert "Conv/float32" in (folder / "claims.txt").read_text()
