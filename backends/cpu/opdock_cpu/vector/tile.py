"""The register tile that every product runs on."""

import itertools
from dataclasses import dataclass

from opdock.ir.dtypes import INT8, INT16, INT32, INT64, UINT8
from opdock.plugin import DType
from opdock_cpu.native.linker import generated
from opdock_cpu.records import Tiles
from opdock_cpu.vector.code import Code, Lanes, Variable, llvm_type


@dataclass(frozen=True)
class Format:
    """Narrow inputs are grouped along the depth, into words as wide as a sum."""

    left: DType
    right: DType
    total: DType

    @classmethod
    def plain(cls, dtype: DType) -> "Format":
        return cls(dtype, dtype, dtype)

    @property
    def per_word(self) -> int:
        return self.total.itemsize // self.left.itemsize


PAIRS = Format(INT16, INT16, INT32)
QUADS = Format(UINT8, INT8, INT32)  # only with VNNI: the older instruction for bytes saturates

_MULTIPLY_PAIRS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


def _dot(total: Lanes, a: Lanes, b: Lanes, form: Format) -> Lanes:
    """`total` plus, in each lane, the dot product of the words of `a` and `b`."""
    code, machine = total.code, total.code.machine
    if form.per_word == 1:
        return a.multiply_add(b, total)
    if not machine.is_x86:
        return total + ((a << 16) >> 16) * ((b << 16) >> 16) + (a >> 16) * (b >> 16)
    kind, parts = llvm_type(INT32, total.count), [a.viewed(form.left).value, b.viewed(form.right).value]
    if not machine.has_vnni:
        return total + Lanes(code, code.call(f"llvm.x86.{_MULTIPLY_PAIRS[machine.vector_bytes]}", kind, parts), INT32)
    name = f"llvm.x86.avx512.{'vpdpbusd' if form == QUADS else 'vpdpwssd'}.{8 * machine.vector_bytes}"
    return Lanes(code, code.call(name, kind, [total.value, *parts]), INT32)


@generated
def tiles(code: Code, form: Format) -> None:
    """One branch for each number of rows and vectors in a tile, so that the edges of a matrix waste nothing."""
    given, machine = Tiles(*code.arguments(len(Tiles._fields))), code.machine
    upcoming = Variable(given.upcoming)
    for vectors in code.cases(given.vectors, range(1, machine.tile_vectors + 1)):
        with code.loop(0, given.rows, machine.tile_rows) as first:
            for rows in code.cases((given.rows - first).at_most(machine.tile_rows), range(1, machine.tile_rows + 1)):
                here = given._replace(starts=given.starts + first * 8, sums=given.sums + first * given.sums_step)
                _tile(code, here, form, rows, vectors, upcoming)


def _tile(code: Code, given: Tiles, form: Format, rows: int, vectors: int, upcoming: Variable) -> None:
    lanes, width = code.machine.lanes(form.total), code.machine.vector_bytes
    places = list(itertools.product(range(rows), range(vectors)))
    sums = {place: Variable(code.constant(0, form.total, lanes)) for place in places}
    starts = [code.load(given.starts, 8 * row, INT64) for row in range(rows)]
    panel = Variable(given.panel)
    with code.loop(0, given.tap_count) as tap:
        offset = Variable(given.left + code.load(given.taps, tap * 8, INT64))
        with code.loop(0, given.depth):
            weights = [code.load(panel.value, n * width, form.total, lanes) for n in range(vectors)]
            code.prefetch(upcoming.value, 0, level=2)
            for row, start in enumerate(starts):
                x = code.load(start, offset.value, form.total).spread(lanes)
                for n, weight in enumerate(weights):
                    sums[row, n].value = _dot(sums[row, n].value, x, weight, form)
            offset.value += given.left_step
            panel.value += given.panel_step
            upcoming.value += given.upcoming_step
    lines = [given.sums + given.sums_step * row for row in range(rows)]
    with code.when(given.accumulates > 0):  # last, so that each block's rounding errors stay its own
        for row, n in places:
            sums[row, n].value += code.load(lines[row], n * width, form.total, lanes)
    for row, n in places:
        code.store(lines[row], n * width, sums[row, n].value)
