"""Each backend here has one fault. The suite must fail it, and say what is wrong."""

import contextlib
import ctypes
import threading

import ml_dtypes
import numpy as np
import pytest

from kit.sound import installed, pointwise
from opdock.conformance.cases import select
from opdock.conformance.check import run_case
from opdock.conformance.report import Report
from opdock.plugin import (
    POINTWISE,
    Backend,
    HostBuffer,
    HostKernel,
    Launch,
    Mark,
    Queue,
    UnsupportedError,
    dtypes,
)

FAULTS = {}


def faulty_kernel(op, where, complaint="are wrong", **options):
    def register(function):
        FAULTS[function.__name__] = (lambda: installed(HostKernel(op, function, **options)), where, complaint)

    return register


def faulty_device(where, complaint):
    def register(device):
        FAULTS[device.__name__] = (lambda: installed(device=device), where, complaint)

    return register


def raw(array, start, count):
    """Elements counted from an array's first, as a kernel in C would reach them."""
    memory = (ctypes.c_char * (count * array.itemsize)).from_address(array.ctypes.data + start * array.itemsize)
    return np.frombuffer(memory, array.dtype)


@faulty_kernel(POINTWISE, "Add/float32")
def wrong_vector_tail(*operands, out, expression):
    pointwise(*operands, out=out, expression=expression)
    if out.size > 16 and out.size % 16 == 15:
        out.flat[-1] = out.flat[-2]


@faulty_kernel(POINTWISE, "Add/float32/17", "past the end of output 0")
def write_past_the_end(*operands, out, expression):
    pointwise(*operands, out=out, expression=expression)
    raw(out, out.size, -out.size % 8)[:] = 0


@faulty_kernel(POINTWISE, "Neg/float32/17", "before the start of output 0")
def write_before_the_start(*operands, out, expression):
    pointwise(*operands, out=out, expression=expression)
    raw(out, -1, 1)[:] = 0


@faulty_kernel("ReduceSum", "ReduceSum/float32/positive", "reads memory that is not its own")
def read_past_the_end(x, *, out, axes):
    out[...] = x.sum() + 0 * raw(x, x.size, 1)


@faulty_kernel("Softmax", "Softmax/float32/17", "changed input 0")
def changed_input(x, *, out):
    scratch = raw(x, 0, x.size).reshape(x.shape)
    np.exp(x - x.max(-1, keepdims=True), out=scratch)
    out[...] = scratch / scratch.sum(-1, keepdims=True)


@faulty_kernel("MatMul", "MatMul/float32/right-transposed", strided=True)
def ignored_strides(a, b, *, out):
    out[...] = a @ raw(b, 0, b.size).reshape(b.shape)


@faulty_kernel("Pad", "Pad/float32/transposed", "unwritten")
def unwritten_output(x, *, out, pads, constant_value):
    out[tuple(slice(low, low + size) for low, size in zip(pads, x.shape, strict=False))] = x


@faulty_kernel("MatMul", "MatMul/float32/64x64x64", "reads memory that is not its own")
def output_taken_for_zero(a, b, *, out):
    out += a @ b


@faulty_kernel("Round", "Round/float32")
def ties_away_from_zero(x, *, out):
    out[...] = np.trunc(x + np.copysign(0.5, x).astype(np.float64))


@faulty_kernel("Cast", "Cast/float32/to-bfloat16")
def truncated_bfloat16(x, *, out, to):
    out.view(np.uint16)[...] = x.view(np.uint32) >> 16


@faulty_kernel("QuantizeLinear", "QuantizeLinear/int8/float32-ties")
def quantised_ties_upward(x, scale, zero, *, out, axis):
    out[...] = np.clip(np.floor(x / scale + 0.5) + zero, -128, 127)


@faulty_kernel("Div", "Div/float32/range")
def division_by_reciprocal(a, b, *, out):
    out[...] = a * (1 / b)


