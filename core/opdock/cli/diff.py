"""`opdock diff`."""

from pathlib import Path
from typing import Annotated

import typer

from opdock.cli.options import Everything
from opdock.cli.output import EXIT_FAULT, print_json, print_table, progress, say
from opdock.cli.request import Request, model_command
from opdock.errors import InputError
from opdock.runtime.text import some
from opdock.tools.accuracy import Distance
from opdock.tools.diff import Comparison, Diff, StepDiff

_SHOWN = 12


@model_command
def diff(
    request: Request,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The most that a step's own error may be. By default 1e-4, or 1e-2 under `fast`."),
    ] = None,
    write_step: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write the first bad step there, as a small model with its inputs."),
    ] = None,
    everything: Everything = False,
) -> None:
    """Compare each step with the reference, and name the first that is wrong.

    A step's *own* error is measured on the inputs that it really had. Its *accumulated* error includes that of all
    steps before it. The exit code is 1 if a step is bad.

    Example: `opdock diff model.onnx --backend opencl --inputs in.npz --write-step fault`
    """
    if write_step and write_step.exists() and (write_step.is_file() or any(write_step.iterdir())):
        raise InputError(f"{write_step} is not an empty folder, so the step will not be written there")
    model = request.load()
    feeds = request.feeds(model)
    with progress("comparing"):
        comparison = Comparison(model, feeds, tolerance)
        result = comparison.run()
    if request.as_json:
        print_json(result)
    else:
        _show(result, everything)
    if result.first_bad:
        if write_step:
            comparison.write_step(result.first_bad, write_step)
            if not request.as_json:
                say(f"To repeat it: opdock diff {write_step / 'step.opdock'} --inputs {write_step / 'inputs.npz'}")
        raise typer.Exit(EXIT_FAULT)


def _show(result: Diff, everything: bool) -> None:
    shown = result.steps
    if not everything and len(shown) > _SHOWN:
        worst = sorted(shown, key=lambda step: (step is not result.first_bad, -(step.own or Distance()).relative))
        shown = sorted(worst[:_SHOWN], key=lambda step: step.index)
        say(f"The {_SHOWN} steps with the largest errors of their own (--all lists every one):\n")
    print_table([">step", "backend", "operator", ">own", ">accumulated", "", "nodes"], map(_row, shown))
    say()
    worst_outputs = sorted(result.outputs.items(), key=lambda item: -item[1].relative)
    for name, error in worst_outputs[: None if everything else _SHOWN]:
        say(f"Output {name}: relative error {error.relative:.1e}, largest difference {error.absolute:.1e}.")
    if bad := result.first_bad:
        say(f"First bad step: {bad.index}, {bad.step.title} on {bad.step.backend}, kernel {bad.step.routine}.", "red")
        if bad.also_blamed:
            earlier = some((f"{index} ({result.steps[index].step.title})" for index in bad.also_blamed), 6)
            say(f"The fault may also lie in steps before it whose results have no name to check: {earlier}.", "red")
        say(f"Its nodes: {', '.join(bad.nodes)}", "red")
    else:
        say("No bad step.", "green")


def _row(item: StepDiff) -> list[object]:
    errors = (f"{error.relative:.1e}" if error else "-" for error in (item.own, item.accumulated))
    return [item.index, item.step.backend, item.step.title, *errors, "bad" * item.is_bad, some(item.nodes)]
