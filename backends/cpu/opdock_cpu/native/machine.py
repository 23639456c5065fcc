"""The processor that code is generated for. Every vector width and tile size follows from here."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from opdock.plugin import BackendError, DType

_X86_LEVELS = {"x86-64-v2": "sse4.2", "x86-64-v3": "avx2 fma f16c bmi2", "x86-64-v4": "avx512vl avx512bw avx512dq fma"}


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str  # in LLVM's spelling: "+avx2,-avx512f"

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def has_masks(self, dtype: DType) -> bool:
        """Whether it moves chosen lanes of this type in one instruction."""
        return self.vector_bytes == 64 or (self.vector_bytes == 32 and dtype.itemsize >= 4)

    @property
    def tile_rows(self) -> int:
        return 6

    @property
    def tile_vectors(self) -> int:
        """A tile's sums, one row of weights and one broadcast must all fit in 16 or 32 registers."""
        return 2 if self.is_x86 and self.vector_bytes < 64 else 4

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni") if self.vector_bytes == 64 else self.has("avxvnni")

    @property
    def has_quick_int16(self) -> bool:
        """Elsewhere a 16-bit product takes as many instructions as a float32 one."""
        return self.is_x86

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.vector_bytes == 64 or not self.is_x86

    def __str__(self) -> str:
        return f"{self.cpu}, {8 * self.vector_bytes}-bit vectors{', VNNI' if self.has_vnni else ''}"


@cache
def host() -> Machine:
    """This processor, or the lesser one that `OPDOCK_CPU` names."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    real = Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    if not (level := os.environ.get("OPDOCK_CPU")):
        return real
    usable = [name for name, needs in _X86_LEVELS.items() if all(map(real.has, needs.split()))]
    if level not in usable:
        raise BackendError(f"OPDOCK_CPU is {level!r}, but this processor can stand in only for {usable}")
    return Machine(real.triple, level, ",".join(f"+{feature}" for feature in _X86_LEVELS[level].split()))


@cache
def default_threads() -> int:
    """One for each core that this process may use, within its container's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = Path("/sys/devices/system/cpu")
    cores = {_words(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed}
    return min(len(cores), cpu_quota(Path("/sys/fs/cgroup")) or len(cores))


def cpu_quota(cgroup: Path) -> int | None:
    """The whole cores that a control group of version 2 or 1 grants, if it sets a limit."""
    limit = _words(cgroup / "cpu.max") or _words(cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us")
    return max(int(limit[0]) // int(limit[1]), 1) if limit and limit[0].isdigit() else None


def _words(*files: Path) -> tuple[str, ...]:
    return tuple(word for file in files if file.exists() for word in file.read_text().split())
