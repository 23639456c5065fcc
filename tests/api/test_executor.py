import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdock
from opdock import Pack, TensorList, TensorSpec, ops

A = np.arange(16, dtype=np.float32).reshape(4, 4)
SPEC = TensorSpec(np.float32, (4, 4))


@pytest.fixture
def a(backend):
    return opdock.tensor(A, backend=backend)


@pytest.fixture
def y(backend):
    return opdock.zeros(SPEC, backend=backend)


@pytest.fixture
def add(backend):
    return opdock.plan("Add", SPEC, SPEC, backend=backend)


def test_importing_loads_no_driver():
    script = "import sys, opdock; print({'numba', 'llvmlite', 'pyopencl', 'onnx', 'opdock_cpu'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_one_operator_in_two_phases(backend, a):
    executor = opdock.plan("MatMul", a.spec, a.spec, backend=backend)
    y = opdock.empty(executor.outputs[0], backend=backend)
    stream = opdock.Stream(backend)
    executor.run(Pack(const={"A": a, "B": a}, mutable={"Y": y}), stream=stream)
    stream.synchronize()
    assert_array_equal(y, A @ A)
    assert executor.outputs["Y"] == executor.inputs["B"] == SPEC
    assert "MatMul" in executor.explain()


def test_reruns_see_new_contents_and_new_tensors(add, a, y):
    pack = Pack(const={0: a, 1: a}, mutable={2: y})
    bound = add.bind(pack)
    add.run(pack)
    a.write(A + 1)
    add.run(pack)
    assert_array_equal(y, 2 * A + 2)
    pack.add_const(1, a.T)
    add.run(pack)
    assert_array_equal(y, A + A.T + 2)
    bound.run()
    assert_array_equal(y, 2 * A + 2)


def test_many_threads_share_an_executor():
    executor = opdock.plan("LogSoftmax", SPEC)

    def run(factor):
        y = opdock.empty(SPEC)
        for _ in range(50):
            executor.run(Pack({"input": opdock.tensor(A * factor)}, {"output": y}))
        return y.numpy()

    with ThreadPoolExecutor(4) as pool:
        for factor, result in enumerate(pool.map(run, range(8))):
            assert_array_equal(result, ops.log_softmax(opdock.tensor(A * factor)))


def test_constants_are_copied_and_prepared_once(device):
    weights, x, y = np.ones((4, 64), np.float32), opdock.tensor(A, backend=device), opdock.empty((4, 64), None, device)
    executor = opdock.plan("MatMul", SPEC, constants={"B": weights}, backend=device)
    weights[:] = 0
    assert (executor.memory.temporary, executor.memory.preparation) == (executor.workspace_size, weights.nbytes)
    assert executor.memory.persistent >= weights.nbytes
    executor.trim()
    for _ in range(2):
        executor.run(Pack({"A": x}, {"Y": y}))
    assert_array_equal(y, A @ np.ones((4, 64)))
    assert (len(device.compiled), executor.memory.preparation) == (1, 0)
    with pytest.raises(opdock.InputError, match="trimmed"):
        executor.run(Pack({"A": x.T}, {"Y": y}))
    with pytest.raises(opdock.InputError, match="planned as a constant"):
        executor.run(Pack({"A": x, "B": y}, {"Y": y}))


@pytest.mark.parametrize(
    ("op", "specs", "options", "names"),
    [
        ("Gemm", [SPEC, TensorSpec(np.float32, (4,))], {"constants": {"B": A}}, "A C Y"),
        ("Gemm", [SPEC, None, SPEC], {"constants": {"B": A}}, "A C Y"),
        ("Gemm", [SPEC, SPEC], {"constants": {1: A}}, "A Y"),
        ("Sub", [SPEC], {"constants": {"A": A}}, "B C"),
        ("Clip", [SPEC], {"constants": {"max": 6}}, "input output"),
        ("Reshape", [SPEC], {"constants": {"shape": [2, -1]}}, "data reshaped"),
        ("Gather", [SPEC], {"constants": {"indices": [0, 2]}}, "data output"),
        ("Split", [SPEC], {"constants": {"split": [1, 3]}}, "input outputs[0] outputs[1]"),
        ("AddMulAdd", [SPEC] * 4, {"outputs": 2}, "A B scale bias Y sum"),
    ],
)
def test_specs_and_constants_fill_the_slots(op, specs, options, names):
    executor = opdock.plan(op, *specs, **options)
    assert executor.inputs.names + executor.outputs.names == names.split()


