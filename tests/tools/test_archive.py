import json
import multiprocessing
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import opdock
from opdock.plugin import Backend, HostKernel
from opdock.runtime import archive
from opdock.runtime.encoding import Encoder
from tools.small_models import noise, parse

FEEDS = {"x": noise(3, 16)}
SAMPLES = Path(__file__).with_name("samples")


def varied():
    """It has each kind of thing that a file stores. `samples/format-1.opdock` was saved from it."""
    model = parse(
        """varied (float[batch, 2] x, bool flip, float[2] shift) => (float[batch, 2] y, bfloat16[2] z, string[2] s) {
            product = MatMul(x, w)
            moved = Add(product, shift)
            leaky = LeakyRelu<alpha = 0.5>(moved)
            y = If(flip) <
                then_branch = yes () => (float[batch, 2] negated) { negated = Neg(leaky) },
                else_branch = no () => (float[batch, 2] same) { same = Identity(leaky) }
            >
            wide = Cast<to = 1>(half)
            z = Cast<to = 16>(wide)
            s = StringConcat(words, words)
        }""",
        w=np.float32([[1, 2], [3, 4]]),
        shift=np.float32([0, -20]),
        half=np.array([1.5, -np.inf], ml_dtypes.bfloat16),
        words=np.array(["é", "b"], object),
    )
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    return model


def check_varied(model):
    y, z, s = model.run({"x": [[1.0, 1.0]], "flip": True}).values()
    assert (y.tolist(), z.tolist(), s.tolist()) == ([[-4, 7]], [1.5, -np.inf], ["éé", "bb"])
    assert model.run({"x": [[1.0, 1.0]], "flip": False, "shift": [0.0, 0.0]})["y"].tolist() == [[4, 6]]
    assert [str(spec) for spec in model.inputs] == ["float32[batch, 2]", "bool[]"]
    assert model.source.metadata == {"labels": "cat,dog"}


def rewritten(change):
    """`model.opdock` with another manifest, and checksums that are right."""
    with zipfile.ZipFile("model.opdock") as old, zipfile.ZipFile("new.opdock", "w") as new:
        change(manifest := json.loads(old.read("opdock.json")))
        new.writestr("opdock.tensors", old.read("opdock.tensors"))
        new.writestr("opdock.json", json.dumps(manifest))
    return "new.opdock"


@pytest.fixture
def saved():
    model = opdock.load("model.onnx")
    model.save("model.opdock")
    return model


def test_everything_survives_a_round_trip():
    opdock.load(varied()).save("varied.opdock")
    check_varied(opdock.load("varied.opdock"))


def test_no_field_of_a_graph_is_left_out():
    source = opdock.load("model.onnx").source
    graph = Encoder(lambda data: 0).graph(source)
    assert graph.keys() == {field.name for field in fields(source)} - {"files"}
    assert graph["nodes"][0].keys() == {field.name for field in fields(source.nodes[0])}
    assert graph["inputs"][0].keys() == {field.name for field in fields(source.inputs[0])}


@pytest.mark.parametrize("version", range(1, archive.FORMAT + 1))
def test_every_format_still_opens(version):
    model = opdock.load(SAMPLES / f"format-{version}.opdock")
    check_varied(model)
    assert model.targets[0].options.kernels.pins == {"make_product": "a kernel of another release"}
    assert model.targets[0].options.saved == {"key": b"a program of another release"}


def test_bytes_and_other_names_load_too(saved):
    saved.save("model.bin")
    for source in ("model.opdock", Path("model.bin"), Path("model.bin").read_bytes()):
        np.testing.assert_equal(opdock.load(source).run(FEEDS), saved.run(FEEDS))
    assert Path("model.bin").read_bytes() == Path("model.opdock").read_bytes()


