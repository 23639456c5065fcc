"""The `opdock` command. Each command reads its options, calls a tool and prints what that returns."""

from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from opdock.cli import backends, bench, conformance, diff, explain, new_backend, profile, run, tune
from opdock.cli.compile import compile_model
from opdock.cli.output import EXIT_ERROR, note
from opdock.errors import Error


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A user's mistake is one line. Only a bug gets a traceback."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Error, OSError, MemoryError) as error:
            note(f"error: {error}", style="red")
            raise typer.Exit(EXIT_ERROR) from error


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opdock {metadata.version('opdock')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run ONNX models on plugin backends, and see where and how well each layer runs.

    The exit code is 0 for success, 1 when a check finds a fault, and 2 for an error in the request.
    """


app.command("backends")(backends.backends)
app.command("run")(run.run)
app.command("explain")(explain.explain)
app.command("diff")(diff.diff)
app.command("profile")(profile.profile)
app.command("bench")(bench.bench)
app.command("tune")(tune.tune)
app.command("compile")(compile_model)
app.command("conformance")(conformance.conformance)
app.command("new-backend")(new_backend.new_backend)


def main() -> None:
    app(prog_name="opdock")
