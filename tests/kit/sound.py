"""A correct backend in NumPy, for tests to break one part of."""

import itertools
from types import ModuleType

from opdock.conformance.check import Subject
from opdock.ir.graph import OPERATORS
from opdock.plugin import CONTRACT, POINTWISE, PRIMITIVES, Backend, HostKernel, hookimpl
from opdock.plugin.discovery import registry
from opdock.plugin.host import definition_kernel

_SERIALS = itertools.count()


def pointwise(*operands, out, expression):
    out[...] = expression.evaluate(*operands)


def sound_kernels():
    defined = [op for op, operator in OPERATORS.items() if operator.compute and op not in PRIMITIVES]
    named = [HostKernel(op, definition_kernel(op).function, strided=True) for op in defined]
    return [*named, HostKernel(POINTWISE, pointwise)]


def installed(*kernels, device=Backend, alone=False, precision="exact"):
    """The sound backend, with these kernels ahead of its own."""
    name = f"tested{next(_SERIALS)}"
    module = ModuleType(name)
    module.OPDOCK_CONTRACT = CONTRACT
    module.opdock_backend = hookimpl(lambda: device)
    table = [*kernels, *([] if alone else sound_kernels())]
    module.opdock_kernels = hookimpl(lambda backend: table if backend == name else [])
    registry().add(name, "tests", lambda: module)
    return Subject.of(name, precision)
