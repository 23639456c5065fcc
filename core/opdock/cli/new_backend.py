"""`opdock new-backend`."""

import re
import shlex
from importlib import resources, util
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from opdock.cli.options import AsJson
from opdock.cli.output import print_json, say
from opdock.errors import InputError
from opdock.plugin.discovery import registry
from opdock.plugin.hooks import CONTRACT

# Each template, and where it goes.
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "claims.txt": "claims.txt",
    "entry.py": "$module/__init__.py",
    "backend.py": "$module/backend.py",
}


def new_backend(
    folder: Annotated[Path, typer.Argument(metavar="NAME", help="The backend's name, or a path that ends in it.")],
    as_json: AsJson = False,
) -> None:
    """Write an installable backend into the folder NAME. It passes the conformance suite as it is."""
    name = folder.name
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]{0,62}[A-Za-z0-9])?", name):
        raise InputError(
            f"{name!r} cannot name a backend: use up to 64 letters, digits, _ and -, "
            "starting with a letter and ending with a letter or digit"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already, and is not an empty folder")
    module = f"opdock_{name.lower().replace('-', '_')}"
    if rival := next((plugin for plugin in registry().plugins if plugin.name == name), None):
        raise InputError(f"the name {name!r} is already taken by the package {rival.package}")
    if util.find_spec(module):
        raise InputError(f"a backend named {name!r} would be the module {module}, which is installed already")
    words = {"name": name, "module": module, "package": module.replace("_", "-"), "contract": CONTRACT}
    files = {folder / Template(target).substitute(words): source for source, target in _FILES.items()}
    for path, source in files.items():
        template = resources.files("opdock.cli").joinpath("backend_template", f"{source}.in").read_text("utf-8")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(template).substitute(words), "utf-8")
    if as_json:
        print_json({"backend": name, "files": list(map(str, files))})
        return
    say(f"Wrote the backend {name}. Its kernels are in {folder / module / 'backend.py'}. Next:")
    say(f"  pip install --editable {shlex.quote(str(folder.resolve()))}")
    say(f"  opdock conformance --backend {name}")
