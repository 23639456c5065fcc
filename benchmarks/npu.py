"""The emulated NPU: its modelled cycles, its accuracy, and how long it takes to compile and to simulate.

python benchmarks/npu.py [MODEL ...]
python benchmarks/npu.py --scale-sim PYTHON     # an interpreter that has scalesim 3.0.0 and numpy<2
"""

import argparse
import csv
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import models
import opdock
import timing
from opdock.tools.observe import observe

PROFILES = ("server", "edge")
PRODUCTS = ((64, 64, 64), (256, 256, 256), (512, 512, 512), (128, 384, 1536), (1, 1024, 1024))  # rows, depth, columns

# As many multipliers as one core has, and the edge profile's buffers.
SCALE_SIM_CONFIG = """
[general]
run_name = products
[run_presets]
InterfaceBandwidth = CALC
UseRamulatorTrace = False
[architecture_presets]
ArrayHeight = 64
ArrayWidth = 64
Dataflow = os
IfmapSramSzkB = 384
FilterSramSzkB = 384
OfmapSramSzkB = 128
IfmapOffset = 0
FilterOffset = 10000000
OfmapOffset = 20000000
ReadRequestBuffer = 32
WriteRequestBuffer = 32
[layout]
IfmapCustomLayout = False
FilterCustomLayout = False
IfmapSRAMBankBandwidth = 64
IfmapSRAMBankNum = 1
IfmapSRAMBankPort = 2
FilterSRAMBankBandwidth = 64
FilterSRAMBankNum = 1
FilterSRAMBankPort = 2
[sparsity]
SparsitySupport = false
"""


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    row(*titles)
    row(*["---"] * len(titles))


def modelled(model: opdock.Model, feeds: models.Feeds) -> tuple[int, float]:
    """The cycles of one run, and the share of the matrix units' multipliers that it uses."""
    steps = [seen.trace.counters for seen in observe(model, feeds) if seen.is_modelled]
    cycles = sum(step["cycles"] for step in steps)
    return int(cycles), sum(step["cycles"] * step["utilisation"] for step in steps) / cycles


def measure_model(name: str, profile: str) -> None:
    import onnxruntime

    path, feeds = models.path(name), models.feeds(name)
    peer = onnxruntime.InferenceSession(path)
    began = time.perf_counter()
    model = opdock.load(path, backend=f"emulated_npu:{profile},cpu", precision="fast")
    result = next(iter(model.run(feeds).values()))
    first = time.perf_counter() - began
    cycles, utilisation = modelled(model, feeds)
    error = timing.relative_error(result, peer.run(None, feeds)[0])
    # Observing gives values and cycles both.
    times = timing.interleave({"ours": lambda: observe(model, feeds), "peer": lambda: peer.run(None, feeds)}, rounds=5)
    seconds, slowdown = np.median(times["ours"]), timing.speedup(times["peer"], times["ours"])
    row(
        name,
        profile,
        f"{cycles:,}",
        f"{utilisation:.0%}",
        f"{error:.1e}",
        f"{first:.1f} s",
        f"{seconds:.2f} s",
        slowdown,
    )


def scale_sim_cycles(python: str) -> list[int]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "array.cfg").write_text(SCALE_SIM_CONFIG)
        layers = [f"product{n},{rows},{columns},{depth}," for n, (rows, depth, columns) in enumerate(PRODUCTS)]
        (folder / "products.csv").write_text("\n".join(["Layer,M,N,K,", *layers]))
        (folder / "layout.csv").write_text("Layer,\n")
        options = "-c array.cfg -t products.csv -l layout.csv -i gemm -p . -s N"
        subprocess.run([python, "-m", "scalesim.scale", *options.split()], cwd=folder, check=True, capture_output=True)
        with (folder / "products" / "COMPUTE_REPORT.csv").open() as report:
            return [int(line["Total Cycles"]) for line in csv.DictReader(report, skipinitialspace=True)]


def compare_products(python: str) -> None:
    header("Rows x depth x columns", "Multiplications / 4,096", "SCALE-Sim", "`edge`: matrix unit busy", "`edge`: all")
    for (rows, depth, columns), theirs in zip(PRODUCTS, scale_sim_cycles(python), strict=True):
        feeds = {"a": np.zeros((rows, depth), np.float16), "b": np.zeros((depth, columns), np.float16)}
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, x.shape) for name, x in feeds.items()]
        node, output = helper.make_node("MatMul", list(feeds), ["y"]), helper.make_empty_tensor_value_info("y")
        source = helper.make_model(helper.make_graph([node], "product", inputs, [output]))
        (seen,) = observe(opdock.load(source, backend="emulated_npu:edge"), feeds)
        cycles, busy = seen.trace.counters["cycles"], seen.trace.counters["busy:matrix"]
        figures = rows * depth * columns / 4096, theirs, cycles * busy, cycles
        row(f"{rows} x {depth} x {columns}", *(f"{figure:,.0f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["resnet50", "resnet50_qdq", "minilm", "mobilenet", "vit"])
    parser.add_argument("--scale-sim", metavar="PYTHON", type=os.path.abspath)
    arguments = parser.parse_args()
    if arguments.scale_sim:
        compare_products(arguments.scale_sim)
        return
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    header("Model", "Profile", "Cycles", "Utilisation", "Error", "First result", "Run", "Times ONNX Runtime's")
    for name in arguments.models:
        for profile in PROFILES:
            measure_model(name, profile)


if __name__ == "__main__":
    main()
