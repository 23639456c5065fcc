import json
from dataclasses import asdict, replace

import pytest

from opdock.plugin import BackendError, constant
from opdock_opencl import tune
from opdock_opencl.backend import OpenClBackend
from opdock_opencl.device import Device
from opdock_opencl.tiling import Tile, Tiling

from .programs import noise

OTHER = Tile(4, 2)


@pytest.fixture
def backend(device, monkeypatch, tmp_path):
    """On a device of its own, with small layers, and with times that favour `OTHER`."""
    monkeypatch.setenv("OPDOCK_CACHE", str(tmp_path))
    monkeypatch.delenv("OPDOCK_OPENCL_TILING", raising=False)
    monkeypatch.setattr(tune, "_PRODUCTS", [tune.Layer((9, 20), lambda x: x @ constant(noise(20, 70)))])
    monkeypatch.setattr(tune, "_OTHERS", [tune.Layer((99,), lambda x: x * x)])
    monkeypatch.setattr(tune, "tiles_like", lambda _: [OTHER, Tile(0, 1)])
    measured = tune._Trial.seconds
    monkeypatch.setattr(
        tune._Trial, "seconds", lambda trial: [1 if trial.tiling.tile == OTHER else 2 for _ in measured(trial)]
    )
    opened = OpenClBackend("opencl", None)
    opened.device = Device(device.handle)
    return opened


def test_the_fastest_is_kept_for_later_processes(backend):
    default = backend.device.tiling
    assert tune.tune(backend) == Device(backend.device.handle).tiling == replace(default, tile=OTHER)


def test_a_candidate_with_wrong_results_is_passed_over(backend, monkeypatch):
    results = tune._Trial.results
    monkeypatch.setattr(tune._Trial, "results", lambda trial: results(trial) + (trial.tiling.tile == OTHER))
    assert tune.tune(backend) == backend.device.default_tiling()


def test_a_cache_that_cannot_be_written(backend, tmp_path):
    (tmp_path / "file").touch()
    backend.device.tiling_file = tmp_path / "file" / "tiling.json"
    with pytest.raises(BackendError, match="OPDOCK_CACHE"):
        tune.tune(backend)


@pytest.mark.parametrize("largest_group", [1, 64, 128, 256, 1024])
def test_defaults_fit_the_device(largest_group):
    assert Tiling.for_gpu(largest_group).is_valid(largest_group)


@pytest.mark.parametrize(
    "change",
    [{"width": 3}, {"width": "4"}, {"group": 48}, {"group": 512}, {"span": 0}, {"tile": None}, {"tile": {"rows": 4}}]
    + [{"tile": asdict(tile)} for tile in (Tile(4, 1, 16, 16, 7), Tile(4, 1, 32, 32), Tile(4, 1, 16, 16, 128))],
)
def test_a_stored_tiling_that_cannot_work_is_ignored(change, tmp_path):
    (file := tmp_path / "tiling.json").write_text(json.dumps(asdict(Tiling.for_gpu(256)) | change))
    assert Tiling.read(file, 256) is None


def test_a_stored_tiling_may_be_saved_by_any_editor(tmp_path):
    file, text = tmp_path / "tiling.json", Tiling.for_gpu(256).as_json()
    file.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert Tiling.read(file, 256) == Tiling.for_gpu(256)
    file.write_bytes(text[:20])
    assert Tiling.read(file, 256) is None
