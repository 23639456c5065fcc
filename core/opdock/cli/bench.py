"""`opdock bench`."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import opdock
from opdock.cli.output import print_json, print_table, progress, say
from opdock.cli.request import Request, model_command
from opdock.runtime import archive, hub
from opdock.runtime.target import open_backends
from opdock.runtime.text import format_seconds
from opdock.tools import bench as benchmarking
from opdock.tools.bench import ONNX_RUNTIME, Result


@model_command
def bench(
    request: Request,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            "--backend",
            "-b",
            metavar="NAME",
            help="A backend or a preference list to time. Repeatable. By default, each usable backend.",
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=86_400, help="How long to time each one.")] = 2.0,
    onnxruntime: Annotated[bool, typer.Option(help="Time ONNX Runtime too, if it is installed.")] = True,
) -> None:
    """Measure latency and throughput on each backend, beside ONNX Runtime if it is installed.

    Example: `opdock bench model.onnx --backend cpu --backend opencl --threads 2 --shape batch=8`
    """
    with progress("looking for devices"):
        names = backend or [info.name for info in opdock.backends() if not info.problem]
        for name in backend or ():
            open_backends(name)
    loaders: dict[str, Callable[[], Any]] = {
        name: partial(opdock.load, request.name, name, request.precision, request.threads, request.overrides)
        for name in names
    }
    if onnxruntime and find_spec("onnxruntime") and not archive.is_archive(request.name):
        path = hub.download(request.name) if request.name.startswith(hub.HUB) else Path(request.name)
        loaders[ONNX_RUNTIME] = partial(benchmarking.load_onnx_runtime, path, request.threads)
    with progress("timing"):
        results = benchmarking.bench(loaders, request.feeds, seconds)
    if not any(result.calls for result in results if result.name != ONNX_RUNTIME):
        raise opdock.UnsupportedError(results[0].problem)
    if request.as_json:
        print_json({"results": results})
    else:
        _show(results)


def _show(results: list[Result]) -> None:
    rows = (
        (
            result.name,
            *(format_seconds(time or 0) for time in (result.p50, result.p90, result.p99)),
            f"{result.runs_per_second:,.1f}",
            f"{result.speedup:.2f}x",
            f"{result.error:.1e}",
            result.calls,
        )
        for result in results
        if result.calls
    )
    print_table(["backend", ">p50", ">p90", ">p99", ">runs/s", ">speed", ">error", ">calls"], rows)
    say(f"\nSpeed and error are relative to {benchmarking.baseline_of([r.name for r in results if r.calls])}.")
    for result in results:
        if result.modelled is not None:
            say(
                f"{result.name}: the table times the simulator. The modelled time is {format_seconds(result.modelled)}."
            )
        if result.problem:
            say(f"{result.name} did not run: {result.problem}")
