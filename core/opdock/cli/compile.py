"""`opdock compile`."""

from pathlib import Path
from typing import Annotated

import typer

from opdock.cli.output import print_json, progress, say
from opdock.cli.request import Request, model_command
from opdock.errors import InputError
from opdock.runtime import archive
from opdock.runtime.text import counted, format_bytes


@model_command
def compile_model(
    request: Request,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, the model's name with `.opdock`, in this folder.")
    ] = None,
) -> None:
    """Write a model as one `.opdock` file, which loads quickly and without onnx.

    The file serves every input shape. Programs for an NPU are stored for the shapes that are given, or that the model
    fixes.

    Example: `opdock compile model.onnx --backend emulated_npu,cpu --precision fast --shape batch=1 -o model.opdock`
    """
    if output is None:
        output = Path(Path(request.name).stem + archive.SUFFIX)
        if output.exists():
            raise InputError(f"{output} exists: replace it with --output {output}, or choose another name")
    request.check_destinations(output)
    archive.check_replaceable(output)
    model = request.load()
    feeds = request.feeds(model) if request.has_inputs else None
    with progress("compiling"):
        model.explain(feeds)  # which binds the plan to its sizes, as a first run would
        model.save(output)
    nbytes, programs = output.stat().st_size, sum(len(target.options.saved) for target in model.targets)
    backends, precision = [str(target.backend) for target in model.targets], model.targets[0].options.precision
    if request.as_json:
        report = {"file": output, "format": archive.FORMAT, "nbytes": nbytes, "programs": programs}
        print_json(report | {"backends": backends, "precision": precision})
    else:
        stored = f", with {counted(programs, 'device program')}" if programs else ""
        say(f'Wrote {output} ({format_bytes(nbytes)}) for {",".join(backends)} at precision "{precision}"{stored}.')
