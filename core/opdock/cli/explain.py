"""`opdock explain`."""

from typing import Annotated

import typer

from opdock.cli.options import Everything
from opdock.cli.output import print_json, progress
from opdock.cli.request import Request, model_command
from opdock.errors import InputError
from opdock.runtime.explanation import Explanation
from opdock.runtime.text import printable
from opdock.tools.jsonable import to_json


@model_command
def explain(
    request: Request,
    everything: Everything = False,
    listing: Annotated[
        bool, typer.Option("--listing", help="Print a device's instructions instead, where its backend has them.")
    ] = False,
) -> None:
    """Show where each layer runs, what was fused, what is copied, and why a backend refused a node.

    Example: `opdock explain model.onnx --backend emulated_npu,cpu --precision fast --shape batch=8`
    """
    model = request.load()
    feeds = request.feeds(model) if request.has_inputs or listing else None
    with progress("planning"):
        explanation = Explanation.of(model.runner) if feeds is None else Explanation.of(*model.prepare(feeds))
    if listing:
        if not (text := "\n".join(filter(None, (launch.listing() for launch in explanation.launches)))):
            raise InputError(f"there is no listing for {', '.join(explanation.backends)}; emulated_npu has one")
        print(to_json({"listing": text}) if request.as_json else printable(text))
    elif request.as_json:
        print_json(explanation)
    else:
        print(explanation.render(every_step=everything))
