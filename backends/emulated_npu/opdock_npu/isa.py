"""The instruction set: its encoding, what may go where, and the disassembler."""

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from opdock.plugin import Array, DType, UnsupportedError, dtypes

ENCODING = 1  # raise it when the meaning of any stored instruction changes
RANK = 5
OPERANDS = 5
ALIGNMENT = 32
MAX_TENSOR_BYTES = 2**31 - 1
MAX_ELEMENTS = 1 << 36  # in one instruction
MAX_INSTRUCTIONS = 4_000_000  # in one stream

# An operand is a row of numbers: these three, then a stride in elements for each axis of the instruction's shape.
SPACE, TYPE, ADDRESS, STRIDES = range(4)
INSTRUCTION = np.dtype(
    [
        ("opcode", "<i4"),
        ("core", "<i4"),
        ("unit", "<i4"),
        ("detail", "<i4"),  # the function, the other unit of a flag, or whether a product accumulates
        ("shape", "<i4", RANK),
        ("operands", "<i4", (OPERANDS, STRIDES + RANK)),  # the result first
    ]
)


class Opcode(IntEnum):
    COPY = 0
    MATMUL = auto()
    MAP = auto()
    FOLD = auto()
    SIGNAL = auto()
    WAIT = auto()
    BARRIER = auto()


class Unit(IntEnum):
    LOAD = 0
    FETCH = auto()
    FEED = auto()
    STORE = auto()
    MATRIX = auto()
    VECTOR = auto()


class Space(IntEnum):
    """Where an operand lies. `MEMORY + n` is the program's tensor number `n`."""

    NONE = 0
    IMMEDIATE = auto()  # the address field holds the number itself
    STAGING = auto()
    LEFT = auto()
    RIGHT = auto()
    ACCUMULATOR = auto()
    VECTOR = auto()
    MEMORY = auto()


class Type(IntEnum):
    INT8 = 0
    UINT8 = auto()
    FLOAT16 = auto()
    INT32 = auto()
    FLOAT32 = auto()

    @classmethod
    def of(cls, dtype: DType) -> "Type":
        return cls.UINT8 if dtype == dtypes.BOOL else cls(DTYPES.index(dtype))

    @property
    def lane(self) -> "Type":
        """The 32-bit type in which the vector unit and the accumulators hold it."""
        return Type.FLOAT32 if self in (Type.FLOAT16, Type.FLOAT32) else Type.INT32


class Function(IntEnum):
    """What the vector unit computes. `SIGNATURES` has the types."""

    MOVE = 0
    ADD = auto()
    SUB = auto()
    MUL = auto()
    MAX = auto()
    MIN = auto()
    NEG = auto()
    ABS = auto()
    EQUAL = auto()
    LESS = auto()
    SELECT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    FLOOR = auto()
    ROUND = auto()
    MUL_ADD = auto()
    TO_HALF = auto()
    TO_FLOAT = auto()
    TO_INT = auto()
    QUANTIZE = auto()
    DEQUANTIZE = auto()
    DIV = auto()  # this and the following take `vector.slow_cycles`
    REMAINDER = auto()
    POW = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    ATAN = auto()
    TANH = auto()
    ERF = auto()


DTYPES = (dtypes.INT8, dtypes.UINT8, dtypes.FLOAT16, dtypes.INT32, dtypes.FLOAT32)
SIZES = tuple(dtype.itemsize for dtype in DTYPES)
BUFFERS = (Space.STAGING, Space.LEFT, Space.RIGHT, Space.ACCUMULATOR, Space.VECTOR)

