"""`opdock conformance`, its pytest plugin and `opdock new-backend`, as an author runs them."""

import json
import shlex
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from opdock.cli import app
from opdock.conformance.claims import read_claims, write_claims
from opdock.errors import InputError

FLAWED = """
    import os, threading
    import numpy as np
    from opdock.plugin import Backend, HostKernel, hookimpl
    OPDOCK_CONTRACT = 1

    def add(a, b, *, out):
        print("a kernel's chatter")
        out[...] = a + b + (out.size == 17)

    def neg(x, *, out):
        if x.size == 3:
            os._exit(9)
        if x.size == 5:
            threading.Event().wait()
        out[...] = -x

    @hookimpl
    def opdock_backend():
        return Backend

    @hookimpl
    def opdock_kernels(backend):
        return [HostKernel("Add", add, dtypes=[np.float32]), HostKernel("Neg", neg)] if backend == "flawed" else []
"""


@pytest.fixture
def flawed(site):
    site.install("flawed", "flawed", FLAWED)
    return lambda *arguments: site.opdock("conformance", "--backend", "flawed", *arguments)


def test_three_outcomes_are_reported_apart(flawed, site):
    run = flawed("--only", "Add/float32/1?", "--only", "Add/float16/17", "--json", "--junit", "report.xml")
    report = json.loads(run.stdout)
    assert (run.returncode, report["passed"], report["declined"], report["failed"]) == (1, 2, 1, 1)
    suite = ElementTree.parse(site.folder / "report.xml").getroot()[0]
    assert [suite.get(name) for name in ("tests", "skipped", "failures")] == ["4", "1", "1"]
    assert suite.find("*[failure]").get("name") == "Add/float32/17"
    (command,) = (case["command"] for case in report["cases"] if case["status"] == "failed")
    again = site.opdock(*shlex.split(command)[1:])
    assert again.returncode == 1
    assert "0 passed, 0 declined, 1 failed" in again.stdout
    assert command in again.stdout


def test_a_crash_or_a_hang_fails_only_its_case(flawed):
    report = json.loads(flawed("--only", "Neg/float32/[3457]", "--timeout", "5", "--json").stdout)
    assert [case["reason"] for case in report["cases"]] == [
        "it ended the process, with the exit code 9",
        "",
        "it did not finish in 5 s",
        "",
    ]


def test_too_little_coverage_fails(flawed, site):
    nothing = flawed("--only", "Conv/float32/stem")
    assert nothing.returncode == 1
    assert "claims nothing" in nothing.stdout
    assert flawed("--only", "Add/float32/16", "--at-least", "2").returncode == 1
    (site.folder / "claims.txt").write_text("Add/float32 16\nAdd/float16 16\n")
    dropped = flawed("--only", "Add/*/16", "--claims", "claims.txt")
    assert dropped.returncode == 1
    assert "FAILED Add/float16/16: it is on the list of claims" in dropped.stdout


def test_the_pytest_plugin_gives_the_same_verdicts(flawed, site):
    (site.folder / "pytest.ini").write_text("[pytest]\nopdock_backend = flawed\nopdock_claims = claims.txt\n")
    (site.folder / "claims.txt").write_text("Add/float16 16\n")
    chosen = "Add/float32/16 or Add/float32/17 or Add/float16/16 or Add/float16/17 or claims-something"
    output = site.python("-m", "pytest", "-k", chosen).stdout
    assert "2 failed, 2 passed, 1 skipped" in output
    assert "opdock conformance --backend flawed --only Add/float32/17" in output
    (site.folder / "test_own.py").write_text("def test_own(): pass\n")
    assert "collected 1 item" in site.python("-m", "pytest", "test_own.py").stdout


def test_the_pytest_plugin_fails_a_backend_that_is_missing_or_claims_nothing(site):
    site.install("idle", "idle", FLAWED)
    assert (
        "idle claims nothing" in site.python("-m", "pytest", "--opdock-backend=idle", "-k", "claims-something").stdout
    )
    missing = site.python("-m", "pytest", "--opdock-backend=absent")
    assert missing.returncode == pytest.ExitCode.USAGE_ERROR
    assert "there is no backend 'absent'" in missing.stderr


def test_claims_read_back_however_an_editor_saves_them(tmp_path):
    path, ids = tmp_path / "claims.txt", {"Add/float32/1", "Add/float32/2", "Conv/int8/qdq-stem"}
    write_claims(path, sorted(ids))
    assert read_claims(path, ids) == ids
    path.write_text(path.read_text() + "\n  Add/float32/1  # a whole id\n", "utf-8-sig", newline="\r\n")
    assert read_claims(path, ids) == ids
    with pytest.raises(InputError, match=r"line 3 .* Conv/int8/qdq-stem, but there is no such case"):
        read_claims(path, ids - {"Conv/int8/qdq-stem"})
    path.write_text("")
    with pytest.raises(InputError, match="claims no case"):
        read_claims(path, ids)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("conformance -b absent", "there is no backend"),
        ("conformance -b emulated_npu,cpu", "fallback off"),
        ("conformance -b cpu --only Nope", "no case matches"),
        ("conformance -b cpu --claims absent.txt", "cannot read the claims"),
        ("conformance -b cpu --record taken/kept --only Add", "would drop claims"),
        ("conformance -b cpu --claims taken/kept --junit taken/kept", "will not overwrite"),
        ("conformance -b cpu --junit absent/report.xml", "cannot write"),
        ("new-backend taken", "exists already"),
        ("new-backend taken/kept", "exists already"),
        ("new-backend cpu", "already taken"),
        ("new-backend npu", "installed already"),
        ("new-backend 'a\"b'", "cannot name a backend"),
        ("new-backend a,b", "cannot name a backend"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(arguments, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (kept := tmp_path / "taken" / "kept").write_text("mine")
    run = CliRunner().invoke(app, shlex.split(arguments))
    assert run.exit_code == 2
    assert complaint in run.stderr
    assert sorted(tmp_path.rglob("*")) == [kept.parent, kept]
    assert kept.read_text() == "mine"
