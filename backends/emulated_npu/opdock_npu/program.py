"""A region on the NPU. Formats and weights are settled once, and instructions are written for each shape."""

from __future__ import annotations

import hashlib
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from opdock.plugin import (
    Array,
    BackendError,
    Buffer,
    Graph,
    Launch,
    Options,
    Program,
    Sizes,
    Step,
    StepInfo,
    StepTrace,
    UnsupportedError,
    blame,
    dtypes,
)
from opdock_npu import isa
from opdock_npu.compiler.layer import Layer
from opdock_npu.compiler.linker import assemble
from opdock_npu.compiler.placement import Home, Placement, kernel_of
from opdock_npu.isa import Space, Symbol
from opdock_npu.memory import DeviceBuffer
from opdock_npu.precision import LARGEST_HALF
from opdock_npu.profile import Profile
from opdock_npu.simulator import ProgramError, Simulation, StepReport

MAX_SAVED = 64  # streams for one model; the oldest goes first
MAX_UNPACKED = 16  # shapes of one region: a checked stream takes far more memory than a compressed one


class NpuProgram(Program):
    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        options: Options,
        profile: Profile,
        allocate: Callable[[int], DeviceBuffer],
    ) -> None:
        placement = Placement(steps, options, allocate)
        self.profile, self.saved, self.input_count = profile, options.saved, len(graph.inputs)
        self.layers, self.homes, self.arena = placement.layers, placement.homes, placement.arena
        self.kernels = [kernel_of(step) for step in steps]
        self.steps = [_described(StepInfo.of(step), layer) for step, layer in zip(steps, self.layers, strict=True)]
        self.constant_bytes = sum(home.buffer.nbytes for home in self.homes if home.buffer)
        self.simulate = lru_cache(MAX_UNPACKED)(_simulate)

    def bind(self, sizes: Sizes) -> NpuLaunch:
        layers, offsets = [layer.bound(sizes) for layer in self.layers], self.arena.offsets(sizes)
        symbols = tuple(self._symbol(home, sizes) for home in self.homes)
        recipe = isa.ENCODING, self.profile, [kernel.name for kernel in self.kernels], layers
        key = hashlib.blake2b(repr(recipe).encode(), digest_size=16).hexdigest()
        # A saved stream is checked as a new one is. If it is missing or damaged, it is compiled again.
        with suppress(KeyError, zlib.error, ValueError, ProgramError):
            return NpuLaunch(self, layers, offsets, symbols, self.saved[key])
        code = assemble(self.kernels, layers, [step.sources for step in self.steps], self.profile)
        self.saved[key] = stream = zlib.compress(code.tobytes(), 1)
        for oldest in list(self.saved)[:-MAX_SAVED]:
            self.saved.pop(oldest, None)
        return NpuLaunch(self, layers, offsets, symbols, stream)

    def _symbol(self, home: Home, sizes: Sizes) -> Symbol:
        if (nbytes := sizes[home.nbytes]) > isa.MAX_TENSOR_BYTES:
            raise UnsupportedError(f"the tensor {home.name!r} has {nbytes:,} bytes, and the NPU addresses under 2 GiB")
        is_input = home.argument is not None and home.argument < self.input_count
        return Symbol(home.name, nbytes, is_input or home.buffer is not None)


def _simulate(stream: bytes, symbols: Sequence[Symbol], profile: Profile) -> Simulation:
    encoded = zlib.decompressobj().decompress(stream, isa.MAX_INSTRUCTIONS * isa.INSTRUCTION.itemsize)
    return Simulation(np.frombuffer(bytearray(encoded), isa.INSTRUCTION), symbols, profile)


def _described(info: StepInfo, layer: Layer) -> StepInfo:
    stored = isa.DTYPES[layer.output.type]
    narrowed = f"{stored} " if stored.itemsize < info.outputs[0].dtype.itemsize else ""
    return replace(info, layout=(narrowed + (layer.format.name if layer.format else info.layout)).strip())


