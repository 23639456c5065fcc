"""The opencl backend's entry point. It stays light: everything else is imported on first use."""

from collections.abc import Iterable
from importlib.util import find_spec

from opdock.plugin import Backend, BackendError, Kernel, hookimpl

OPDOCK_CONTRACT = 1


@hookimpl
def opdock_backend() -> type[Backend]:
    if find_spec("pyopencl") is None:
        raise BackendError('PyOpenCL is not installed. In opdock\'s folder, run: pip install ".[opencl]"')
    from opdock_opencl.backend import OpenClBackend

    return OpenClBackend


@hookimpl
def opdock_kernels(backend: str) -> Iterable[Kernel] | None:
    if backend != "opencl":
        return None
    from opdock_opencl.kernels import KERNELS

    return KERNELS
