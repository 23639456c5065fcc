"""Plays the units' queues against each other in time, and finds deadlocks and hazards on the way.

Each queue has a vector clock: for each unit of its core, the last instruction that flags have told it of. Two
accesses are a hazard unless the clocks order them, however luckily their cycles happened to fall.
"""

from dataclasses import dataclass

import numpy as np

from opdock.plugin import Array
from opdock_npu.isa import OPERANDS, Opcode, Space, Unit, describe
from opdock_npu.simulator.costs import Costs
from opdock_npu.simulator.native import helper, jit
from opdock_npu.simulator.rules import Stream

_UNITS = len(Unit)
_NOTHING = -1
_FINE, _DEADLOCK, _HAZARD, _STRAY_SIGNAL = range(4)


@dataclass(frozen=True)
class Schedule:
    """By instruction, in cycles. A barrier ends when its step does."""

    start: Array
    end: Array
    turn: Array  # its place in an order of execution that obeys the flags

    @classmethod
    def of(cls, stream: Stream, costs: Costs) -> "Schedule":
        code, profile = stream.code, stream.profile
        on_chip = (stream.space >= Space.STAGING) & (stream.space < Space.MEMORY)
        origin = stream.origins[stream.space * on_chip]
        reach = np.stack([(edge + origin) * on_chip for edge in stream.reach], axis=-1)
        queue = code["core"].astype(np.int64) * _UNITS + code["unit"]
        times, turn = np.zeros((2, len(code))), np.zeros(len(code), np.int64)
        verdict, index, other = _play(
            np.array([stream.opcode, queue, code["detail"]], np.int64),
            np.array([costs.cycles, costs.memory_bytes / profile.memory.bytes_per_cycle]),
            reach,
            profile.cores * _UNITS,
            profile.memory.latency_cycles,
            profile.control.barrier_cycles,
            times,
            turn,
        )
        if verdict == _DEADLOCK:
            raise stream.fault(index, "deadlock: no signal can reach a wait")
        if verdict == _STRAY_SIGNAL:
            raise stream.fault(index, "a signal is never waited for")
        if verdict == _HAZARD:
            rival = f"instruction {other} ({describe(code[other], stream.symbols)})"
            raise stream.fault(index, f"unsynchronised hazard: no flag orders this access after {rival}")
        return cls(times[0], times[1], turn)


@helper
def _conflict(reach: Array, one: int, other: int) -> bool:
    """Whether either's result meets any operand of the other."""
    for n in range(OPERANDS):
        if reach[one, 0, 0] < reach[other, n, 1] and reach[other, n, 0] < reach[one, 0, 1]:
            return True
        if reach[other, 0, 0] < reach[one, n, 1] and reach[one, n, 0] < reach[other, 0, 1]:
            return True
    return False


@jit
def _play(
    fields: Array, costs: Array, reach: Array, queues: int, latency: int, barrier: int, times: Array, turn: Array
) -> tuple[int, int, int]:
    opcode, queue, peer = fields[0], fields[1], fields[2]
    count = len(opcode)
    following = np.full(count, _NOTHING)  # in the same queue
    earlier = np.full(count, _NOTHING)  # the access before this one in the same queue
    next_signal = np.full(count, _NOTHING)  # of the same flag
    told = np.full((count, _UNITS), _NOTHING)  # the clock that a signal carries
    sent = np.full(count, 0)
    head, latest = np.full(queues, _NOTHING), np.full(queues, _NOTHING)
    clock, flag = np.full((queues, _UNITS), _NOTHING), np.full((queues, _UNITS), _NOTHING)
    free, landed = np.zeros(queues), np.zeros(queues)  # when a queue can issue, and when all its data has arrived
    now, memory_free, first, played = 0.0, 0.0, 0, 0
    for last in range(count):
        if opcode[last] != Opcode.BARRIER:
            continue
        for index in range(last - 1, first - 1, -1):
            q = queue[index]
            following[index], head[q] = head[q], index
            if opcode[index] == Opcode.SIGNAL:
                receiver = q - q % _UNITS + peer[index]
                next_signal[index], flag[receiver, q % _UNITS] = flag[receiver, q % _UNITS], index
        for q in range(queues):
            free[q], landed[q], latest[q] = now, now, _NOTHING
        for _ in range(last - first):
            index, start, blocked = _NOTHING, np.inf, _NOTHING
            for q in range(queues):
                ready = free[q]
                if head[q] == _NOTHING:
                    continue
                if opcode[head[q]] == Opcode.WAIT:
                    signal = flag[q, peer[head[q]]]
                    if signal == _NOTHING or not sent[signal]:
                        blocked = head[q]
                        continue
                    ready = max(ready, times[1, signal])
                if ready < start:
                    index, start = head[q], ready
            if index == _NOTHING:
                return _DEADLOCK, blocked, _NOTHING
            q, end = queue[index], start + costs[0, index]
            head[q], turn[index], played = following[index], played, played + 1
            if opcode[index] == Opcode.WAIT:
                signal = flag[q, peer[index]]
                flag[q, peer[index]] = next_signal[signal]
                for unit in range(_UNITS):
                    clock[q, unit] = max(clock[q, unit], told[signal, unit])
            elif opcode[index] == Opcode.SIGNAL:
                for unit in range(_UNITS):
                    told[index, unit] = clock[q, unit]
                sent[index] = 1
            else:
                for unit in range(_UNITS):
                    other = latest[q - q % _UNITS + unit]
                    while other > clock[q, unit]:
                        if _conflict(reach, index, other):
                            return _HAZARD, index, other
                        other = earlier[other]
                earlier[index], latest[q], clock[q, q % _UNITS] = latest[q], index, index
                if costs[1, index]:
                    memory_free = max(memory_free, start) + costs[1, index]
                    end = max(end, np.ceil(memory_free))
                landed[q] = max(landed[q], end + latency if costs[1, index] else end)
            free[q], times[0, index] = end, start
            times[1, index] = max(end, landed[q]) if opcode[index] == Opcode.SIGNAL else end
        for q in range(queues):
            now = max(now, free[q], landed[q])
            for unit in range(_UNITS):
                if flag[q, unit] != _NOTHING:
                    return _STRAY_SIGNAL, flag[q, unit], _NOTHING
        times[0, last], times[1, last] = now, now + barrier
        now, first = now + barrier, last + 1
    return _FINE, _NOTHING, _NOTHING