# The engine that copies from the first space to the second.
ROUTES: dict[tuple[int, int], Unit] = {
    (Space.MEMORY, Space.STAGING): Unit.LOAD,
    (Space.IMMEDIATE, Space.STAGING): Unit.LOAD,
    (Space.MEMORY, Space.VECTOR): Unit.FETCH,
    (Space.IMMEDIATE, Space.VECTOR): Unit.FETCH,
    (Space.STAGING, Space.LEFT): Unit.FEED,
    (Space.STAGING, Space.RIGHT): Unit.FEED,
    (Space.VECTOR, Space.STAGING): Unit.STORE,
    (Space.VECTOR, Space.MEMORY): Unit.STORE,
    (Space.ACCUMULATOR, Space.MEMORY): Unit.STORE,
    (Space.IMMEDIATE, Space.MEMORY): Unit.STORE,
}

# The result's type and then the sources', as f for float32 and i for int32.
SIGNATURES = {
    Function[name]: signatures.split()
    for names, signatures in {
        "MOVE NEG ABS": "ff ii",
        "ADD SUB MUL MAX MIN": "fff iii",
        "EQUAL LESS": "iff iii",
        "SELECT": "fiff iiii",
        "AND OR XOR": "iii",
        "FLOOR ROUND TO_HALF SQRT EXP LOG SIN COS ATAN TANH ERF": "ff",
        "DIV REMAINDER POW": "fff",
        "MUL_ADD": "ffff",
        "TO_FLOAT": "fi",
        "TO_INT": "ifii",
        "QUANTIZE": "ifffi",
        "DEQUANTIZE": "fifff",
    }.items()
    for name in names.split()
}
FOLDS = (Function.ADD, Function.MUL, Function.MAX, Function.MIN)


class Symbol(NamedTuple):
    """A tensor in device memory, as a program's instructions know it."""

    name: str
    nbytes: int
    given: bool  # an input or a constant: written before the program starts, and read-only


def check_length(instructions: int) -> None:
    if instructions > MAX_INSTRUCTIONS:
        raise UnsupportedError(
            f"it takes the program past {MAX_INSTRUCTIONS:,} instructions, which is the simulator's limit. "
            "Use smaller inputs, or a profile with larger buffers"
        )


def disassemble(code: Array, symbols: Sequence[Symbol], titles: Sequence[str] = ()) -> Iterator[str]:
    """One line for each instruction, and a comment before each step that has a title."""
    remaining, starts_step = iter(titles), True
    for index, instruction in enumerate(code):
        if starts_step and (title := next(remaining, None)):
            yield f"; {title}"
        yield f"{index:6}  {describe(instruction, symbols)}"
        starts_step = instruction["opcode"] == Opcode.BARRIER


def describe(instruction: Any, symbols: Sequence[Symbol]) -> str:
    number, core, unit, detail, shape, operands = instruction.tolist()
    opcode = Opcode(number)
    mnemonic, queue = opcode.name.lower(), f"{core}.{Unit(unit).name.lower():<7}"
    if opcode == Opcode.BARRIER:
        return mnemonic
    if opcode in (Opcode.SIGNAL, Opcode.WAIT):
        return f"{queue} {mnemonic} {Unit(detail).name.lower()}"
    if opcode in (Opcode.MAP, Opcode.FOLD):
        mnemonic += f".{Function(detail).name.lower()}"
    elif detail:
        mnemonic += ".add"
    rank = 3 if opcode == Opcode.MATMUL else RANK - next((n for n in range(RANK) if shape[n] != 1), RANK - 1)
    result, *sources = (_describe_operand(row, rank, symbols) for row in operands.tolist() if row[SPACE] != Space.NONE)
    return f"{queue} {mnemonic} {'x'.join(map(str, shape[-rank:]))}  {result} <- {', '.join(sources)}"


def _describe_operand(row: list[int], rank: int, symbols: Sequence[Symbol]) -> str:
    space, dtype, address = row[SPACE], DTYPES[row[TYPE]], row[ADDRESS]
    if space == Space.IMMEDIATE:
        return f"{dtype} {np.array([address], '<i4').view(dtype)[0]!s}"
    place = Space(space).name.lower() if space < Space.MEMORY else repr(symbols[space - Space.MEMORY].name)
    return f"{dtype} {place}+{address}[{' '.join(map(str, row[-rank:]))}]"
