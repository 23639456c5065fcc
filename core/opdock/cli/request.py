"""What every command that takes a model is asked: which model, where it runs, and on which inputs."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate

import opdock
from opdock.cli import options
from opdock.cli.output import note, progress
from opdock.runtime.text import some
from opdock.tools.inputs import gather_feeds


@dataclass(frozen=True)
class Request:
    name: options.ModelName
    backend: options.BackendList = None
    precision: options.PrecisionMode = None
    threads: options.Threads = None
    overrides: options.Overrides = None
    inputs: options.InputFiles = None
    shapes: options.Shapes = None
    seed: options.Seed = 0
    as_json: options.AsJson = False

    @property
    def has_inputs(self) -> bool:
        return bool(self.inputs or self.shapes)

    def load(self) -> opdock.Model:
        with progress(f"loading {self.name}"):
            return opdock.load(self.name, self.backend, self.precision, self.threads, self.overrides)

    def feeds(self, model: opdock.Model) -> dict[str, Any]:
        feeds, random = gather_feeds(model, self.inputs or (), self.shapes or (), self.seed)
        if random:
            note(f"random inputs (seed {self.seed}): {some((f'{spec.name} {spec}' for spec in random), 4)}", "dim")
        return feeds

    def check_destinations(self, *destinations: Path | None) -> None:
        """Refuses, before any long work, a file that cannot be written or that the command also reads."""
        arguments = (self.name, *(self.inputs or ()))
        read = {Path(name).resolve() for argument in arguments for name in (argument, argument.partition("=")[2])}
        for path in filter(None, destinations):
            if path.is_file() and path.resolve() in read:
                raise opdock.InputError(f"{path} is also read by this command, so it will not be overwritten")
            if not path.resolve().parent.is_dir():
                raise opdock.InputError(f"cannot write {path}: its folder does not exist")


def model_command(command: Callable[Concatenate[Request, ...], None]) -> Callable[..., None]:
    """Has typer see the fields of `Request` in place of the command's first parameter. The command's own names win."""
    own = dict(list(inspect.signature(command).parameters.items())[1:])
    shared = {name: item for name, item in inspect.signature(Request).parameters.items() if name not in own}

    @functools.wraps(command)
    def with_request(**arguments: Any) -> None:
        command(Request(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [item.replace(kind=item.KEYWORD_ONLY) for item in (own | shared).values()]
    vars(with_request)["__signature__"] = inspect.Signature(parameters)
    with_request.__annotations__ = {item.name: item.annotation for item in parameters}
    return with_request
