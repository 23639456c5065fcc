"""Hand-written programs, sound and broken."""

import numpy as np
import pytest

from npu.chips import launch_of, load, node, noise
from opdock_npu import isa
from opdock_npu.isa import Function, Opcode, Space, Symbol, Type, Unit
from opdock_npu.profile import load_profile
from opdock_npu.simulator import ProgramError, Simulation

X, Y = Space.MEMORY, Space.MEMORY + 1
SYMBOLS = [Symbol("x", 128, given=True), Symbol("y", 128, given=False)]
PROFILE = load_profile("server")


def instruction(opcode, unit=0, detail=0, operands=(), length=64, core=0):
    """Each operand is a row: its space, type and address."""
    encoded = np.zeros((), isa.INSTRUCTION)
    encoded[["opcode", "core", "unit", "detail"]] = opcode, core, unit, detail
    encoded["shape"] = 1, 1, 1, 1, length
    for index, operand in enumerate(operands):
        encoded["operands"][index] = *operand, 0, 0, 0, 0, 1
    return encoded


def lanes(address):
    return Space.VECTOR, Type.FLOAT32, address


def squaring(length=64, core=0):
    return {
        "fetch": instruction(Opcode.COPY, Unit.FETCH, 0, [lanes(0), (X, Type.FLOAT16, 0)], length, core),
        "fetched": instruction(Opcode.SIGNAL, Unit.FETCH, Unit.VECTOR, core=core),
        "await fetch": instruction(Opcode.WAIT, Unit.VECTOR, Unit.FETCH, core=core),
        "square": instruction(
            Opcode.MAP, Unit.VECTOR, Function.MUL, [lanes(4 * length), *[lanes(0)] * 2], length, core
        ),
        "squared": instruction(Opcode.SIGNAL, Unit.VECTOR, Unit.STORE, core=core),
        "await square": instruction(Opcode.WAIT, Unit.STORE, Unit.VECTOR, core=core),
        "store": instruction(Opcode.COPY, Unit.STORE, 0, [(Y, Type.FLOAT16, 0), lanes(4 * length)], length, core),
    }


def simulate(*programs, symbols=SYMBOLS):
    code = [part for program in programs for part in program.values()] + [instruction(Opcode.BARRIER)]
    return Simulation(np.array(code, isa.INSTRUCTION), symbols, PROFILE)


def without(*names):
    return {name: part for name, part in squaring().items() if name not in names}


def with_field(name, operand, field, value):
    program = squaring()
    program[name]["operands"][operand, field] = value
    return program


def test_a_program_gives_values_and_cycles_worked_out_by_hand():
    x, y = np.arange(64, dtype=np.float16), np.zeros(64, np.float16)
    simulation = simulate(squaring())
    assert list(simulation.run([x.ctypes.data, y.ctypes.data])) == [[]]
    np.testing.assert_array_equal(y, x * x)
    (report,) = simulation.reports
    transfer, square, barrier = 4 + 128 // 128 + 200, 4 + 1, 100
    assert report.cycles == simulation.cycles == transfer + square + transfer + barrier
    assert (report.dma_bytes, report.peak_bytes[Space.VECTOR], report.peak_bytes[Space.LEFT]) == (256, 512, 0)
    assert [span[1:] for span in report.spans if span[1] == Unit.VECTOR] == [(Unit.VECTOR, Opcode.MAP, 205, 210)]


def test_the_disassembler():
    assert list(isa.disassemble(simulate(squaring()).code, SYMBOLS, ["Square"])) == [
        "; Square",
        "     0  0.fetch   copy 64  float32 vector+0[1] <- float16 'x'+0[1]",
        "     1  0.fetch   signal vector",
        "     2  0.vector  wait fetch",
        "     3  0.vector  map.mul 64  float32 vector+256[1] <- float32 vector+0[1], float32 vector+0[1]",
        "     4  0.vector  signal store",
        "     5  0.store   wait vector",
        "     6  0.store   copy 64  float16 'y'+0[1] <- float32 vector+256[1]",
        "     7  barrier",
    ]


def test_float16_conversions_match_numpy_on_every_value_and_tie():
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    feeds = {"x": halves}
    wide = load([node("Cast", "x", "y", to=1)], feeds).run(feeds)["y"]
    np.testing.assert_array_equal(wide, halves.astype(np.float32))
    ties = (wide[:0x7BFF] + wide[1:0x7C00]) / 2
    feeds = {"x": np.concatenate([wide, ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])}
    narrow = load([node("Cast", "x", "y", to=10)], feeds).run(feeds)["y"]
    np.testing.assert_array_equal(narrow, feeds["x"].astype(np.float16))


