"""The emulated_npu backend's entry point. It stays light: everything else is imported on first use."""

from collections.abc import Iterable

from opdock.plugin import Backend, Kernel, hookimpl

OPDOCK_CONTRACT = 1


@hookimpl
def opdock_backend() -> type[Backend]:
    from opdock_npu.backend import NpuBackend

    return NpuBackend


@hookimpl
def opdock_kernels(backend: str) -> Iterable[Kernel] | None:
    if backend != "emulated_npu":
        return None
    from opdock_npu.compiler.kernels import KERNELS

    return KERNELS
