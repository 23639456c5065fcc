"""The cpu backend's entry point. It stays light: everything else is imported on first use."""

from opdock.plugin import Backend, Kernel, hookimpl

OPDOCK_CONTRACT = 1


@hookimpl
def opdock_backend() -> type[Backend]:
    from opdock_cpu.backend import CpuBackend

    return CpuBackend


@hookimpl
def opdock_kernels(backend: str) -> list[Kernel] | None:
    if backend != "cpu":
        return None
    from opdock_cpu.kernels.catalogue import all_kernels

    return all_kernels()
