import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import opdock
from opdock.tools.ray import Predictor
from tools.small_models import noise, parse

ON_A_CLUSTER = """
import pathlib, pickle, tempfile, numpy, ray, opdock
from opdock.tools.ray import predict

model = opdock.load("model.onnx")
pathlib.Path("model.onnx").unlink()
with tempfile.TemporaryDirectory(dir="/tmp") as short_enough_for_sockets:
    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20,
             _temp_dir=short_enough_for_sockets)
    items = [{"x": row, "id": n} for n, row in enumerate(numpy.load("x.npy"))]
    rows = predict(ray.data.from_items(items, override_num_blocks=8), model, workers=2, batch_size=16).take_all()
    pathlib.Path("rows.pickle").write_bytes(pickle.dumps(rows))
    ray.shutdown()
"""


def test_two_workers_predict_every_row(folder):
    np.save("x.npy", x := noise(200, 16))
    expected = opdock.load("model.onnx").run({"x": x})["y"]
    # Without this file in the home folder, Ray asks the clouds' metadata services where it runs, even with reports off.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    local_only = {
        "HOME": str(folder),
        "XDG_CACHE_HOME": str(platformdirs.user_cache_path()),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on the loopback address
    }
    subprocess.run([sys.executable, "-c", ON_A_CLUSTER], env=os.environ | local_only, check=True)
    rows = sorted(pickle.loads(Path("rows.pickle").read_bytes()), key=lambda row: row["id"])
    assert [(list(row), row["id"]) for row in rows] == [(["id", "y"], n) for n in range(200)]
    np.testing.assert_allclose([row["y"] for row in rows], expected, atol=1e-6)


def test_columns_are_kept_on_request_and_never_overwritten():
    batch = {"x": noise(2, 16), "y": np.arange(2)}
    assert list(Predictor("model.onnx", keep=["x"], threads=1)(batch)) == ["x", "y"]
    with pytest.raises(opdock.InputError, match="'y' cannot be kept"):
        Predictor("model.onnx")(batch)


def test_an_output_without_rows_is_refused():
    model = opdock.load(parse("g (float[n] x) => (float[1] total) { total = ReduceSum(x) }"))
    with pytest.raises(opdock.InputError, match="one row for each"):
        Predictor(model)({"x": noise(3)})
