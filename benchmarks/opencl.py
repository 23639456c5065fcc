"""Times the opencl backend beside ONNX Runtime's CPU provider, and beside tinygrad on the same OpenCL driver."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import models
import opdock
import peers
import timing

ON_TINYGRAD = ("minilm", "resnet50")
_FIRST_RESULT = """
import sys, models, opdock
opdock.load(sys.argv[2], backend="opencl").run(models.feeds(sys.argv[1]))
"""


def tinygrad(file: Path) -> peers.Run:
    """Untuned, under its JIT."""
    os.environ["DEV"] = "CL"
    from tinygrad import Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner = OnnxRunner(str(file))
    jitted = TinyJit(lambda **inputs: [output.realize() for output in runner(inputs).values()], prune=True)
    return lambda feeds: [y.numpy() for y in jitted(**{name: Tensor(x).realize() for name, x in feeds.items()})]


def first_result_seconds(name: str) -> list[float]:
    """For a whole new process: with empty caches, and then again."""
    with tempfile.TemporaryDirectory() as folder:
        environment, seconds = os.environ | {"OPDOCK_CACHE": folder, "POCL_CACHE_DIR": folder}, []
        for _ in range(2):
            start, command = time.perf_counter(), [sys.executable, "-c", _FIRST_RESULT, name, models.path(name)]
            subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True)
            seconds.append(time.perf_counter() - start)
    return seconds


def row(name: str, precision: str, rounds: int) -> list[str]:
    cold, warm = first_result_seconds(name)
    file, feeds = models.path(name), models.feeds(name)
    model = opdock.load(file, backend="opencl", precision=precision)
    runs = {"opencl": model.run, "ort": peers.onnx_runtime(file, len(os.sched_getaffinity(0)))}
    error = timing.relative_error(next(iter(model.run(feeds).values())), runs["ort"](feeds)[0])
    if name in ON_TINYGRAD:
        runs["tinygrad"] = tinygrad(file)
        for _ in range(3):  # its JIT replays from the third call on
            runs["tinygrad"](feeds)
    times = timing.interleave({key: partial(run, feeds) for key, run in runs.items()}, rounds)
    ratios = [
        str(timing.speedup(times["opencl"], times[peer])) if peer in times else "" for peer in ("ort", "tinygrad")
    ]
    return [name, f"{np.median(times['opencl']) * 1e3:.1f}", *ratios, f"{error:.0e}", f"{cold:.1f}", f"{warm:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=models.HEADLINE)
    parser.add_argument("--precision", choices=["exact", "fast"], default="exact")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print("| Model | ms | Speed over ONNX Runtime | Speed over tinygrad | Error | First result, cold (s) | Warm (s) |")
    print("|---" * 7 + "|")
    for name in arguments.models:
        print(f"| {' | '.join(row(name, arguments.precision, arguments.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
