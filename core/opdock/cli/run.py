"""`opdock run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from opdock.cli import options
from opdock.cli.output import print_json, print_table, progress, say
from opdock.ir.spec import TensorSpec
from opdock.runtime.text import format_seconds
from opdock.tools.tensor_files import writer_for

_SHOWN_VALUES = 6


def run(
    name: options.ModelName,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the outputs to an `.npz`, `.safetensors` or `.json` file."),
    ] = None,
    backend: options.BackendList = None,
    precision: options.PrecisionMode = None,
    threads: options.Threads = None,
    overrides: options.Overrides = None,
    inputs: options.InputFiles = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Run a model once, and show or write its outputs.

    Example: `opdock run model.onnx --inputs in.npz --output out.npz`
    """
    options.check_destinations([output], name, inputs)
    write = writer_for(output) if output else None
    model = options.open_model(name, backend, precision, threads, overrides)
    feeds = options.choose_feeds(model, inputs, shapes, seed)
    with progress("running"):
        start = time.perf_counter()
        results = model.run(feeds)
        seconds = time.perf_counter() - start
    if write:
        write(results)
    if as_json:
        outputs = {key: _described(result, with_values=output is None) for key, result in results.items()}
        print_json({"outputs": outputs, "seconds": seconds, "file": output})
        return
    print_table(["output", "type", "values"], [(key, *_summary(result)) for key, result in results.items()])
    say(f"\nThe first run took {format_seconds(seconds)}.{f' Wrote {output}.' if output else ''}")


def _described(result: Any, *, with_values: bool) -> dict[str, Any]:
    spec = {"dtype": result.dtype, "shape": result.shape} if isinstance(result, np.ndarray) else {}
    return spec | ({"values": result} if with_values else {})


def _summary(result: Any) -> tuple[str, str]:
    if not isinstance(result, np.ndarray):
        return ("empty", "") if result is None else ("sequence", f"{len(result)} items")
    first = [f"{item:.5g}" if isinstance(item, float) else repr(item) for item in result.flat[:_SHOWN_VALUES].tolist()]
    return str(TensorSpec(result.dtype, result.shape)), ", ".join(first + ["..."] * (result.size > _SHOWN_VALUES))
