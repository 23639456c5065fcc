"""One instruction stream on one chip. Cycles never depend on data, so it is checked and timed once for all runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opdock.plugin import Array, HostBuffer
from opdock_npu.isa import BUFFERS, Opcode, Space, Symbol, Unit
from opdock_npu.profile import Profile
from opdock_npu.simulator.costs import Costs
from opdock_npu.simulator.queues import Schedule
from opdock_npu.simulator.rules import ProgramError, Stream
from opdock_npu.simulator.shadow import check_step
from opdock_npu.simulator.values import execute, scratch_bytes

_SPAN_RESOLUTION = 1 / 200  # of a step: the timeline hides shorter gaps


@dataclass(frozen=True)
class StepReport:
    """What happened between two barriers. Times are in cycles, and shares are averaged over all the chip's cores."""

    start: int
    cycles: int
    dma_bytes: int
    utilisation: float  # of the matrix units' multipliers
    busy: dict[Unit, float]
    peak_bytes: dict[Space, int]
    spans: list[tuple[int, Unit, Opcode, float, float]]  # core, unit, opcode, start and end


class Simulation:
    def __init__(self, code: Array, symbols: Sequence[Symbol], profile: Profile) -> None:
        """Raises a `ProgramError` unless the code is safe to execute and has one possible result."""
        stream = Stream(code, symbols, profile)
        self.code, self.symbols, self.profile = code, symbols, profile
        self._costs = Costs.of(stream)
        self._schedule = Schedule.of(stream, self._costs)
        # Cores share nothing within a step, so they take turns on one set of buffers.
        order = np.lexsort((self._schedule.turn, code["core"], stream.step))
        order = order[stream.has_data[order]]
        self._orders = np.split(order, np.searchsorted(stream.step[order], np.arange(stream.step[-1]) + 1))
        is_written = np.array([False] * Space.MEMORY + [symbol.given for symbol in symbols])
        self._peaks = [check_step(stream, order, is_written) for order in self._orders]
        for symbol, done in zip(symbols, is_written[Space.MEMORY :], strict=True):
            if not done:
                raise ProgramError(f"the tensor {symbol.name!r} is left unwritten")
        self._origins, self._scratch_bytes = stream.origins, scratch_bytes(code)

    @property
    def step_count(self) -> int:
        return len(self._orders)

    @property
    def cycles(self) -> int:
        return int(self._schedule.end[-1])

    def run(self, addresses: Sequence[int]) -> Iterator[list[int]]:
        """Executes on the tensors at these addresses. After each step, yields the instructions that overflowed."""
        chip = HostBuffer.allocate(int(self._origins[-1]) + self._scratch_bytes)
        chip.bytes[self._origins[-1] :] = 0  # stale subnormals in the padding of a tile would slow the host down
        *buffers, scratch = (chip.address + self._origins).tolist()
        bases = np.array([*buffers, *addresses], np.int64)
        for order in self._orders:
            overflows, done = [], 0
            while (done := done + execute(order[done:], self.code, bases, scratch)) < len(order):
                overflows.append(int(order[done]))
                done += 1
            yield overflows

    @cached_property
    def reports(self) -> list[StepReport]:
        ends = self._schedule.end[self.code["opcode"] == Opcode.BARRIER].astype(np.int64).tolist()
        return list(map(self._report, self._orders, [0, *ends], ends, self._peaks))

    def _report(self, order: Array, start: int, end: int, peaks: Array) -> StepReport:
        available = max(end - start, 1) * self.profile.cores
        durations = self._schedule.end[order] - self._schedule.start[order]
        busy = np.bincount(self.code["unit"][order], durations, len(Unit)) / available
        return StepReport(
            start=start,
            cycles=end - start,
            dma_bytes=int(self._costs.memory_bytes[order].sum()),
            utilisation=float(self._costs.useful_matrix_cycles[order].sum() / available),
            busy=dict(zip(Unit, busy.tolist(), strict=True)),
            peak_bytes=dict(zip(BUFFERS, peaks.tolist(), strict=True)),
            spans=self._spans(order, (end - start) * _SPAN_RESOLUTION),
        )

    def _spans(self, order: Array, gap: float) -> list[tuple[int, Unit, Opcode, float, float]]:
        order = order[np.lexsort((self.code["unit"][order], self.code["core"][order]))]
        core, unit, opcode = (self.code[field][order] for field in ("core", "unit", "opcode"))
        start, end = self._schedule.start[order], self._schedule.end[order]
        breaks = np.flatnonzero((np.diff(core) != 0) | (np.diff(unit) != 0) | (start[1:] - end[:-1] > gap))
        return [
            (int(core[first]), Unit(unit[first]), Opcode(opcode[first]), float(start[first]), float(end[last]))
            for first, last in zip([0, *breaks + 1], [*breaks, len(order) - 1], strict=True)
            if len(order)
        ]
