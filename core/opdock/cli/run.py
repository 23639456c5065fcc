"""`opdock run`."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from opdock.cli.output import print_json, print_table, progress, say
from opdock.cli.request import Request, model_command
from opdock.ir.spec import TensorSpec
from opdock.runtime.text import format_seconds
from opdock.tools.tensor_files import writer_for

_SHOWN_VALUES = 6


@model_command
def run(
    request: Request,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the outputs to an `.npz`, `.safetensors` or `.json` file."),
    ] = None,
) -> None:
    """Run a model once, and show or write its outputs.

    Example: `opdock run model.onnx --inputs in.npz --output out.npz`
    """
    request.check_destinations(output)
    write = writer_for(output) if output else None
    model = request.load()
    feeds = request.feeds(model)
    with progress("running"):
        start = time.perf_counter()
        results = model.run(feeds)
        seconds = time.perf_counter() - start
    if write:
        write(results)
    if request.as_json:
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
