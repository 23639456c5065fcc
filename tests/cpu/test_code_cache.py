"""Whatever is wrong with the cache costs only time."""

import os
import shutil
import subprocess
import sys

import pytest

SCRIPT = """
import sys, opdock
assert opdock.ops.exp(opdock.tensor([0.0], backend="cpu")).numpy()[0] == 1
print("compiled" if "numba" in sys.modules else "cached")
"""


def start(folder):
    environment = os.environ | {"OPDOCK_CACHE": str(folder)}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.strip()


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """By two processes at once."""
    folder = tmp_path_factory.mktemp("cache")
    assert "compiled" in [*map(finish, [start(folder), start(folder)])]
    return folder


def test_a_warm_start_does_not_import_numba(filled):
    assert finish(start(filled)) == "cached"
    assert (filled / "cpu").stat().st_mode & 0o077 == 0


def test_damaged_files_are_replaced(filled, tmp_path):
    shutil.copytree(filled, tmp_path, dirs_exist_ok=True)
    files = sorted((tmp_path / "cpu").iterdir())
    contents = [file.read_bytes() for file in files]
    damage = [contents[1], contents[1][:-1] + b"\xff", contents[2][:100]]
    for file, damaged in zip(files, damage, strict=False):
        file.write_bytes(damaged)
    assert [finish(start(tmp_path)) for _ in range(2)] == ["compiled", "cached"]


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert finish(start(tmp_path / "file")) == "compiled"