def test_a_new_process_loads_it_without_onnx(saved):
    np.savez("in.npz", **FEEDS)
    script = """
import sys, numpy, opdock
numpy.savez("out.npz", **opdock.load("model.opdock").run(numpy.load("in.npz")))
assert "onnx" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_equal(dict(np.load("out.npz")), saved.run(FEEDS))


def test_large_weights_are_mapped_and_outlive_saving_over_their_file():
    table = np.arange(5 << 20, dtype=np.float32).reshape(-1, 4)
    opdock.load(parse("g (int64[1] i) => (float[1, 4] y) { y = Gather(table, i) }", table=table)).save("big.opdock")
    model = opdock.load("big.opdock")
    weights, (file,) = model.source.constants["table"].constant, model.source.files
    assert file.is_mapped
    assert np.shares_memory(weights, file.data)
    assert weights.ctypes.data % 64 == 0
    model.save("big.opdock")
    assert model.run({"i": [-1]})["y"].tolist() == table[-1:].tolist()


def test_damage_is_refused_or_harmless(saved):
    contents = Path("model.opdock").read_bytes()
    constants = {name: value.constant for name, value in saved.source.constants.items()}
    for position in [*range(4, 80), *range(80, len(contents), 41), *range(len(contents) - 160, len(contents))]:
        with pytest.raises(opdock.ModelError, match="damaged"):
            opdock.load(contents[:position])
        flipped = bytearray(contents)
        flipped[position] ^= 0x10
        try:
            source = opdock.load(bytes(flipped)).source
        except opdock.ModelError:
            continue
        assert source.nodes == saved.source.nodes
        np.testing.assert_equal({name: value.constant for name, value in source.constants.items()}, constants)


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest.update(format=archive.FORMAT + 1, graph=None), "upgrade opdock"),
        (lambda manifest: manifest["graph"]["nodes"].pop(0), "nothing makes the tensor 'a'"),
        (lambda manifest: manifest["graph"]["constants"]["w1"]["tensor"].update(shape=[1 << 30]), "damaged"),
        (lambda manifest: manifest["graph"]["constants"]["w1"]["tensor"].update(dtype="object"), "damaged"),
        (lambda manifest: manifest["graph"]["nodes"][0].update(op="Future"), "Future is not supported"),
    ],
)
def test_a_file_that_it_cannot_trust_is_refused(change, cause):
    with pytest.raises(opdock.Error, match=cause):
        opdock.load(rewritten(change))


def test_a_failed_save_leaves_the_old_file(saved, folder, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(Encoder, "node", fill_the_disk)
    with pytest.raises(opdock.Error, match="No space left"):
        saved.save("model.opdock")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_file_brings_its_settings_unless_the_user_names_others(install, monkeypatch):
    def settings(**given):
        targets = opdock.load("model.opdock", **given).targets
        return [str(target.backend) for target in targets], targets[0].options.precision

    install("chip", [], backend=Backend)
    opdock.load("model.onnx", backend="chip,cpu", precision="fast").save("model.opdock")
    assert settings() == (["chip", "cpu"], "fast")
    assert settings(backend="cpu", precision="exact") == (["cpu"], "exact")
    monkeypatch.setenv("OPDOCK_BACKEND", "cpu")
    assert settings() == (["cpu"], "fast")


@pytest.mark.parametrize("address", ["absent", "emulated_npu:chip.toml"])
def test_another_machine_plans_without_what_it_lacks(saved, address, caplog):
    model = opdock.load(rewritten(lambda manifest: manifest["targets"][0].update(backend=address)))
    np.testing.assert_equal(model.run(FEEDS), saved.run(FEEDS))
    assert f"saved for {address!r}" in caplog.text


def test_the_npus_programs_are_stored_and_not_compiled_again(cli, monkeypatch):
    assert cli("compile model.onnx -b emulated_npu -p fast -s batch=3 --json")["programs"] == 1
    expected = opdock.load("model.onnx", "emulated_npu", "fast").run(FEEDS)
    with monkeypatch.context() as patch:
        patch.delattr("opdock_npu.program.assemble")
        np.testing.assert_equal(opdock.load("model.opdock").run(FEEDS), expected)
    elsewhere = opdock.load("model.opdock", "emulated_npu:edge")
    np.testing.assert_allclose(elsewhere.run(FEEDS)["y"], expected["y"], atol=1e-2)


def test_a_pickle_keeps_overrides_and_a_file_does_not_enable_them(install):
    install("zeros", [HostKernel("Softmax", lambda x, out, **_: out.fill(0))], target="cpu")
    model = opdock.load("model.onnx", threads=1, overrides="zeros")
    model.save("model.opdock")
    copy = pickle.loads(pickle.dumps(model))
    assert copy.targets[0].options.threads == 1
    assert not copy.run(FEEDS)["y"].any()
    assert opdock.load("model.opdock").run(FEEDS)["y"].all()


def test_a_model_reaches_a_worker_by_value():
    model = opdock.load("model.onnx")
    Path("model.onnx").unlink()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_equal(pool.submit(model.run, FEEDS).result(), model.run(FEEDS))
