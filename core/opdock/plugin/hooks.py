"""The hooks. An entry point in the group `opdock.backends` names a module that implements any of them.

That module sets `OPDOCK_CONTRACT` to the version that it was written for. It is imported whenever any backend is
used, so it imports its driver inside the hooks, not at the top.
"""

from collections.abc import Iterable

import pluggy

from opdock.graph.kernel import Kernel
from opdock.plugin.backend import Backend

CONTRACT = 1

hookimpl = pluggy.HookimplMarker("opdock")
hookspec = pluggy.HookspecMarker("opdock")


@hookspec
def opdock_backend() -> type[Backend] | None:
    """The backend that goes by the entry point's name."""


@hookspec
def opdock_kernels(backend: str) -> Iterable[Kernel] | None:
    """Kernels for the backend of this name, best first.

    Those for another package's backend apply to the plugin's own operators at once, and to all others only when the
    user lists the plugin in `overrides`.
    """


@hookspec
def opdock_operators() -> None:
    """Defines operators, with `define("your.domain.Name", ...)`."""