@faulty_kernel("MatMul", "MatMul/float32/131x270x140")
def float16_passed_off_as_float32(a, b, *, out):
    out[...] = a.astype(np.float16).astype(np.float32) @ b.astype(np.float16).astype(np.float32)


@faulty_kernel("Exp", "Exp/float32/17")
def exp_in_float16(x, *, out):
    out[...] = np.exp(x.astype(np.float16))


@faulty_kernel("ReduceSum", "ReduceSum/float16/rows-1031")
def float16_accumulator(x, *, out, axes):
    out[...] = np.cumsum(x, -1, dtype=np.float16)[..., -1:]


@faulty_kernel("Max", "Max/float32")
def swallowed_nan(a, b, *, out):
    out[...] = np.fmax(a, b)


@faulty_kernel("Softmax", "Softmax/float32")
def softmax_without_its_maximum(x, *, out):
    out[...] = np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@faulty_kernel("Normalize", "LayerNormalization/float32/far-from-zero")
def variance_in_one_pass(x, *, out, epsilon, centered):
    mean = x.mean(-1, keepdims=True)
    out[...] = (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + epsilon)


@faulty_kernel("DotProductAttention", "DotProductAttention/float16/33x130x32x32")
def last_key_dropped(q, k, v, *, out, scale, nan_as_zero):
    weights = np.exp(q.astype(np.float32) @ k[..., :-1, :].mT * scale)
    out[...] = weights / weights.sum(-1, keepdims=True) @ v[..., :-1, :]


@faulty_kernel("Div", "Div/int32")
def floored_division(a, b, *, out):
    out[...] = a // b


@faulty_kernel("Add", "Add/int64")
def int64_through_float64(a, b, *, out):
    out[...] = a.astype(np.float64) + b


@faulty_kernel("Less", "Less/float32/17")
def true_as_all_ones(a, b, *, out):
    out.view(np.uint8)[...] = (a < b) * 255


@faulty_kernel("Gather", "Gather/float32/past-the-end", "must raise")
def unchecked_indices(x, indices, *, out, axis):
    np.take(x, indices, axis, out=out, mode="wrap")


@faulty_kernel("MatMul", "fused/float32/linear-gelu-16", fuses=True)
def dropped_epilogue(a, b, *, out, epilogue):
    out[...] = a @ b


@faulty_device("fused/float32", "output 0")
class StepsOutOfOrder(Backend):
    def compile(self, graph, options):
        program = super().compile(graph, options)
        program.calls[:2] = program.calls[:2][::-1]
        return program


@faulty_device("MatMul/float32/symbolic", "it raised")
class NewSizesDisturbOldLaunches(Backend):
    def compile(self, graph, options):
        program = super().compile(graph, options)
        bind, bound = program.bind, []

        def sharing(sizes):
            bound.append(bind(sizes))
            bound[0].sizes = bound[-1].sizes if len(bound) == 3 else bound[0].sizes
            return bound[-1]

        program.bind = sharing
        return program


@faulty_device("Softmax/float32/17", "past the end of the workspace")
class WorkspaceTooSmall(Backend):
    def compile(self, graph, options):
        program = super().compile(graph, options)
        bind = program.bind

        def understated(sizes):
            launch = bind(sizes)
            run, needed = launch.run, launch.workspace_size
            launch.workspace_size -= 128
            launch.run = lambda buffers, workspace: run(buffers, HostBuffer(raw(workspace.bytes, 0, needed)))
            return launch

        program.bind = understated
        return program


@faulty_device("Add/float32/17", "in place of input")
class InPlaceThoughItWritesFirst(Backend):
    def compile(self, graph, options):
        program = super().compile(graph, options)
        bind, program.in_place = program.bind, frozenset({0})

        def clearing(sizes):
            launch = bind(sizes)
            run = launch.run
            launch.run = lambda buffers, workspace: (buffers[-1].bytes.fill(0), run(buffers, workspace))
            return launch

        program.bind = clearing
        return program


@faulty_device("Add/float32/17", "UnsupportedError")
class GivesUpAfterClaiming(Backend):
    def compile(self, graph, options):
        raise UnsupportedError("too hard after all")


