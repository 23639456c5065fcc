import json

import numpy as np
import pytest

from npu.chips import chip, command, counters, launch_of, load, model_of, node, noise
from opdock_npu.isa import Unit
from opdock_npu.profile import load_profile


def product(backend, rows, depth, columns, dtype=np.float16):
    """The report of one product. Cycles do not depend on data, so it is never run."""
    feeds = {"a": np.zeros((rows, depth), dtype), "b": np.zeros((depth, columns), dtype)}
    model = load([node("MatMul" if dtype == np.float16 else "MatMulInteger", "a b", "y")], feeds, backend=backend)
    (report,) = launch_of(model, feeds).simulation.reports
    return report


@pytest.mark.parametrize("name", ["edge", "server"])
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2048, 1000), (100, 300, 70), (512, 512, 512), (4096, 16, 256)])
def test_cycles_are_never_below_the_roofline(name, dtype, shape):
    profile, (rows, depth, columns), itemsize = load_profile(name), shape, np.dtype(dtype).itemsize
    report = product(f"emulated_npu:{name}", *shape, dtype)
    least_bytes = (rows + columns) * depth * itemsize + rows * columns * (2 if dtype == np.float16 else 4)
    computing = rows * depth * columns / (4096 * 2 // itemsize * profile.cores)
    assert report.dma_bytes >= least_bytes
    assert report.cycles >= max(computing, report.dma_bytes / profile.memory.bytes_per_cycle)
    assert report.utilisation == pytest.approx(computing / report.cycles)
    assert report.utilisation <= report.busy[Unit.MATRIX] <= 1


@pytest.mark.parametrize(("name", "side"), [("edge", 1024), ("server", 2048)])
def test_a_large_product_keeps_the_matrix_unit_busy(name, side):
    assert product(f"emulated_npu:{name}", side, side, side).utilisation > 0.85


@pytest.mark.parametrize(("name", "bandwidth"), [("edge", 64), ("server", 1024)])
def test_halving_bandwidth_about_doubles_a_memory_bound_layer(tmp_path, name, bandwidth):
    whole, half = (
        product(chip(tmp_path, name, bytes_per_cycle=rate), 1, 2048, 4096).cycles for rate in (bandwidth, bandwidth / 2)
    )
    assert 1.8 < half / whole < 2.05


def test_halving_bandwidth_hardly_slows_a_compute_bound_layer(tmp_path):
    whole, half = (
        product(chip(tmp_path, bytes_per_cycle=rate, load=rate), 512, 512, 512).cycles for rate in (512, 256)
    )
    assert whole <= half < 1.05 * whole


@pytest.mark.parametrize("name", ["edge", "server"])
def test_removing_double_buffering_costs_cycles(tmp_path, name):
    single = product(chip(tmp_path, name, double_buffering="false"), 1024, 1024, 1024)
    assert single.cycles > 1.2 * product(f"emulated_npu:{name}", 1024, 1024, 1024).cycles


def test_cores_share_the_work(tmp_path):
    one, eight = (product(chip(tmp_path, "server", cores=cores), 1024, 1024, 1024).cycles for cores in (1, 8))
    assert 6.5 < one / eight <= 8


def test_int8_runs_at_twice_the_rate(tmp_path):
    ample = chip(tmp_path, bytes_per_cycle=512, load=512)
    halves, integers = (product(ample, 512, 4096, 512, dtype).cycles for dtype in (np.float16, np.int8))
    assert 1.7 < halves / integers < 2.2


LAYERS = [
    node("Conv", "x w", "c", pads=[1] * 4),
    node("Relu", "c", "r"),
    node("MaxPool", "r", "y", kernel_shape=[2, 2]),
]
FEEDS, WEIGHTS = {"x": noise(1, 32, 20, 20)}, {"w": noise(48, 32, 3, 3)}


def test_each_layer_has_its_counters():
    convolution, pool = counters(load(LAYERS, FEEDS, WEIGHTS, "emulated_npu:edge"), FEEDS)
    assert convolution["utilisation"] * convolution["cycles"] == pytest.approx(20 * 20 * 48 * 32 * 9 / 4096)
    assert convolution["dma_bytes"] >= 4 * 32 * 20 * 20 + 2 * 48 * 32 * 9 + 2 * 48 * 20 * 20
    assert all(0 < convolution[f"peak:{name}"] <= 1 for name in ("staging", "left", "right", "accumulator", "vector"))
    assert pool["busy:matrix"] == pool["peak:staging"] == 0 < pool["busy:vector"] < 1


def test_the_profile_command_gives_cycles_and_a_timeline(tmp_path):
    (tmp_path / "model.onnx").write_bytes(model_of(LAYERS, FEEDS, WEIGHTS).SerializeToString())
    words = "profile model.onnx --backend emulated_npu --precision fast --json --trace trace.json"
    report = json.loads(command(*words.split(), folder=tmp_path))
    cycles = launch_of(load(LAYERS, FEEDS, WEIGHTS), FEEDS).simulation.cycles
    assert report["cycles"] == cycles
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"core 0 matrix", "core 1 load"} <= {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert max(event["ts"] + event["dur"] for event in events if event["ph"] == "X") == pytest.approx(cycles / 1000)
