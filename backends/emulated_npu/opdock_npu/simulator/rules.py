"""What each instruction must obey on its own: its encoding, its bounds and its alignment."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from opdock.plugin import Array, BackendError
from opdock_npu import isa
from opdock_npu.isa import ADDRESS, SPACE, STRIDES, TYPE, Function, Opcode, Space, Symbol, Type, Unit
from opdock_npu.profile import Profile

_LETTERS = {Type.FLOAT32: "f", Type.INT32: "i"}
_BYTES = {Type.INT8, Type.UINT8}


class ProgramError(BackendError):
    """The simulator rejects an instruction stream."""


class Stream:
    """Instructions that obey the rules, with what follows from their fields. Arrays are by instruction and operand."""

    def __init__(self, code: Array, symbols: Sequence[Symbol], profile: Profile) -> None:
        self.code, self.symbols, self.profile = code, symbols, profile
        self.opcode, self.shape = code["opcode"], code["shape"].astype(np.int64)
        self.space, self.type, self.address = (code["operands"][..., field] for field in (SPACE, TYPE, ADDRESS))
        self.strides = code["operands"][..., STRIDES:]
        self.has_data = self.opcode < Opcode.SIGNAL
        self.is_barrier = self.opcode == Opcode.BARRIER
        self.step = np.cumsum(self.is_barrier) - self.is_barrier
        self.capacities = np.array(
            [0, 0, *vars(profile.buffers).values(), *(symbol.nbytes for symbol in symbols)], np.int64
        )
        # Where each buffer starts, if all of a core's are laid end to end.
        self.origins = np.cumsum([0, *-(-self.capacities[: Space.MEMORY] // 64) * 64])
        self._check_encoding()
        self.itemsize = np.array(isa.SIZES)[self.type]
        self._check_bounds()
        self._check_alignment()

    def fault(self, index: int, problem: str) -> ProgramError:
        return ProgramError(f"{problem}, at instruction {index}: {isa.describe(self.code[index], self.symbols)}")

    def reject(self, broken: Array, problem: str) -> None:
        if broken.any():
            raise self.fault(int(np.argwhere(broken)[0, 0]), problem)

    @cached_property
    def reach(self) -> tuple[Array, Array]:
        """Each operand's first byte, and the byte after its last."""
        first, last = np.zeros((2, *self.space.shape))  # floats are exact within any capacity, and cannot wrap around
        for axis in range(isa.RANK):
            span = self.strides[..., axis] * (self.shape[:, axis, None] - 1.0)
            first += np.minimum(span, 0)
            last += np.maximum(span, 0)
        return self.address + first * self.itemsize, self.address + (last + 1) * self.itemsize

    def _check_encoding(self) -> None:
        code = self.code
        if not len(code) or not self.is_barrier[-1]:
            raise ProgramError("a program must end with a barrier")
        fields = np.column_stack(
            [self.opcode, code["unit"], code["detail"], np.minimum(self.space, Space.MEMORY), self.type]
        )
        wrong = ((fields < 0) | (fields > 127)).any(1) | (self.space >= len(self.capacities)).any(1)
        wrong |= (code["core"] < 0) | (code["core"] >= self.profile.cores) | (self.has_data & (self.shape < 1).any(1))
        forms = fields.astype(np.uint8).view(f"V{fields.shape[1]}").ravel()
        for form, index in zip(*np.unique(forms, return_index=True), strict=True):
            wrong[index] |= not _is_legal(form.tobytes())
        if wrong.any():
            raise ProgramError(f"instruction {wrong.argmax()} is not in the instruction set")
        self.reject(self.shape.prod(1, dtype=np.float64) > isa.MAX_ELEMENTS, "the shape is too large")
        self.reject((self.space == Space.IMMEDIATE) & self.strides.any(2), "an immediate has strides")
        is_vector, step = np.isin(self.opcode, (Opcode.MAP, Opcode.FOLD)), self.strides[:, 0, -1]
        self.reject(is_vector & (step != 0) & (step != 1), "a vector result is not contiguous")
        self.reject((self.opcode == Opcode.MAP) & (step == 0) & (self.shape[:, -1] > 1), "lanes share one result")
        products = self.opcode == Opcode.MATMUL
        columns, depth = self.shape[products, 3:].T
        no, one = np.zeros_like(depth), np.ones_like(depth)
        dense = np.array([[columns, one, no], [depth, no, one], [no, one, columns]]).transpose(2, 0, 1)
        products[products] = (self.strides[products, :3, 2:] != dense).any((1, 2)) | (
            self.shape[products, :2] != 1
        ).any(1)
        self.reject(products, "a matrix is not dense and row-major")

    def _check_bounds(self) -> None:
        first, end = self.reach
        outside = (self.space >= Space.STAGING) & ((first < 0) | (end > self.capacities[self.space]))
        if outside.any():
            index, operand = np.argwhere(outside)[0]
            space = self.space[index, operand]
            name = f"the {Space(space).name.lower()} buffer" if space < Space.MEMORY else "a tensor"
            reach = f"bytes {first[index, operand]:.0f} to {end[index, operand]:.0f}"
            raise self.fault(index, f"buffer overflow: {reach} of {name}, which has {self.capacities[space]}")

    def _check_alignment(self) -> None:
        needed = self.itemsize.copy()
        needed[self.opcode == Opcode.MATMUL, :3] = isa.ALIGNMENT
        self.reject((self.space >= Space.STAGING) & (self.address % needed != 0), "misaligned address")


@cache
def _is_legal(form: bytes) -> bool:
    """Whether an opcode may have this unit and detail, and operands of these spaces and types."""
    opcode, unit, detail, *rest = form
    spaces = list(bytes(rest[: isa.OPERANDS]).rstrip(b"\0"))
    if unit >= len(Unit) or max(rest[isa.OPERANDS :]) >= len(Type):
        return False
    types = [Type(number) for number in rest[isa.OPERANDS :][: len(spaces)]]
    if opcode in (Opcode.SIGNAL, Opcode.WAIT, Opcode.BARRIER):
        return not spaces and (opcode == Opcode.BARRIER or unit != detail < len(Unit))
    if opcode == Opcode.COPY and len(spaces) == 2:
        to, kind = types
        converts = to == kind or to == kind.lane or kind == to.lane
        return converts and isa.ROUTES.get((spaces[1], spaces[0])) == unit
    if opcode == Opcode.MATMUL and unit == Unit.MATRIX and spaces[:3] == [Space.ACCUMULATOR, Space.LEFT, Space.RIGHT]:
        has_zero_points = len(spaces) == 5 and {*spaces[3:]} <= {Space.IMMEDIATE, Space.STAGING}
        is_integer = has_zero_points and types[0] == Type.INT32 and {*types[1:]} <= _BYTES
        return is_integer or types == [Type.FLOAT32, Type.FLOAT16, Type.FLOAT16]
    if opcode in (Opcode.MAP, Opcode.FOLD) and unit == Unit.VECTOR and detail < len(Function):
        if spaces[:1] != [Space.VECTOR] or not {*spaces} <= {Space.IMMEDIATE, Space.ACCUMULATOR, Space.VECTOR}:
            return False
        signature = "".join(_LETTERS.get(kind, "?") for kind in types)
        if opcode == Opcode.MAP:
            return signature in isa.SIGNATURES[Function(detail)]
        return detail in isa.FOLDS and signature in ("ff", "ii", "fff", "iii")
    return False