class _Deferring(Queue):
    def __init__(self):
        self.pending = []

    def submit(self, launch, buffers, workspace):
        self.pending.append(launch.bound(buffers, workspace))


@faulty_device("queue/float32/order", "out of order")
class QueueOutOfOrder(Backend):
    class LastInFirstOut(_Deferring):
        def mark(self):
            while self.pending:
                self.pending.pop()()
            return Mark()

    def queue(self):
        return self.LastInFirstOut()


@faulty_device("queue/float32/marks", "before the work ahead of it is done")
class MarkThatDoesNotWait(Backend):
    def queue(self):
        return _Deferring()


@faulty_device("buffer/float32/copies", "copy_to")
class CopyThatIgnoresOffsets(Backend):
    class Memory(HostBuffer):
        def part(self, offset, nbytes):
            part = type(self)(self.bytes[offset : offset + nbytes])
            part.whole = self
            return part

        def copy_to(self, target):
            target.write(self.whole.bytes[: self.nbytes])

    def allocate(self, nbytes):
        return self.Memory(HostBuffer.allocate(nbytes).array)


@faulty_device("launch/float32/threads", "several threads")
class StateKeptInTheLaunch(Backend):
    class Stateful(Launch):
        def __init__(self, inner):
            self.inner, self.workspace_size = inner, inner.workspace_size
            self.together = threading.Barrier(2, timeout=1)

        def run(self, buffers, workspace):
            self.source = buffers[0]
            if threading.current_thread() is not threading.main_thread():
                with contextlib.suppress(threading.BrokenBarrierError):
                    self.together.wait()  # makes the race certain
            self.inner.run([self.source, *buffers[1:]], workspace)

        trace = run

    def compile(self, graph, options):
        program = super().compile(graph, options)
        bind = program.bind
        program.bind = lambda sizes: self.Stateful(bind(sizes))
        return program


@pytest.mark.parametrize("fault", FAULTS)
def test_the_suite_catches(fault, cases):
    install, where, complaint = FAULTS[fault]
    subject = install()
    report = Report(subject, [run_case(case, subject) for case in select(cases, [where])])
    reasons = [result.reason for result in report.having("failed")]
    assert any(complaint in reason for reason in reasons), reasons
    assert not report.ok


def test_a_kernel_that_only_tuning_would_choose_is_tested_too(cases):
    def transposing(a, b, *, out):
        out[...] = (a @ b).T

    subject = installed(HostKernel("MatMul", np.matmul), HostKernel("MatMul", transposing))
    (case,) = select(cases, ["MatMul/float32/64x64x64"])
    assert "with the kernel 'transposing' pinned" in run_case(case, subject).reason


def test_fast_precision_excuses_16_bit_products_but_not_8_bit_ones(cases):
    def product_in(dtype):
        def matmul(a, b, *, out):
            out[...] = a.astype(dtype).astype(np.float32) @ b.astype(dtype).astype(np.float32)

        subject = installed(HostKernel("MatMul", matmul), precision="fast")
        return {run_case(case, subject).status for case in select(cases, ["MatMul/float32/*x20x*"])}

    assert product_in(np.float16) == product_in(dtypes.BFLOAT16) == {"passed"}
    assert product_in(ml_dtypes.float8_e4m3fn) == {"failed"}


class _ClaimsEverything(Backend):
    """The core's `schedule` gives it a NumPy definition for each kernel that it lacks."""

    def refusal(self, node, options):
        return None


class _FallsBack(Backend):
    runs_definitions = True


@pytest.mark.parametrize(("device", "step"), [(Backend, 1), (_FallsBack, 7), (_ClaimsEverything, 7)])
def test_a_backend_without_kernels_claims_nothing(device, step, cases):
    subject = installed(device=device, alone=True)
    report = Report(subject, [run_case(case, subject) for case in cases[::step]])
    assert [result.id for result in report.results if result.status != "declined"] == []
    assert "claims nothing" in report.shortfall
    assert not report.ok
