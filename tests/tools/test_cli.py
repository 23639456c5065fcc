"""What all commands have in common, and the simple ones."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import opdock
from tools.small_models import noise, parse

QUICK = {"bench": "--seconds 0 -b cpu", "tune": "--runs 1 --seconds 0", "profile": "--runs 1"}
ON_MODELS = ["run", "explain", "diff", "profile", "bench", "tune", "compile"]


@pytest.mark.parametrize("command", [*ON_MODELS, "backends", "conformance"])
def test_help_names_json(cli, command):
    assert "--json" in cli(f"{command} --help")


@pytest.mark.parametrize("command", ON_MODELS)
def test_reports_as_text_and_as_json(cli, command):
    line = f"{command} model.onnx --shape batch=3 {QUICK.get(command, '')} {'-o m.opdock' * (command == 'compile')}"
    assert cli(line).strip()
    assert isinstance(cli(f"{line} --json"), dict)


@pytest.mark.parametrize("command", ON_MODELS)
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.onnx", "absent.onnx"),
        ("notes.txt", "notes.txt"),
        ("unknown.onnx", "Frobnicate"),
        ("model.onnx --backend abacus", "there is no backend 'abacus'"),
        ("model.onnx --inputs empty.json", "'x' (float32[batch, 16]) is missing"),
        ("model.onnx --shape x=2x15", "must have the shape [batch, 16]"),
        ("model.onnx --inputs double.npz", "float64"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_cause(cli, command, arguments, cause):
    Path("notes.txt").write_text("no model at all")
    Path("empty.json").write_text("{}")
    np.savez("double.npz", x=np.full((1, 16), 0.1))
    onnx.save(parse("g (float[1] x) => (float[1] y) { y = Frobnicate(x) }"), "unknown.onnx")
    message = cli(f"{command} {arguments}", code=2).splitlines()[-1]
    assert message.startswith("error: ")
    assert cause in message


def test_a_real_process_prints_no_traceback():
    result = subprocess.run([sys.executable, "-m", "opdock.cli", "run", "no.onnx"], capture_output=True, check=False)
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (2, b"", 1)


def test_backends_lists_a_broken_plugin_with_its_reason(cli, install):
    class Unplugged(opdock.plugin.Backend):
        @classmethod
        def devices(cls):
            raise opdock.BackendError("the [bold]cable is out")

    install("unplugged", [], backend=Unplugged)
    assert "unusable: the [bold]cable is out" in cli("backends")
    assert cli("backends --json")[0]["name"] == "cpu"


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("out.npz", np.load),
        ("out.safetensors", safetensors.numpy.load_file),
        ("out.json", lambda file: json.loads(Path(file).read_bytes())),
    ],
)
def test_run_writes_the_outputs(cli, file, read):
    np.savez("in.npz", x=noise(5, 16))
    cli(f"run model.onnx --inputs in.npz --output {file}")
    np.testing.assert_array_equal(read(file)["y"], opdock.load("model.onnx").run({"x": noise(5, 16)})["y"])


def test_an_output_may_be_called_file(cli):
    onnx.save(parse("g (float[2] x) => (float[2] file) { file = Neg(x) }"), "file.onnx")
    np.save("x.npy", np.float32([1, 2]))
    cli("run file.onnx -i x.npy -o out.npz")
    assert np.load("out.npz")["file"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    "line",
    [
        "run model.onnx -i in.npz -o in.npz",
        "run model.onnx -i x=in.npz -o ./in.npz",
        "profile model.onnx --html model.onnx",
        "compile model.onnx -o model.onnx",
        "compile model.onnx -o in.npz",
        "compile model.onnx",
        "tune model.onnx -o in.npz",
        "diff model.onnx --write-step .",
    ],
)
def test_no_file_is_lost_by_a_slip(cli, folder, line):
    np.savez("in.npz", x=noise(1, 16))
    Path("model.opdock").write_text("tuned for an hour")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    cli(line, code=2)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("command", ["explain", "diff", "profile --runs 1"])
def test_names_cannot_drive_the_terminal(cli, command):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].name = "[/red]\x1b[2J:smile:"
    onnx.save(model, "odd.onnx")
    assert r"[/red]\x1b[2J:smile:" in cli(f"{command} odd.onnx")


def test_bench_compares_with_onnx_runtime_and_says_who_could_not_run(cli, install):
    install("idle", [], backend=opdock.plugin.Backend)
    cpu, idle, peer = cli("bench model.onnx -b cpu -b idle --seconds 0.01 --threads 1 --json")["results"]
    assert 0 < cpu["p50"] <= cpu["p90"] <= cpu["p99"]
    assert cpu["error"] < 1e-5
    assert "no kernel for MatMul" in idle["problem"]
    assert (peer["name"], peer["speedup"], peer["error"]) == ("onnxruntime", 1, 0)
    assert "no kernel for MatMul" in cli("bench model.onnx -b idle", code=2)
