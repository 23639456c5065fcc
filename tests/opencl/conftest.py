import pytest

from opdock_opencl.backend import OpenClBackend


@pytest.fixture
def device():
    """The one that `backend="opencl"` uses."""
    return OpenClBackend("opencl", None).device
