"""The cycle model: how long each instruction keeps its unit, and device memory, busy."""

from dataclasses import dataclass

import numpy as np

from opdock.plugin import Array
from opdock_npu.isa import ALIGNMENT, RANK, Function, Opcode, Space, Type
from opdock_npu.simulator.rules import Stream

_LANES_IN_A_BLOCK = ALIGNMENT // 4  # the vector unit packs short rows side by side, in whole blocks


@dataclass(frozen=True)
class Costs:
    """By instruction."""

    cycles: Array
    memory_bytes: Array  # in whole bursts
    useful_matrix_cycles: Array  # those that a product would take if no block were partly empty

    @classmethod
    def of(cls, stream: Stream) -> "Costs":
        profile, shape, opcode = stream.profile, stream.shape, stream.opcode
        elements = shape.prod(1, dtype=np.float64)
        cycles, useful = np.zeros((2, len(opcode)))
        memory_bytes = _memory_bytes(stream)

        copies = opcode == Opcode.COPY
        rates = np.array(list(vars(profile.dma).values()))[stream.code["unit"][copies]]
        # Conversions happen on the way, so an engine carries the narrower type.
        carried = elements[copies] * stream.itemsize[copies, :2].min(1)
        cycles[copies] = np.maximum(carried, memory_bytes[copies]) / rates

        products = opcode == Opcode.MATMUL
        blocks = np.where(stream.type[products, :1] == Type.INT32, profile.matrix.int8, profile.matrix.float16)
        filled = shape[products][:, [2, 4, 3]] / blocks
        cycles[products], useful[products] = np.ceil(filled).prod(1), filled.prod(1)

        vectors = (opcode == Opcode.MAP) | (opcode == Opcode.FOLD)
        width, lanes = shape[vectors, -1], profile.vector.lanes
        passes = np.ceil(elements[vectors] / width * (width + -width % _LANES_IN_A_BLOCK) / lanes)
        is_slow = stream.code["detail"][vectors] >= Function.DIV
        across_lanes = (opcode[vectors] == Opcode.FOLD) & (stream.strides[vectors, 0, -1] == 0)
        cycles[vectors] = passes * np.where(is_slow, profile.vector.slow_cycles, 1) + across_lanes * np.log2(lanes)

        cycles = np.ceil(cycles) + stream.has_data * profile.control.issue_cycles
        return cls(cycles, memory_bytes, useful)


def _memory_bytes(stream: Stream) -> Array:
    """An engine walks device memory in address order, reads a repeated element once, and moves whole bursts."""
    index, operand = np.nonzero(stream.space >= Space.MEMORY)
    strides = np.abs(stream.strides[index, operand])
    shape = np.where(strides == 0, 1, stream.shape[index])
    run = np.ones(len(index), np.int64)
    for axis in np.argsort(strides, axis=1).T[:RANK]:
        stride, size = (np.take_along_axis(field, axis[:, None], 1)[:, 0] for field in (strides, shape))
        run = np.where(stride == run, run * size, run)
    burst, run_bytes = stream.profile.memory.burst_bytes, run * stream.itemsize[index, operand]
    moved = shape.prod(1) // run * (run_bytes + -run_bytes % burst)
    first, end = (edge[index, operand] for edge in stream.reach)
    nbytes = np.zeros(len(stream.code))
    nbytes[index] = np.minimum(moved, np.ceil((end - first) / burst) * burst)  # close runs share their bursts
    return nbytes
