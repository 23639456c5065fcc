import os
import subprocess
import sys
import textwrap

import pytest

from opdock.conformance.cases import all_cases
from opdock.plugin.discovery import registry


@pytest.fixture(scope="session")
def cases():
    return all_cases()


@pytest.fixture(autouse=True)
def _forget_added_plugins():
    count = len(registry().plugins)
    yield
    del registry().plugins[count:]


class Site:
    """A folder of installed packages, which only the processes started from here see."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, package, name, source):
        info = self.folder / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[opdock.backends]\n{name} = {package}\n")
        (self.folder / f"{package}.py").write_text(textwrap.dedent(source))

    def python(self, *arguments):
        path = str(self.folder)
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
            check=False,
        )

    def opdock(self, *arguments):
        return self.python("-m", "opdock.cli", *arguments)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
