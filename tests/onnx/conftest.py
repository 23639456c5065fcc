import re
import sys
from pathlib import Path

import pytest


@pytest.fixture
def scarce_memory():
    """An allocation of many gigabytes fails at once, however large the machine is."""
    if sys.platform != "linux":
        pytest.skip("it needs Linux's limit on data")
    import resource

    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = used + (3 << 30)
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if soft == resource.RLIM_INFINITY else min(wanted, soft), hard))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
