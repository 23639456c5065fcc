"""The emulated_npu backend's entry point. It stays light: everything else is imported on first use."""

from opdock.plugin import Backend, hookimpl

OPDOCK_CONTRACT = 1


@hookimpl
def opdock_backend() -> type[Backend]:
    from opdock_npu.backend import NpuBackend

    return NpuBackend
