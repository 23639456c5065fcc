"""The backends that a user listed, with the user's options."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, get_args

from opdock.errors import Error, InputError
from opdock.graph.decompose import takes
from opdock.ir.graph import Node
from opdock.plugin.backend import Backend, Options, Precision
from opdock.plugin.discovery import registry

BackendChoice: TypeAlias = str | Backend | Sequence[str] | Sequence[Backend] | None


@dataclass(frozen=True, eq=False)
class Target:
    backend: Backend
    options: Options
    overrides: tuple[str, ...] = ()

    @property
    def runs_definitions(self) -> bool:
        return self.backend.runs_definitions

    def refusal(self, node: Node) -> str | None:
        return self.backend.refusal(node, self.options)


def _listed(given: Any) -> list[str]:
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise InputError(f"backends and overrides go by a name or a list of names, not {given!r}")
    return [name.strip() for name in names if name.strip()]


def open_backends(backend: BackendChoice) -> list[Backend]:
    """From a name, `name:device` or a preference list. The default is `OPDOCK_BACKEND`, else cpu."""
    if isinstance(backend, Backend):
        return [backend]
    if isinstance(backend, list | tuple) and backend and all(isinstance(item, Backend) for item in backend):
        return list(backend)
    addresses = _listed(os.environ.get("OPDOCK_BACKEND", "") if backend is None else backend) or ["cpu"]
    return [registry().open(address) for address in dict.fromkeys(addresses)]


def choose_targets(
    backend: BackendChoice = None,
    precision: Precision = "exact",
    threads: int | None = None,
    overrides: str | Sequence[str] | None = None,
) -> list[Target]:
    if precision not in get_args(Precision):
        raise InputError(f"precision must be 'exact' or 'fast', not {precision!r}")
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a whole number of at least 1, not {threads!r}")
    enabled = _listed(os.environ.get("OPDOCK_OVERRIDES", "") if overrides is None else overrides)
    return [
        Target(opened, Options(registry().kernels(opened.name, enabled), precision, threads), tuple(enabled))
        for opened in open_backends(backend)
    ]


def explain_refusal(node: Node, targets: Sequence[Target]) -> str:
    """Why no listed backend runs the node, and what would."""
    reasons = "; ".join(f"{target.backend} refuses because {target.refusal(node)}" for target in targets)
    message = f"node {next(iter(node.sources), node.op)!r} needs {node}, but {reasons}"
    for target in targets:
        if takes(Target(target.backend, replace(target.options, precision="fast")), node):
            return f'{message}. It would run with precision="fast"'
    return f"{message}. {suggest_cpu(targets)}"


def suggest_cpu(targets: Sequence[Target]) -> str:
    try:
        registry().open("cpu")
    except Error:
        return "No installed backend runs it"
    return f'It would run with backend="{",".join(str(target.backend) for target in targets)},cpu"'
