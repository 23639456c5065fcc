"""`opdock tune`."""

from pathlib import Path
from typing import Annotated

import typer

from opdock.cli.output import EXIT_FAULT, print_json, print_table, progress, say
from opdock.cli.request import Request, model_command
from opdock.runtime import archive
from opdock.runtime.explanation import grouped
from opdock.runtime.text import counted, format_seconds, some
from opdock.tools import tune as tuning


@model_command
def tune(
    request: Request,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the better plan to this `.opdock` file.")
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            min=0, help="The most that an output's relative error may be. By default 1e-4, or 1e-2 under `fast`."
        ),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs each routine's median is taken over.")] = 9,
    seconds: Annotated[float, typer.Option(min=0, max=86_400, help="The length of the race with the default.")] = 2.0,
) -> None:
    """Time each layer's routines, and choose the fastest for the whole model.

    It chooses among the listed backends, and among 16-bit routines under `--precision fast`. Errors are measured on the
    given inputs, so give real ones. The exit code is 1 if no plan is within `--max-error`.

    Example: `opdock tune model.onnx --backend cpu,opencl --precision fast --max-error 1e-3 -i in.npz -o model.opdock`
    """
    request.check_destinations(output)
    if output:
        archive.check_replaceable(output)
    model = request.load()
    feeds = request.feeds(model)
    with progress("tuning"):
        result = tuning.tune(model, feeds, max_error, runs, seconds)
        if output and result.within_budget:
            result.model.save(output)
    if request.as_json:
        print_json(result)
    else:
        _show(result)
        if result.within_budget and (output or result.kept):
            say(f"Wrote {output}." if output else "Nothing was written: add --output FILE.opdock to keep it.")
    if not result.within_budget:
        raise typer.Exit(EXIT_FAULT)


def _show(result: tuning.Tuning) -> None:
    say(f"Timed {counted(result.routines, 'routine')} for {counted(result.layers, 'layer')}.")
    say(f"The default plan's error is {result.default_error:.1e}, and the budget is {result.max_error:.1e}.")
    if result.changes:
        rows = (
            (
                len(changes),
                changes[0].op,
                changes[0].before,
                format_seconds(sum(change.seconds_before for change in changes)),
                changes[0].after,
                format_seconds(sum(change.seconds_after for change in changes)),
                some(change.nodes[0] for change in changes),
            )
            for changes in grouped(result.changes, lambda change: (change.op, str(change.before), str(change.after)))
        )
        say()
        print_table([">layers", "operator", "default", ">time", "chosen", ">time", "nodes"], rows)
        before, after = (format_seconds(seconds or 0) for seconds in (result.default_seconds, result.seconds))
        say(f"\nThe whole model: {before} by default, {after} tuned ({result.speedup:.2f}x), error {result.error:.1e}.")
    if not result.within_budget:
        say("No plan is within the budget.", "red")
    else:
        say("The tuned plan is kept." if result.kept else "Nothing measured faster, so the default plan is kept.")
