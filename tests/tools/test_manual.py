"""Runs the manual's snippets, in a folder with `model.onnx`, whose input is `x`, and `in.npz`.

A page's Python blocks run in order as one program. Of its shell blocks, the `opdock` commands on that model run.
A block right after the line `<!-- not run -->` is left out.
"""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import typer.main

from opdock.cli import app
from tools.small_models import noise

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"(<!-- not run -->\s*)?^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    found = FENCED.findall(page.read_text("utf-8"))
    return [textwrap.dedent(code) for skipped, language, code in found if language in languages and not skipped]


def commands(page):
    lines = "\n".join(blocks(page, "sh", "bash", "console")).replace("\\\n", " ").splitlines()
    found = (re.match(r"(?:\$ )?opdock (\w+ model\.(?:onnx|opdock)[^#|>]*)", line) for line in lines)
    return [match[1] for match in found if match]


def pages(having=lambda page: True):
    return pytest.mark.parametrize("page", list(filter(having, PAGES)), ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def inputs(folder):
    np.savez("in.npz", x=noise(2, 16))
    np.save("x.npy", noise(2, 16))


@pages(having=lambda page: blocks(page, "python"))
def test_python_runs(page):
    Path("page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pages(having=commands)
def test_commands_run(page, cli):
    for command in commands(page):
        assert cli(command + " --seconds 0" * command.startswith(("bench", "tune")))


@pages()
def test_links_lead_somewhere(page):
    prose = re.sub("`[^`]*`", "", FENCED.sub("", page.read_text("utf-8")))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text("utf-8")] == []


def test_every_option_of_a_model_command_is_documented():
    page = (ROOT / "docs" / "command-line.md").read_text("utf-8")
    documented_elsewhere = {"conformance", "new-backend"}
    options = {
        parameter.opts[0]
        for name, command in typer.main.get_command(app).commands.items()
        for parameter in command.params
        if name not in documented_elsewhere and parameter.opts[0].startswith("--")
    }
    assert {option for option in options if option not in page} == set()
