"""The options that commands share."""

from typing import Annotated, Literal

import typer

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
