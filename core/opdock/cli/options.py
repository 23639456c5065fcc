"""The options that commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import opdock
from opdock.cli.output import note, progress
from opdock.tools.inputs import gather_feeds

_TARGET, _INPUTS = "Where it runs", "Inputs"

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="An `.onnx` or `.opdock` file, or `hf://owner/repo/file.onnx`.")
]
BackendList = Annotated[
    str | None,
    typer.Option(
        "--backend",
        "-b",
        metavar="NAME",
        help="A name, `name:device` or a preference list such as `emulated_npu,cpu`. "
        "By default `OPDOCK_BACKEND`, else what an `.opdock` file was saved for, else `cpu`.",
        rich_help_panel=_TARGET,
    ),
]
PrecisionMode = Annotated[
    Literal["exact", "fast"] | None,
    typer.Option(
        "--precision",
        "-p",
        help="`fast` allows 16-bit products. By default what an `.opdock` file was saved for, else `exact`.",
        rich_help_panel=_TARGET,
    ),
]
Threads = Annotated[
    int | None, typer.Option("--threads", min=1, help="By default one for each core.", rich_help_panel=_TARGET)
]
Overrides = Annotated[
    str | None,
    typer.Option(
        "--overrides", metavar="PLUGINS", help="Plugins whose kernels replace a backend's own.", rich_help_panel=_TARGET
    ),
]
InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--inputs",
        "-i",
        metavar="[NAME=]FILE",
        help="An `.npz`, `.npy`, `.safetensors`, `.pb` or `.json` file. Repeatable. Without any, inputs are random.",
        rich_help_panel=_INPUTS,
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        "-s",
        metavar="NAME=SIZES",
        help="The shape of a random input (`input_ids=1x128`), or the size of a named dimension (`batch=8`). "
        "Repeatable. Sizes left open are 1.",
        rich_help_panel=_INPUTS,
    ),
]
Seed = Annotated[int, typer.Option("--seed", min=0, help="The seed of random inputs.", rich_help_panel=_INPUTS)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Everything = Annotated[bool, typer.Option("--all", help="List every step.")]


def open_model(
    name: str, backend: str | None, precision: PrecisionMode, threads: int | None, overrides: str | None
) -> opdock.Model:
    with progress(f"loading {name}"):
        return opdock.load(name, backend=backend, precision=precision or "exact", threads=threads, overrides=overrides)


def choose_feeds(model: opdock.Model, files: InputFiles, shapes: Shapes, seed: int) -> dict[str, Any]:
    feeds, random = gather_feeds(model, files or (), shapes or (), seed)
    if random:
        listed = ", ".join(f"{spec.name} {spec}" for spec in random[:4])
        note(f"random inputs (seed {seed}): {listed}{f' and {len(random) - 4} more' if random[4:] else ''}", "dim")
    return feeds


def check_destinations(destinations: Iterable[Path | None], model: str, files: InputFiles) -> None:
    """Refuses, before any long work, a file that cannot be written or that the command also reads."""
    read = {Path(name).resolve() for item in (model, *(files or ())) for name in (item, item.partition("=")[2])}
    for path in filter(None, destinations):
        if path.resolve() in read:
            raise opdock.InputError(f"{path} is also read by this command, so it will not be overwritten")
        if not path.resolve().parent.is_dir():
            raise opdock.InputError(f"cannot write {path}: its folder does not exist")
