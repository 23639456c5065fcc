import json
from types import ModuleType

import onnx
import pytest
from typer.testing import CliRunner

from opdock.cli import app
from opdock.plugin import CONTRACT, hookimpl
from opdock.plugin.discovery import registry
from tools.small_models import perceptron


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in a folder of its own, which holds `model.onnx`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPDOCK_BACKEND", raising=False)
    onnx.save(perceptron(), "model.onnx")
    return tmp_path


@pytest.fixture
def cli():
    """Runs a command line, and checks its exit code. With `--json` it returns the report, which must be strict JSON."""

    def invoke(line, *, code=0):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        if code == 2:
            return result.stderr
        return json.loads(result.stdout, parse_constant=pytest.fail) if "--json" in line else result.stdout

    return invoke


@pytest.fixture
def install():
    """Adds a plugin for one test: kernels for the backend `target`, and perhaps a backend."""

    def add(name, kernels, *, backend=None, target=None):
        module = ModuleType(name)
        module.OPDOCK_CONTRACT = CONTRACT
        module.opdock_kernels = hookimpl(lambda backend: kernels if backend == (target or name) else None)
        if backend:
            module.opdock_backend = hookimpl(lambda: backend)
        registry().add(name, f"{name}-package", lambda: module)

    known = list(registry().plugins)
    yield add
    if registry().plugins != known:
        registry.cache_clear()