class NpuLaunch(Launch):
    def __init__(
        self, program: NpuProgram, layers: list[Layer], offsets: list[int], symbols: tuple[Symbol, ...], stream: bytes
    ) -> None:
        self.program, self.layers, self.offsets, self.symbols, self.stream = program, layers, offsets, symbols, stream
        self.workspace_size = offsets[-1]
        if self.simulation.step_count != len(layers):
            raise ProgramError(f"the stream has {self.simulation.step_count} steps, not {len(layers)}")

    @property
    def simulation(self) -> Simulation:
        return self.program.simulate(self.stream, self.symbols, self.program.profile)

    def listing(self) -> str:
        titles = [f"{step.op} {step.epilogue} {list(step.sources)}" for step in self.program.steps]
        return "\n".join(isa.disassemble(self.simulation.code, self.symbols, titles))

    def run(self, buffers: Sequence[Buffer], workspace: Buffer) -> None:
        for _ in self._execute(buffers, workspace):
            pass

    def trace(self, buffers: Sequence[Buffer], workspace: Buffer, *, capture: bool = False) -> list[StepTrace]:
        results = self._execute(buffers, workspace)
        return [
            self._traced(report, (_read(result, layer, step),) if capture else ())
            for result, layer, step, report in zip(
                results, self.layers, self.program.steps, self.simulation.reports, strict=True
            )
        ]

    def _execute(self, buffers: Sequence[Buffer], workspace: Buffer) -> Iterator[Buffer]:
        """Yields each step's result, while it is still in memory."""
        tensors = []
        for home, symbol in zip(self.program.homes, self.symbols, strict=True):
            tensor = home.buffer if home.argument is None else buffers[home.argument]
            if home.slot is not None:
                tensor = workspace.part(self.offsets[home.slot], symbol.nbytes)
            if not isinstance(tensor, DeviceBuffer) or tensor.nbytes < symbol.nbytes:
                raise BackendError(f"the tensor {home.name!r} needs {symbol.nbytes:,} bytes of the NPU's own memory")
            tensors.append(tensor)
        run = self.simulation.run([tensor.address for tensor in tensors])
        for overflows, layer, step in zip(run, self.layers, self.program.steps, strict=True):
            if overflows:
                self._report_overflow(overflows, step)
            yield tensors[layer.output.space - Space.MEMORY]

    def _report_overflow(self, instructions: list[int], step: StepInfo) -> None:
        """A float16 model asks for infinity here. For a float32 one, infinity would be a wrong result."""
        for space in self.simulation.code["operands"][instructions, :2, isa.SPACE].flat:
            if space >= Space.MEMORY and (home := self.program.homes[space - Space.MEMORY]).dtype == dtypes.FLOAT32:
                problem = f"float16 overflow: the tensor {home.name!r} has a value beyond {LARGEST_HALF:,}"
                raise blame(BackendError(problem), step.op, step.sources)
        where = blame(BackendError("float16 overflow: a finite value became infinite"), step.op, step.sources)
        warnings.warn(str(where), RuntimeWarning, stacklevel=2)

    def _traced(self, report: StepReport, outputs: tuple[Array, ...]) -> StepTrace:
        profile = self.program.profile
        tick = 1e-6 / profile.clock_mhz
        counters = {"cycles": report.cycles, "utilisation": report.utilisation, "dma_bytes": report.dma_bytes}
        counters |= {f"busy:{unit.name.lower()}": share for unit, share in report.busy.items()}
        for name, capacity in vars(profile.buffers).items():
            counters[f"peak:{name}"] = report.peak_bytes[Space[name.upper()]] / capacity
        spans = [
            (f"core {core} {unit.name.lower()}", opcode.name.lower(), start * tick, (end - start) * tick)
            for core, unit, opcode, start, end in report.spans
        ]
        return StepTrace(report.start * tick, report.cycles * tick, outputs, counters, spans)


def _read(buffer: Buffer, layer: Layer, step: StepInfo) -> Array:
    """A step's result as the model has it."""
    tensor = layer.output
    shape = layer.format.padded(tensor.shape, isa.SIZES[tensor.type]) if layer.format else tensor.shape
    elements = np.empty(math.prod(map(int, shape)), isa.DTYPES[tensor.type])
    buffer.read(elements.view(np.uint8))
    if layer.format:
        return layer.format.unpack(elements, tensor.shape).astype(step.outputs[0].dtype)
    strides = [stride * elements.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, elements.dtype, elements, 0, strides).astype(step.outputs[0].dtype)
