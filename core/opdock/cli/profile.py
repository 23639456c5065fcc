"""`opdock profile`."""

from pathlib import Path
from typing import Annotated

import typer

from opdock.cli.options import Everything
from opdock.cli.output import print_json, print_table, progress, say
from opdock.cli.request import Request, model_command
from opdock.runtime.explanation import grouped
from opdock.runtime.files import replacing
from opdock.runtime.text import format_seconds
from opdock.tools import profile as profiling
from opdock.tools.jsonable import to_json
from opdock.tools.page import render_page
from opdock.tools.probes import measure_ceilings

_SHOWN = 12


@model_command
def profile(
    request: Request,
    html: Annotated[Path | None, typer.Option(help="Write a page with the timeline and a roofline.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a JSON trace that Perfetto opens.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs each step's median is taken over.")] = 10,
    everything: Everything = False,
) -> None:
    """Time each step, with its operations and bytes.

    Example: `opdock profile model.onnx --shape batch=1 --html profile.html --trace trace.json`
    """
    request.check_destinations(html, trace)
    model = request.load()
    feeds = request.feeds(model)
    with progress("profiling"):
        result = profiling.profile(model, feeds, runs)
    if trace:
        with replacing(trace) as file:
            file.write(to_json(result.trace_events()).encode())
    if html:
        with progress("measuring the roofline"):
            ceilings = {str(target.backend): measure_ceilings(target) for target in model.targets}
        with replacing(html) as file:
            file.write(render_page(Path(request.name).name, result, ceilings).encode())
    if request.as_json:
        print_json(result)
        return
    print_table(*result.table(result.steps if everything else result.slowest_first()[:_SHOWN], nodes=1))
    say()
    totals = [
        (steps[0].step.op, steps[0].step.backend, len(steps), sum(timed.seconds for timed in steps))
        for steps in grouped(result.steps, lambda timed: (timed.step.op, timed.step.backend))
    ]
    totals.sort(key=lambda total: -total[-1])
    rows = ((*kind, format_seconds(seconds), f"{result.share(seconds):.1%}") for *kind, seconds in totals)
    print_table(["operator", "backend", ">steps", ">time", ">share"], rows)
    say(f"\n{result.summary()}")
    for path in filter(None, (html, trace)):
        say(f"Wrote {path}.")
