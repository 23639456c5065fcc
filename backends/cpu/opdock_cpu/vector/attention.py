"""The softmax inside attention. Each query is a column, so nothing is ever reduced across a vector's lanes."""

import math
from collections.abc import Iterator

from opdock.ir.dtypes import FLOAT32, INT32
from opdock_cpu.native.linker import generated
from opdock_cpu.records import Weighing
from opdock_cpu.vector.code import Code, Lanes, Variable
from opdock_cpu.vector.functions import attention_weight
from opdock_cpu.vector.matrices import Access, Matrix, Span
from opdock_cpu.vector.rows import ROUNDER, ROW_NORM

# The rows of `Weighing.running`.
QUERY_STEP, HIGHEST, TOTAL, FADE, WEIGHT_STEP = range(5)


def _take(code: Code) -> tuple[Weighing, Matrix, Matrix, Matrix]:
    given = Weighing(*code.arguments(len(Weighing._fields)))
    scores, running, outputs = (Matrix(at, given.step, given.step, FLOAT32) for at in given[:3])
    return given, scores, running, outputs


def _panel_spans(code: Code, given: Weighing) -> Iterator[Span]:
    """A panel has room for whole vectors, so the last one needs no mask."""
    lanes = code.machine.lanes(FLOAT32)
    wide = lanes * code.machine.tile_vectors
    is_whole = given.columns > wide - lanes
    with code.when(is_whole):
        yield Span(code.word(0), wide)
    with code.when(~is_whole), code.loop(0, given.columns, lanes) as start:
        yield Span(start, lanes)


def _as_float(total: Lanes) -> Lanes:
    return total.viewed(INT32).converted(FLOAT32)


@generated
def weigh_keys(code: Code, scale: float, mask_access: Access | None, quantized: bool) -> None:
    """Turns a block of scores into weights relative to the highest so far, and fades what earlier blocks gave."""
    given, scores, running, outputs = _take(code)
    mask = mask_access and Matrix(given.mask, given.mask_step, given.mask_step, FLOAT32, mask_access)
    for span in _panel_spans(code, given):
        earlier = (given.is_first > 0).select(-math.inf, running.load(HIGHEST, span))
        factor = running.load(QUERY_STEP, span) * scale if quantized else scale
        highest, total, squares = Variable(earlier), Variable(earlier.like(0)), Variable(earlier.like(0))
        with code.loop(0, given.keys) as key:
            score = scores.load(key, span)
            if quantized:
                score = _as_float(score) * code.load(given.steps, key * 4, FLOAT32)
            logits = score.multiply_add(factor, mask.load(key, span)) if mask else score * factor
            scores.store(key, span, logits)
            highest.value = highest.value.at_least(logits)
        origin = highest.value.equals(-math.inf).select(0, highest.value)  # a later block may have an unmasked key
        with code.loop(0, given.keys) as key:
            scores.store(key, span, weights := attention_weight(scores.load(key, span) - origin, 5 - quantized))
            total.value += weights
            squares.value = weights.multiply_add(weights, squares.value)
        running.store(FADE, span, fade := attention_weight(earlier - origin, 5))
        running.store(HIGHEST, span, highest.value)
        if quantized:
            _quantize_weights(given, scores, running, span, squares.value.intrinsic("sqrt").at_least(1e-10))
        with code.when(given.is_first.equals(0)):
            total.value += running.load(TOTAL, span) * fade
            with code.loop(0, 0 if quantized else given.width) as row:
                outputs.store(row, span, outputs.load(row, span) * fade)
        running.store(TOTAL, span, total.value)


def _quantize_weights(given: Weighing, scores: Matrix, running: Matrix, span: Span, norm: Lanes) -> None:
    """In place, with two keys in a word."""
    running.store(WEIGHT_STEP, span, norm * (1 / ROW_NORM))
    scores.store(given.keys, span, norm.like(0))
    factor = ROW_NORM / norm
    with norm.code.loop(0, given.keys, 2) as key:
        low, high = (scores.load(key + n, span).multiply_add(factor, ROUNDER).viewed(INT32) for n in range(2))
        scores.store(key >> 1, span, (low & 0xFFFF) | (high << 16))


@generated
def add_block(code: Code) -> None:
    """Adds a block's integer sums, which stand in place of the scores, to the faded outputs."""
    given, sums, running, outputs = _take(code)
    for span in _panel_spans(code, given):
        fade, step = running.load(FADE, span), running.load(WEIGHT_STEP, span)
        with code.loop(0, given.width) as row:
            kept = (given.is_first > 0).select(0, outputs.load(row, span))
            outputs.store(row, span, kept.multiply_add(fade, _as_float(sums.load(row, span)) * step))


@generated
def finish_queries(code: Code, nan_as_zero: bool, quantized: bool) -> None:
    given, _, running, outputs = _take(code)
    for span in _panel_spans(code, given):
        total = running.load(TOTAL, span)
        share = 1 / total
        with code.loop(0, given.width) as row:
            result = outputs.load(row, span) * share
            if quantized:
                result *= code.load(given.steps, row * 4, FLOAT32)
            outputs.store(row, span, (total > 0).select(result, 0) if nan_as_zero else result)
