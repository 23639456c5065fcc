"""The description of a chip. Each dataclass is one table of the TOML file, and each field one of its keys."""

import difflib
import reprlib
import tomllib
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

from opdock.plugin import BackendError

# A later version may add keys with defaults. It must read every earlier file with the same meaning.
VERSION = 1
BUILT_IN = ("server", "edge")
MAX_FILE_BYTES = 1 << 16
LEAST_VECTOR_BYTES = 8192  # room for the registers of the longest epilogue beside a kernel's own

Cycles = Annotated[int, 0, 1 << 20]
Rate = Annotated[float, 2**-10, 1 << 20]
Capacity = Annotated[int, 1, 1 << 26]


class Block(NamedTuple):
    """The product that the matrix unit does in one cycle."""

    rows: int
    depth: int
    columns: int


@dataclass(frozen=True)
class Memory:
    bytes: Annotated[int, 1, 1 << 50]
    bytes_per_cycle: Rate
    latency_cycles: Cycles
    burst_bytes: Annotated[int, 1, 4096]


@dataclass(frozen=True)
class Dma:
    load: Rate
    fetch: Rate
    feed: Rate
    store: Rate


@dataclass(frozen=True)
class Matrix:
    float16: Block
    int8: Block


@dataclass(frozen=True)
class Vector:
    lanes: Annotated[int, 1, 1 << 16]
    slow_cycles: Annotated[int, 1, 1024]


@dataclass(frozen=True)
class Buffers:
    staging: Capacity
    left: Capacity
    right: Capacity
    accumulator: Capacity
    vector: Capacity


@dataclass(frozen=True)
class Control:
    issue_cycles: Cycles
    barrier_cycles: Cycles
    double_buffering: bool


@dataclass(frozen=True)
class Profile:
    version: Annotated[int, 1, VERSION]
    cores: Annotated[int, 1, 256]
    clock_mhz: Rate
    memory: Memory
    dma: Dma
    matrix: Matrix
    vector: Vector
    buffers: Buffers
    control: Control

    def __post_init__(self) -> None:
        for name, least in self._least_capacities().items():
            if (given := getattr(self.buffers, name)) < least:
                raise BackendError(f"buffers.{name} is {given:,} bytes, too small for one tile, which needs {least:,}")

    @property
    def slots(self) -> int:
        """How many tiles of one kind are in flight."""
        return 2 if self.control.double_buffering else 1

    def block(self, itemsize: int) -> Block:
        return self.matrix.float16 if itemsize == 2 else self.matrix.int8

    def _least_capacities(self) -> dict[str, int]:
        blocks = [(itemsize, *self.block(itemsize)) for itemsize in (1, 2)]
        left = self.slots * max(itemsize * rows * depth for itemsize, rows, depth, _ in blocks)
        right = self.slots * max(itemsize * depth * columns for itemsize, _, depth, columns in blocks)
        return {
            "left": left,
            "right": right,
            "accumulator": self.slots * max(4 * rows * columns for _, rows, _, columns in blocks),
            "staging": 2 * (left + right),  # zero points and alignment take less than the tiles do
            "vector": LEAST_VECTOR_BYTES,
        }

    def __str__(self) -> str:
        rows, depth, columns = self.matrix.float16
        teraflops = 2 * rows * depth * columns * self.cores * self.clock_mhz / 1e6
        return (
            f"{self.cores} {'core' if self.cores == 1 else 'cores'} at {self.clock_mhz:g} MHz, "
            f"{teraflops:.1f} TFLOP/s in float16, {self.memory.bytes_per_cycle * self.clock_mhz / 1e3:.0f} GB/s"
        )


def load_profile(name: str) -> Profile:
    """A built-in profile, or the TOML file at this path."""
    path = Path(__file__).with_name("profiles") / f"{name}.toml" if name in BUILT_IN else Path(name).expanduser()
    if not path.is_file():
        raise BackendError(f"there is no profile {name!r}: name {' or '.join(BUILT_IN)}, or the path of a TOML file")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BackendError(f"it is over the limit of {MAX_FILE_BYTES >> 10} KiB")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if type(version := table.get("version")) is int and version > VERSION:
            raise BackendError(f"version is {version}, and this opdock reads up to {VERSION}: upgrade opdock")
        profile: Profile = _read_table(Profile, table, "")
    except UnicodeError as error:
        raise BackendError(f"the profile {name!r} is not UTF-8 text, as TOML must be: {error}") from error
    except (BackendError, OSError, ValueError, RecursionError) as error:
        raise BackendError(f"in the profile {name!r}: {error}") from error
    return profile


def _read_table(kind: Any, table: dict[str, Any], prefix: str) -> Any:
    fields = get_type_hints(kind, include_extras=True)
    for key in table:
        if key not in fields:
            similar = difflib.get_close_matches(key.lower(), fields, n=1)
            hint = f"did you mean {prefix}{similar[0]}?" if similar else f"the fields there are {', '.join(fields)}"
            raise BackendError(f"{prefix}{key} is not a field; {hint}")
    if missing := [key for key in fields if key not in table]:
        raise BackendError(f"{prefix}{missing[0]} is missing")
    return kind(**{key: _read_field(field, table[key], prefix + key) for key, field in fields.items()})


def _read_field(kind: Any, given: Any, name: str) -> Any:
    if is_dataclass(kind):
        if isinstance(given, dict):
            return _read_table(kind, given, f"{name}.")
        expected = "a table"
    elif kind is Block:
        if isinstance(given, list) and [type(size) is int and size in range(8, 513, 8) for size in given] == [True] * 3:
            return Block(*given)
        expected = "[rows, depth, columns], each a multiple of 8 up to 512"
    elif kind is bool:
        if isinstance(given, bool):
            return given
        expected = "true or false"
    else:
        number, lowest, highest = get_args(kind)
        if type(given) in (int, float) and lowest <= given <= highest and number(given) == given:
            return number(given)
        expected = f"a {'whole ' if number is int else ''}number from {lowest:.3g} to {highest:,}"
    raise BackendError(f"{name} must be {expected}, not {reprlib.repr(given)}")
