"""ONNX's own node tests, on the backend that OPDOCK_BACKEND names. An unsupported model is a skip, with its reason."""

import os
import warnings
from collections import Counter

import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import opdock
import opdock.onnx.backend

from .nets import decoded

with warnings.catch_warnings(action="ignore"):
    CASES = {case.name: case for case in load_model_tests(kind="node")}

# Their expected values are random draws. Only types and shapes are compared.
RANDOM = ("test_bernoulli", "test_training_dropout")
# ONNX's comparison rejects this one's expected value: it walks into a scalar as if that were a list.
BROKEN = {"test_loop16_seq_none"}
# For each backend: how many tests must pass without onnx.reference, and how many with it.
FLOORS = {"cpu": (1900, 2150), "opencl": (1200, 1200)}
OUTCOMES = {}


@pytest.mark.parametrize("name", sorted(CASES.keys() - BROKEN))
def test_node(name):
    case = CASES[name]
    OUTCOMES[name] = "not passed"
    for inputs, expected in case.data_sets:
        try:
            outputs = opdock.onnx.backend.run_model(case.model, list(inputs))
        except opdock.UnsupportedError as error:
            pytest.skip(str(error))
        wanted = list(map(decoded, expected))
        if name.startswith(RANDOM) and "zero_ratio" not in name:
            assert [(item.dtype, item.shape) for item in outputs] == [(item.dtype, item.shape) for item in wanted]
            pytest.skip("its expected values are random draws")
        Runner.assert_similar_outputs(wanted, outputs, case.rtol, case.atol)
    OUTCOMES[name] = "ours" if opdock.onnx.backend.is_compatible(case.model, onnx_reference=False) else "reference"


def test_enough_pass(capsys):
    backend = os.environ.get("OPDOCK_BACKEND", "cpu")
    # The expanded function bodies repeat other tests, so a backend that compiles slowly may leave them out.
    needed = {name for name in CASES.keys() - BROKEN if backend == "cpu" or "_expanded" not in name}
    if not needed <= OUTCOMES.keys() or backend not in FLOORS:
        pytest.skip("it needs the whole suite, on a backend with a floor")
    counts = Counter(OUTCOMES.values())
    with capsys.disabled():
        print(
            f"\n{backend} passes {counts['ours']} of {len(OUTCOMES)}, and {counts['reference']} more by onnx.reference"
        )
    assert counts["ours"] >= FLOORS[backend][0]
    assert counts["ours"] + counts["reference"] >= FLOORS[backend][1]