def test_variadic_slots_hold_lists(backend, a, y):
    parts = TensorList([a[:1], a[1:]])
    executor, pack = opdock.plan("Concat", parts, attributes={"axis": 0}, backend=backend), Pack({"inputs": parts})
    pack.add("concat_result", y)
    executor.run(pack)
    parts[0] = a[3:]
    executor.run(pack)
    assert_array_equal(y, A[[3, 1, 2, 3]])
    parts.add(a)
    with pytest.raises(opdock.InputError, match=r"inputs\[2\]"):
        executor.run(pack)


@pytest.mark.parametrize(
    ("op", "specs", "options", "reason"),
    [
        ("Nonsense", [SPEC], {}, "Nonsense"),
        ("Add", [SPEC], {}, "needs its input 'B'"),
        ("Add", [SPEC] * 3, {}, "at most 2"),
        ("Add", [SPEC, TensorSpec(np.float32, (3,))], {}, "broadcast"),
        ("Add", [SPEC, TensorSpec(np.int8, ())], {}, "one type"),
        ("Add", [SPEC, (4, 4)], {}, "TensorSpec"),
        ("Exp", [TensorSpec(np.float32, ("n",))], {}, "size"),
        ("Softmax", [SPEC], {"attributes": {"axes": 0}}, "no attribute 'axes'"),
        ("Softmax", [SPEC], {"attributes": {"axis": "last"}}, "axis must be"),
        ("Reshape", [SPEC, TensorSpec(np.int64, (1,))], {}, "constants"),
        ("Range", [TensorSpec(np.int64, ())] * 3, {}, "constants"),
        ("Exp", [SPEC], {"constants": {"W": A}}, "no slot"),
        ("Exp", [SPEC], {"outputs": 0}, "cannot have 0 outputs"),
        ("Exp", [SPEC], {"constants": [A]}, "mapping"),
        ("NonZero", [SPEC], {}, "needs data"),
    ],
)
def test_plan_and_refusal_give_the_same_reason(op, specs, options, reason):
    assert reason in opdock.refusal(op, *specs, **options)
    assert not opdock.supports(op, *specs, **options)
    with pytest.raises(opdock.Error, match=reason):
        opdock.plan(op, *specs, **options)


def test_asking_compiles_nothing(device):
    assert opdock.supports("Softmax", SPEC, backend=device)
    device.runs_definitions, device.refusal = False, lambda *_: "it is on strike"
    assert "on strike" in opdock.refusal("Softmax", SPEC, backend=device)
    assert not device.compiled


@pytest.mark.parametrize(
    ("packed", "reason"),
    [
        (lambda a, y: Pack({"A": a}, {"C": y}), "lacks Add's 'B'"),
        (lambda a, y: Pack({"A": a, "B": a[:2]}, {"C": y}), r"must be float32\[4, 4\]"),
        (lambda a, y: Pack({"A": a, "B": a.astype(int)}, {"C": y}), "not int64"),
        (lambda a, y: Pack({"A": a, "B": a, "D": a}, {"C": y}), "no 'D'"),
        (lambda a, y: Pack({"A": a, "B": a, 0: a}, {"C": y}), "both by name and by position"),
        (lambda a, y: Pack({"A": a, "B": a, "C": y}), "const slot"),
        (lambda a, y: Pack({"A": a, "B": [a]}, {"C": y}), "no 'B"),
        (lambda a, y: Pack({"A": a, "B": a}, {"C": y.view((4, 4), (0, 1))}), "overlaps itself"),
        (lambda a, y: Pack({"A": a, "B": y.T}, {"C": y}), "partly overlaps"),
        (lambda a, y: {"A": a, "B": a, "C": y}, "Pack"),
    ],
)
def test_a_pack_that_does_not_match_writes_nothing(add, a, y, packed, reason):
    with pytest.raises(opdock.InputError, match=reason):
        add.run(packed(a, y))
    assert not y.numpy().any()


