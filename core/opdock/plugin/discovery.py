"""Finds plugins by entry point. Each is loaded on its own, so that a broken one harms no other."""

from __future__ import annotations

import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pluggy

from opdock.errors import BackendError
from opdock.graph.kernel import Kernel
from opdock.ir.graph import OPERATORS
from opdock.plugin import hooks
from opdock.plugin.backend import Backend, KernelTable

GROUP = "opdock.backends"


@dataclass(eq=False)
class Plugin:
    name: str
    package: str
    module: Any = None
    problem: str | None = None
    operators: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class BackendInfo:
    """A backend with its devices, or the reason that it has none."""

    name: str
    package: str
    devices: tuple[str, ...] = ()
    problem: str | None = None


class Registry:
    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        self._manager = pluggy.PluginManager("opdock")
        self._manager.add_hookspecs(hooks)
        self._opened: dict[str, Backend] = {}
        self._tables: dict[tuple[str, frozenset[str]], KernelTable] = {}
        self._lock = threading.RLock()

    def discover(self) -> None:
        from importlib.metadata import entry_points

        found = [(point.dist.name if point.dist else point.module, point) for point in entry_points(group=GROUP)]
        for package, point in sorted(found, key=lambda pair: (pair[0] != "opdock", pair[0], pair[1].name)):
            self.add(point.name, package, point.load)

    def add(self, name: str, package: str, load: Any) -> Plugin:
        """Registers the module that `load()` returns. A failure is kept as the plugin's `problem`."""
        plugin, before = Plugin(name, package), set(OPERATORS)
        try:
            if rival := next((other for other in self.plugins if other.name == name), None):
                raise BackendError(f"the name {name!r} is already taken by the package {rival.package}")
            plugin.module = load()
            if (version := getattr(plugin.module, "OPDOCK_CONTRACT", None)) != hooks.CONTRACT:
                raise BackendError(f"its OPDOCK_CONTRACT is {version!r}, and this opdock needs {hooks.CONTRACT}")
            self._manager.register(plugin.module, name)
            self._manager.check_pending()
            self._call(plugin, "opdock_operators")
            plugin.operators = _defined_since(before)
        except (Exception, SystemExit) as error:
            plugin.problem = _describe(error)
            if plugin.module is not None and self._manager.get_plugin(name) is plugin.module:
                self._manager.unregister(plugin.module)
            for op in _defined_since(before):
                del OPERATORS[op]
        self.plugins.append(plugin)
        self._tables.clear()
        return plugin

    def _call(self, plugin: Plugin, hook: str, **arguments: Any) -> Any:
        others = [module for module in self._manager.get_plugins() if module is not plugin.module]
        return next(iter(self._manager.subset_hook_caller(hook, others)(**arguments)), None)

    def _provides_backend(self, plugin: Plugin) -> bool:
        return any(hook.plugin is plugin.module for hook in self._manager.hook.opdock_backend.get_hookimpls())

    def _backend_class(self, plugin: Plugin) -> type[Backend]:
        offered = self._call(plugin, "opdock_backend")
        if not (isinstance(offered, type) and issubclass(offered, Backend)):
            raise BackendError(f"its opdock_backend hook returned {offered!r}, not a subclass of Backend")
        return offered

    def describe(self) -> list[BackendInfo]:
        described = []
        for plugin in self.plugins:
            if plugin.problem:
                described.append(BackendInfo(plugin.name, plugin.package, problem=plugin.problem))
            elif self._provides_backend(plugin):
                try:
                    devices = tuple(self._backend_class(plugin).devices())
                    described.append(BackendInfo(plugin.name, plugin.package, devices))
                except (Exception, SystemExit) as error:
                    described.append(BackendInfo(plugin.name, plugin.package, problem=_describe(error)))
        return described

    def open(self, address: str) -> Backend:
        """The backend at `name` or `name:device`. Each is opened once."""
        with self._lock:
            if address not in self._opened:
                name, _, device = address.partition(":")
                plugin = self._find(
                    name, "backend", [p for p in self.plugins if p.problem or self._provides_backend(p)]
                )
                try:
                    self._opened[address] = self._backend_class(plugin)(name, device or None)
                except (Exception, SystemExit) as error:
                    raise BackendError(f"the backend {address!r} cannot be used: {_describe(error)}") from error
            return self._opened[address]

    def _find(self, name: str, kind: str, among: list[Plugin]) -> Plugin:
        plugin = next((plugin for plugin in among if plugin.name == name), None)
        if plugin is None:
            raise BackendError(f"there is no {kind} {name!r}; installed are: {', '.join(p.name for p in among)}")
        if plugin.problem:
            raise BackendError(f"the {kind} {name!r} cannot be used: {plugin.problem}")
        return plugin

    def kernels(self, backend: str, overrides: Collection[str] = ()) -> KernelTable:
        """The backend's own kernels, behind those of the plugins named in `overrides`."""
        key = backend, frozenset(overrides)
        with self._lock:
            if key not in self._tables:
                self._tables[key] = KernelTable(self._collect(backend, overrides))
            return self._tables[key]

    def _collect(self, backend: str, overrides: Collection[str]) -> list[Kernel]:
        enabled = [self._find(name, "plugin", self.plugins) for name in overrides]
        claimed: dict[str, Plugin] = {}
        added: list[Kernel] = []
        for plugin in self.plugins:
            if plugin.problem or plugin.name == backend or not (plugin in enabled or plugin.operators):
                continue
            try:
                offered = self._kernels_of(plugin, backend)
            except BackendError:
                if plugin in enabled:
                    raise
                continue
            for kernel in (kernel for kernel in offered if plugin in enabled or kernel.op in plugin.operators):
                if (rival := claimed.setdefault(kernel.op, plugin)) is not plugin:
                    raise BackendError(f"both {rival.name} and {plugin.name} override {kernel.op} on {backend}")
                added.append(kernel)
        return added + self._kernels_of(self._find(backend, "backend", self.plugins), backend)

    def _kernels_of(self, plugin: Plugin, backend: str) -> list[Kernel]:
        try:
            kernels: list[Kernel] = list(self._call(plugin, "opdock_kernels", backend=backend) or ())
            for kernel in kernels:
                kernel.package = plugin.package
        except (Exception, SystemExit) as error:
            raise BackendError(f"the plugin {plugin.name!r} failed to list its kernels: {_describe(error)}") from error
        return kernels


def _defined_since(before: set[str]) -> set[str]:
    """A plugin may be the first to import some of the core's own definitions, which does not make them its."""
    return {op for op in OPERATORS.keys() - before if not OPERATORS[op].build.__module__.startswith("opdock.")}


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, BackendError) else f"{type(error).__name__}: {error}"


@cache
def registry() -> Registry:
    found = Registry()
    found.discover()
    return found


def backends() -> list[BackendInfo]:
    """Every installed backend, each with its devices or the reason that it has none."""
    return registry().describe()
