"""The softmax inside attention. Each query is a column, so nothing is ever reduced across a vector's lanes."""

import math
from collections.abc import Iterator

from opdock.ir.dtypes import FLOAT32
from opdock_cpu.native.linker import generated
from opdock_cpu.records import Weighing
from opdock_cpu.vector.code import Code, Variable
from opdock_cpu.vector.functions import exp_of_negative
from opdock_cpu.vector.matrices import Access, Matrix, Span


def _panel_spans(code: Code, given: Weighing) -> Iterator[Span]:
    """A panel has room for whole vectors, so the last one needs no mask."""
    lanes = code.machine.lanes(FLOAT32)
    wide = lanes * code.machine.tile_vectors
    is_whole = given.columns > wide - lanes
    with code.when(is_whole):
        yield Span(code.word(0), wide)
    with code.when(~is_whole), code.loop(0, given.columns, lanes) as start:
        yield Span(start, lanes)


def _matrices(given: Weighing) -> list[Matrix]:
    return [
        Matrix(address, given.step, given.step, FLOAT32) for address in (given.scores, given.running, given.outputs)
    ]


@generated
def weigh_keys(code: Code, scale: float, mask_access: Access | None) -> None:
    """Turns a block of scores into unnormalised weights, and rescales what earlier blocks gave to the new maximum."""
    given = Weighing(*code.arguments(len(Weighing._fields)))
    scores, running, outputs = _matrices(given)
    mask = mask_access and Matrix(given.mask, given.mask_step, given.mask_step, FLOAT32, mask_access)
    for span in _panel_spans(code, given):
        earlier = (given.is_first > 0).select(-math.inf, running.load(0, span))
        highest, total = Variable(earlier), Variable(earlier.like(0))
        with code.loop(0, given.keys) as key:
            logits = scores.load(key, span) * scale
            if mask:
                scores.store(key, span, logits := logits + mask.load(key, span))
            highest.value = highest.value.at_least(logits)
        origin = highest.value.equals(-math.inf).select(0, highest.value)  # a later block may have an unmasked key
        with code.loop(0, given.keys) as key:
            logits = scores.load(key, span) if mask else scores.load(key, span) * scale
            scores.store(key, span, weights := exp_of_negative(logits - origin))
            total.value += weights
        with code.when(given.is_first.equals(0)):
            fade = exp_of_negative(earlier - origin)
            total.value += running.load(1, span) * fade
            with code.loop(0, given.width) as row:
                outputs.store(row, span, outputs.load(row, span) * fade)
        running.store(0, span, highest.value)
        running.store(1, span, total.value)


@generated
def finish_queries(code: Code, nan_as_zero: bool) -> None:
    given = Weighing(*code.arguments(len(Weighing._fields)))
    _, running, outputs = _matrices(given)
    for span in _panel_spans(code, given):
        total = running.load(1, span)
        share = 1 / total
        with code.loop(0, given.width) as row:
            result = outputs.load(row, span) * share
            outputs.store(row, span, (total > 0).select(result, 0) if nan_as_zero else result)