WAITS_IN_A_CIRCLE = {
    "await square first": instruction(Opcode.WAIT, Unit.FETCH, Unit.VECTOR),
    **squaring(),
    "too late": instruction(Opcode.SIGNAL, Unit.VECTOR, Unit.FETCH),
}
OVERWRITES_EARLY = {**squaring(), "again": squaring()["fetch"]}


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (with_field("fetch", 0, isa.ADDRESS, PROFILE.buffers.vector - 252), "overflow.*the vector buffer"),
        (with_field("fetch", 0, isa.ADDRESS, -4), "buffer overflow"),
        (with_field("store", 0, isa.ADDRESS, 2), "overflow: bytes 2 to 130 of a tensor"),
        (with_field("fetch", 1, -1, 2**31 - 1), "buffer overflow"),
        (with_field("square", 0, isa.ADDRESS, 258), "misaligned"),
        (with_field("square", 2, isa.ADDRESS, 4), "read of unwritten memory, at instruction 3"),
        (with_field("fetch", 1, isa.SPACE, Y), "read of unwritten memory"),
        (with_field("store", 0, isa.SPACE, X), "write to an input"),
        (with_field("square", 1, isa.SPACE, X), "not in the instruction set"),
        (with_field("square", 2, isa.SPACE, Space.NONE), "not in the instruction set"),
        (with_field("fetch", 1, isa.TYPE, Type.INT8), "not in the instruction set"),
        (with_field("fetch", 1, isa.SPACE, 99), "not in the instruction set"),
        (without("fetched", "await fetch"), "unsynchronised hazard"),
        (without("squared", "await square"), "unsynchronised hazard"),
        (OVERWRITES_EARLY, "unsynchronised hazard"),
        (without("fetched"), "deadlock"),
        (WAITS_IN_A_CIRCLE, "deadlock"),
        ({**squaring(), "spare": squaring()["fetched"]}, "never waited for"),
        (squaring(length=63), "byte 126 of the tensor 'y' is left unwritten"),
        (without("store"), "'y' is left unwritten"),
        (squaring(core=8), "not in the instruction set"),
    ],
)
def test_a_broken_program_is_rejected(program, message):
    with pytest.raises(ProgramError, match=message):
        simulate(program)


def test_two_cores_may_not_write_the_same_bytes():
    with pytest.raises(ProgramError, match="written twice"):
        simulate(squaring(), squaring(core=1))


def test_a_core_cannot_read_another_cores_buffer():
    with pytest.raises(ProgramError, match="read of unwritten memory"):
        simulate(squaring(), {"store": squaring(core=1)["store"]})


@pytest.fixture(scope="module")
def compiled():
    feeds = {"x": noise(300, 200)}
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "y")]
    return launch_of(load(nodes, feeds, {"w": noise(200, 150), "b": noise(150)}, "emulated_npu:edge"), feeds).simulation


def check(compiled, code):
    return Simulation(code, compiled.symbols, compiled.profile)


def test_a_matrix_must_start_on_a_block(compiled):
    code = compiled.code.copy()
    code["operands"][np.argmax(code["opcode"] == Opcode.MATMUL), 1, isa.ADDRESS] += 2
    with pytest.raises(ProgramError, match="misaligned"):
        check(compiled, code)


def test_removing_any_one_flag_of_a_compiled_program_is_caught(compiled):
    flags = np.flatnonzero(np.isin(compiled.code["opcode"], (Opcode.SIGNAL, Opcode.WAIT)))
    assert len(flags) > 50
    for index in flags:
        with pytest.raises(ProgramError, match=r"hazard|deadlock|never waited"):
            check(compiled, np.delete(compiled.code, index))


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        (Unit.LOAD, Unit.FEED),
        (Unit.FEED, Unit.MATRIX),
        (Unit.MATRIX, Unit.FEED),
        (Unit.MATRIX, Unit.VECTOR),
        (Unit.FETCH, Unit.VECTOR),
        (Unit.VECTOR, Unit.STORE),
    ],
)
def test_removing_both_ends_of_a_needed_flag_is_a_hazard(compiled, sender, receiver):
    opcode, unit, other = (compiled.code[field] for field in ("opcode", "unit", "detail"))
    signals = np.flatnonzero((opcode == Opcode.SIGNAL) & (unit == sender) & (other == receiver))
    waits = np.flatnonzero((opcode == Opcode.WAIT) & (unit == receiver) & (other == sender))
    with pytest.raises(ProgramError, match="unsynchronised hazard"):
        check(compiled, np.delete(compiled.code, [signals[0], waits[0]]))


def test_results_come_from_the_instructions():
    feeds = {"a": noise(40), "b": noise(40, seed=1)}
    model = load([node("Add", "a b", "y")], feeds)
    code = launch_of(model, feeds).simulation.code
    code["detail"][code["opcode"] == Opcode.MAP] = Function.SUB
    np.testing.assert_array_equal(model.run(feeds)["y"], feeds["a"] - feeds["b"])
