"""PoCL runs a work-group serially, on host memory. oclgrind finds the races and stray accesses that this hides."""

import shutil

import pytest

from .programs import python

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is not installed")

# Unoptimised, because its simulator miscomputes what LLVM makes of vector comparisons.
OCLGRIND = ("oclgrind", "--data-races", "--uniform-writes", "--build-options", "-O0", "--max-errors", "3")
WITHOUT_BARRIERS = """
import kernel_cases, opdock_opencl.device as device
link = device.link
device.link = lambda *arguments: link(*arguments).replace("barrier(CLK_LOCAL_MEM_FENCE);", "")
try:
    kernel_cases.check(kernel_cases.CALLS["reduce-rows"], "racing")
except kernel_cases.harness.Violation:
    pass
"""


@pytest.mark.parametrize("tiling", ["gpu", "cpu"])
def test_kernels_neither_race_nor_stray(tiling, tmp_path):
    output, complaints = python("kernel_cases.py", under=OCLGRIND, OPDOCK_OPENCL_TILING=tiling, OPDOCK_CACHE=tmp_path)
    assert "Oclgrind" in output
    assert not complaints


def test_a_missing_barrier_would_be_found(tmp_path):
    _, complaints = python("-c", WITHOUT_BARRIERS, under=OCLGRIND, OPDOCK_CACHE=tmp_path)
    assert "data race" in complaints


def test_binaries_are_kept_and_a_damaged_one_costs_only_time(tmp_path):
    """oclgrind, unlike PoCL, has no cache of its own."""
    script = "import kernel_cases; kernel_cases.check(kernel_cases.CALLS['halves'], 'cached')"
    python("-c", script, under=OCLGRIND, OPDOCK_CACHE=tmp_path)
    probe, kernel = sorted(tmp_path.glob("opencl/*/*.bin"), key=lambda file: file.stat().st_size)
    written = probe.stat().st_ino
    kernel.write_bytes(kernel.read_bytes()[:100])
    python("-c", script, under=OCLGRIND, OPDOCK_CACHE=tmp_path)
    assert probe.stat().st_ino == written
    assert kernel.stat().st_size > 100
    python("-c", script, under=OCLGRIND, OPDOCK_CACHE=kernel)  # a file, under which nothing can be written
