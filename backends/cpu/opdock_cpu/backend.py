"""The cpu backend."""

from opdock.plugin import Backend


class CpuBackend(Backend):
    runs_definitions = True
