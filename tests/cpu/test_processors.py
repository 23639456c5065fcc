"""One generator serves every processor."""

import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from opdock.ir.dtypes import FLOAT32
from opdock.plugin import Expression, Term
from opdock_cpu.native.linker import assembly
from opdock_cpu.native.machine import Machine, cpu_quota, host
from opdock_cpu.vector import attention, pointwise, rows, tile, windows, winograd
from opdock_cpu.vector.code import Code
from opdock_cpu.vector.matrices import Epilogue

AVX2 = Machine("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+fma,+f16c")
NEON = Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
EXP = Epilogue(Expression((Term("input", FLOAT32, leaf=0), Term("Exp", FLOAT32, (0,)))), ("contiguous",) * 2)
RESULT = Epilogue(Expression.identity(FLOAT32), ("contiguous",))

# A generator, its arguments, and an instruction that shows it vectorised on AVX2 and on NEON.
GENERATORS = [
    (tile.tiles, [tile.Format.plain(FLOAT32)], "vfmadd", "fmla"),
    (tile.tiles, [tile.PAIRS], "vpmaddwd", "mla"),
    (pointwise.pointwise, [EXP], "vfmadd", "fmla"),
    (pointwise.transposing_copy, [FLOAT32], "vunpck", "zip"),
    (rows.softmax_rows, [FLOAT32], "vmaxps", "fmla"),
    (rows.normalize_rows, [FLOAT32, 1e-5, True, RESULT], "vsubps", "fsub"),
    (rows.scale_rows, [True, True], "vmulps", "fmul"),
    (windows.combine_taps, ["Sum", FLOAT32, RESULT, "contiguous", windows.TapShape("listed", 3)], "vaddps", "fadd"),
    (winograd.split_patches, [FLOAT32], "vsubps", "fsub"),
    (winograd.join_patches, [FLOAT32], "vsubps", "fsub"),
    (attention.weigh_keys, [0.125, "broadcast", False], "vfmadd", "fmla"),
]


@pytest.mark.parametrize("machine", [AVX2, NEON], ids=["avx2", "neon"])
@pytest.mark.parametrize(("generator", "arguments", "on_avx2", "on_neon"), GENERATORS)
def test_code_is_valid_and_vectorised(generator, arguments, on_avx2, on_neon, machine):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        llvm.Target.from_triple(machine.triple)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite has no {machine.triple}")
    generator.__wrapped__(code := Code(machine, "function"), *arguments)
    instruction, register = (on_avx2, "%ymm") if machine is AVX2 else (on_neon, ".4s")
    assert any(instruction in line and register in line for line in assembly(code).splitlines())


@pytest.mark.skipif(not host().has("avx2"), reason="it needs a processor that can stand in for these")
@pytest.mark.parametrize("level", ["x86-64-v3", "x86-64-v2"])
def test_results_on_a_lesser_processor(level):
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("kernels", "fast", "functions")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        "-k",
        "not alone and not five",
        *files,
    ]
    finished = subprocess.run(command, env=os.environ | {"OPDOCK_CPU": level}, capture_output=True, check=False)
    assert finished.returncode == 0, finished.stdout.decode()[-3000:]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_container_quota(files, cores, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores
