"""`opdock explain`."""

from opdock.cli import options
from opdock.cli.output import print_json, progress
from opdock.runtime.explanation import Explanation


def explain(
    name: options.ModelName,
    everything: options.Everything = False,
    backend: options.BackendList = None,
    precision: options.PrecisionMode = None,
    threads: options.Threads = None,
    overrides: options.Overrides = None,
    inputs: options.InputFiles = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Show where each layer runs, what was fused, what is copied, and why a backend refused a node.

    Example: `opdock explain model.onnx --backend emulated_npu,cpu --precision fast --shape batch=8`
    """
    model = options.open_model(name, backend, precision, threads, overrides)
    feeds = options.choose_feeds(model, inputs, shapes, seed) if inputs or shapes else None
    with progress("planning"):
        explanation = Explanation.of(*model.prepare(feeds)) if feeds is not None else Explanation.of(model.runner)
    if as_json:
        print_json(explanation)
    else:
        print(explanation.render(every_step=everything))
