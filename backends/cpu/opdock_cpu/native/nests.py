"""Compiles the Numba loop nests into the code cache."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import llvmlite.binding as llvm

from opdock_cpu.native.linker import link

_LOG = logging.getLogger("opdock")
# Numba reports an exception by first taking the interpreter lock. Nests raise none, so LLVM may drop all of that.
_NO_EXCEPTIONS = "define void @numba_gil_ensure(ptr %state) { unreachable }"


@cache
def nest_address(module: str, name: str, signature: str = "void(int64)") -> int:
    """The machine code of a function in `opdock_cpu.loops`."""

    def build(prefix: str) -> llvm.ModuleRef:
        with _announced(f"Compiling the cpu backend's {module} loops. This happens once on a machine."):
            import numba

            function = getattr(importlib.import_module(f"opdock_cpu.loops.{module}"), name).py_func
            compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(function)
        code = llvm.parse_assembly(compiled.inspect_llvm())
        code.link_in(llvm.parse_assembly(_NO_EXCEPTIONS))
        for defined in (*code.functions, *code.global_variables):
            if defined.name == compiled.native_name:
                defined.name = prefix + name
            elif not defined.is_declaration:
                defined.linkage = "internal"
        return code

    return link((module, name), build)(name)


@contextmanager
def _announced(message: str) -> Iterator[None]:
    from rich.console import Console

    _LOG.info(message)
    with Console(stderr=True).status(message) if sys.stderr and sys.stderr.isatty() else nullcontext():
        yield
