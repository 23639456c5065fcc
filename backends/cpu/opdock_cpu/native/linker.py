"""Compiles LLVM IR and links it into this process, through a cache of object files on disk."""

import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache, wraps
from pathlib import Path
from typing import Concatenate, ParamSpec

import llvmlite
import llvmlite.binding as llvm

from opdock.plugin import code_cache
from opdock_cpu.native.machine import Machine, host
from opdock_cpu.vector.code import Code

Recipe = ParamSpec("Recipe")

_DIGEST_BYTES = 16
_LOCK = threading.RLock()
# A child must not inherit the lock, or LLVM, in the middle of another thread's work.
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]


@cache
def _generator_digest() -> bytes:
    """Any change to what generates the code, or to what it runs on, starts a new cache."""
    package = Path(__file__).parents[1]
    files = sorted(file for part in ("native", "vector", "loops") for file in (package / part).glob("*.py"))
    return _digest(b"".join([*map(Path.read_bytes, files), repr((host(), llvmlite.__version__)).encode()]))


def _target_machine(machine: Machine) -> llvm.TargetMachine:
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, jit=True
    )


_shared_target_machine = cache(_target_machine)


def optimised(module: llvm.ModuleRef, machine: Machine) -> llvm.ModuleRef:
    """Generators choose their own vectors and unrolling, so LLVM only tidies up."""
    target = _shared_target_machine(machine)
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def assembly(code: Code) -> str:
    """What a function compiles to, for its own machine."""
    module = optimised(llvm.parse_assembly(code.finish()), code.machine)
    return str(_shared_target_machine(code.machine).emit_assembly(module))


@cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host()))
    engine._closed = True  # never freed: workers are still in its code while the interpreter shuts down
    return engine


def link(recipe: Hashable, build: Callable[[str], llvm.ModuleRef]) -> Callable[[str], int]:
    """Loads the module that `build(prefix)` makes, and returns a lookup for the symbols that start with the prefix."""
    name = _digest(_generator_digest() + repr(recipe).encode()).hex()
    prefix, file = f"opdock_{name}_", code_cache.folder("cpu") / f"{name}.o"
    with _LOCK:
        if (code := code_cache.recall(file)) is None:
            code = _shared_target_machine(host()).emit_object(optimised(build(prefix), host()))
            code_cache.keep(file, code)
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
    return lambda symbol: int(_engine().get_function_address(prefix + symbol))


def generated(generate: Callable[Concatenate[Code, Recipe], None]) -> Callable[Recipe, int]:
    """Turns a generator into a function from its other arguments to the address of its machine code."""
    addresses: dict[Hashable, int] = {}

    @wraps(generate)
    def address_of(*arguments: Recipe.args, **keywords: Recipe.kwargs) -> int:
        def build(prefix: str) -> llvm.ModuleRef:
            generate(code := Code(host(), prefix + generate.__name__), *arguments, **keywords)
            return llvm.parse_assembly(code.finish())

        recipe = generate.__name__, arguments, *keywords.items()
        with _LOCK:
            if recipe not in addresses:
                addresses[recipe] = link(recipe, build)(generate.__name__)
            return addresses[recipe]

    return address_of