def test_backends_do_not_mix(device):
    here, there = opdock.tensor(A), opdock.zeros(SPEC, backend=device)
    for run in (
        lambda: ops.add(here, there),
        lambda: ops.exp(here, out=there),
        lambda: ops.exp(there, out=there, stream=opdock.Stream("cpu")),
        lambda: opdock.plan("Exp", SPEC).run(Pack({"input": here}, {"output": there})),
    ):
        with pytest.raises(opdock.InputError, match="cpu:remote"):
            run()
    assert not there.numpy().any()


def test_outputs_may_be_inputs_or_lie_between_them_but_not_across_them(backend, a):
    ops.matmul(a, a, out=a)
    ops.neg(a[:, 0], out=a[:, 1])
    expected = A @ A
    expected[:, 1] = -expected[:, 0]
    with pytest.raises(opdock.InputError, match="partly overlaps"):
        ops.neg(a[:3], out=a[1:])
    with pytest.raises(opdock.InputError, match="another output"):
        ops.add_mul_add(a[0], 1, 1, 1, return_sum=True, out=(a[1], a[1]))
    assert_array_equal(a, expected)


def test_overlap_is_seen_across_two_wrappings_of_one_array():
    array = np.zeros(8, np.float32)
    with pytest.raises(opdock.InputError, match="partly overlaps"):
        ops.exp(opdock.wrap(array[1:]), out=opdock.from_dlpack(array[:-1]))


@pytest.mark.parametrize("streamed", [False, True])
def test_the_callers_workspace_is_used_and_checked(backend, a, y, streamed):
    executor, pack = opdock.plan("LpNormalization", SPEC, backend=backend), Pack({"input": a}, {"output": y})
    size, stream = executor.workspace_size, opdock.Stream(backend) if streamed else None
    memory = opdock.zeros(size + 2, np.uint8, backend)
    for workspace, reason in [(memory[3:], "needs"), (memory[::-1], "contiguous"), ("big", "wrap|host memory")]:
        with pytest.raises(opdock.InputError, match=reason):
            executor.run(pack, stream, workspace)
    assert not y.numpy().any()
    executor.run(pack, stream, memory[1:-1])
    assert_allclose(y, A / np.linalg.norm(A, axis=-1, keepdims=True), rtol=1e-6)
    used = memory.numpy()
    assert (used[0], used[1:-1].any(), used[-1]) == (0, True, 0)


def test_a_workspace_may_not_overlap_a_tensor():
    executor, memory = opdock.plan("LpNormalization", SPEC), np.zeros(4096, np.float32)
    pack = Pack({"input": opdock.wrap(memory[:16].reshape(4, 4))}, {"output": opdock.empty(SPEC)})
    with pytest.raises(opdock.InputError, match="workspace overlaps"):
        executor.run(pack, workspace=memory)


def test_a_one_shot_executor_releases_itself_after_its_run(backend, a, y, hold):
    executor, stream = opdock.plan("Neg", SPEC, backend=backend, one_shot=True), opdock.Stream(backend)
    with pytest.raises(opdock.InputError, match="lacks"):
        executor.run(Pack())
    gate, pack = hold(stream), Pack({"X": a}, {"Y": y})
    executor.run(pack, stream)
    with pytest.raises(opdock.InputError, match="released"):
        executor.run(pack)
    gate.set()
    assert executor.released
    assert_array_equal(y, -A)


def test_release_frees_the_program_and_stops_every_binding(device):
    a, y = opdock.tensor(A, backend=device), opdock.zeros(SPEC, backend=device)
    with opdock.plan("Neg", SPEC, backend=device) as executor:
        executor.run(pack := Pack({"X": a}, {"Y": y}))
        bound = executor.bind(pack)
    y.write(0)
    for run in (bound.run, lambda: executor.run(pack), lambda: executor.bind(pack)):
        with pytest.raises(opdock.InputError, match="released"):
            run()
    program = weakref.ref(device.compiled.pop())
    gc.collect()
    assert program() is None
    assert not y.numpy().any()


def test_new_shapes_and_numbers_compile_nothing_new(device):
    for size in range(2, 12):
        x = opdock.tensor(np.ones((size, 3), np.float32), backend=device)
        assert_array_equal(x * size, np.full((size, 3), size))
    assert len(device.compiled) == 2  # for the first shape, and for any number of rows
