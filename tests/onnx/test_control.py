"""If, Loop, Scan, sequences and optionals, both where planning decides them and where the host does."""

import signal

import numpy as np
import pytest
from onnx import helper

import opdock

from .nets import F32, Net, assert_same, code, draw, ints, session


@pytest.fixture(params=["stored", "fed"])
def steer(request):
    """Makes a value that steers the model, as a constant or as an input."""
    return lambda net, array: net.constant(array) if request.param == "stored" else net.input(array)


def branch(build):
    net = Net()
    return net.graph(build(net))


def is_one_plan(model):
    return all(plan.is_whole for plan in model.runner.plans)


@pytest.mark.parametrize("condition", [True, False])
def test_only_the_chosen_branch_runs(steer, condition):
    net = Net()
    x, weights, wild = net.input(draw(2, 3)), net.Transpose(draw(4, 3)), net.input(ints(99))
    good, bad = branch(lambda b: b.MatMul(x, weights)), branch(lambda b: b.Gather(x, wild))
    y = net.If(steer(net, condition), then_branch=good if condition else bad, else_branch=bad if condition else good)
    net.gives({net.Neg(y): -draw(2, 3) @ draw(4, 3).T})


def test_a_condition_on_sizes_stays_in_the_plan():
    net = Net()
    x = net.formal(F32, ["n", 2])
    single = net.Equal(net.Gather(net.Shape(x), ints(0)), ints(1))
    y = net.If(single, then_branch=branch(lambda b: b.Squeeze(x, ints(0))), else_branch=branch(lambda b: b.Neg(x)))
    model = opdock.load(net.model(y))
    for rows in 3, 1, 5, 1:
        assert_same(model.run({x: draw(rows, 2)})[y], draw(1, 2)[0] if rows == 1 else -draw(rows, 2))
    assert is_one_plan(model)
    assert len(model.runner.plans) == 2


def test_a_branch_whose_shapes_depend_on_data(steer):
    net = Net()
    x = net.input(F32([0, 2, 0, 3]))
    graph = branch(lambda b: b.ConstantOfShape(b.Squeeze(b.NonZero(b.Relu(x)), ints(0))))
    net.gives({net.If(steer(net, True), then_branch=graph, else_branch=graph): np.zeros((1, 3))})


def test_sizes_that_come_from_data_are_planned_for_once():
    net = Net()
    x = net.formal(F32, ["n"], "x")
    for _ in range(3):
        x = net.Cast(net.Squeeze(net.NonZero(x), ints(0)), to=code(F32))
    y = net.Range(np.int64(0), net.Cast(net.ReduceMax(x, keepdims=0), to=code(np.int64)), np.int64(1))
    model = opdock.load(net.model(y))
    for size in 6, 9, 20:
        assert_same(model.run({"x": np.ones(size, F32)})[y], np.arange(size - 2))
    runner = model.runner
    while runner:
        (plan,) = runner.plans
        runner = plan.rest


def test_a_branch_reads_a_fed_initializer():
    net = Net()
    weights = net.constant(F32([1]), net.formal(F32, [1]))
    graph = branch(lambda b: b.Neg(weights))
    y = net.If(net.input(True), then_branch=graph, else_branch=graph)
    model = opdock.load(net.model(y))
    assert [model.run(net.feeds | extra)[y].item() for extra in ({}, {weights: F32([5])}, {})] == [-1, -5, -1]


def loop_body(*carried):
    body = Net()
    return body, body.formal(np.int64, []), body.formal(bool, []), *(body.formal(F32, shape) for shape in carried)


@pytest.mark.parametrize("trips", [0, 1, 3, 300])
def test_loop_carries_swaps_and_stacks(steer, trips):
    net, (body, index, going, a, b) = Net(), loop_body([2], [2])
    total = body.Add(body.Mul(a, net.input(F32([0.5, -1]))), body.Cast(index, to=code(F32)))
    graph = body.graph(body.Identity(going), body.Identity(b), total, (body.Neg(total), F32, [2]))
    outputs = net.Loop(steer(net, np.int64(trips)), None, net.input(draw(2)), F32([1, 2]), body=graph, outputs=3)
    net.matches_onnxruntime(*outputs)


def test_loop_stops_on_data_while_its_state_grows(steer):
    net, (body, _, _, state) = Net(), loop_body(["n"])
    longer = body.Concat(state, body.ReduceSum(state), axis=0)
    graph = body.graph(body.Less(body.ReduceMax(longer, keepdims=0), F32(1000)), longer)
    net.matches_onnxruntime(net.Loop(steer(net, np.int64(50)), np.True_, net.input(F32([1, 2])), body=graph))


def test_nested_loops_slice_by_their_counters(steer):
    net, (outer, row, going, total), (inner, column, still, partial) = Net(), loop_body([1]), loop_body([1])
    start = inner.Unsqueeze(column, ints(0))
    cell = inner.Slice(inner.Gather(net.input(draw(4, 4)), row), start, inner.Add(start, ints(1)))
    summed = outer.Loop(row, None, total, body=inner.graph(inner.Identity(still), inner.Add(partial, cell)))
    y = net.Loop(steer(net, np.int64(4)), None, F32([0]), body=outer.graph(outer.Identity(going), summed))
    net.gives({y: np.tril(draw(4, 4), -1).sum()[None]})


def test_a_body_may_reuse_an_outer_name():
    net, body = Net(), Net()
    x = net.input(F32([1]), name="x")
    _, going, state = body.formal(np.int64, []), body.formal(bool, []), body.formal(F32, [1], "x")
    y = net.Loop(net.input(np.int64(3)), None, net.Neg(x), body=body.graph(going, body.Add(state, state)))
    net.gives({net.Add(x, y): [-7.0]})


def test_what_a_loop_passes_through_is_still_a_copy():
    net, (body, _, going, a, b) = Net(), loop_body([2], [2])
    outputs = net.Loop(
        net.input(np.int64(0)), None, net.input(draw(2), name="x"), F32([1, 2]), body=body.graph(going, a, b), outputs=2
    )
    model = opdock.load(net.model(*outputs))
    for array in model.run(net.feeds).values():
        array[:] = 0
    assert_same(list(model.run(net.feeds).values()), [draw(2), F32([1, 2])])


def test_an_endless_loop_yields_to_ctrl_c():
    net, (body, _, going, state) = Net(), loop_body([1])
    model = opdock.load(
        net.model(net.Loop(None, net.input(True, name="go"), F32([0]), body=body.graph(going, body.Sin(state))))
    )
    # A background job ignores SIGINT, so Ctrl-C's handler goes on a timer. It repeats, in case a finaliser swallows it.
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1, 10)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.run({"go": True})
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


@pytest.mark.parametrize("shape", [[2, 5], [2, "steps"]])
def test_scan_axes_and_directions(shape):
    net, body = Net(), Net()
    total = body.Add(body.Mul(body.formal(F32, [2]), body.formal(F32, [2])), body.formal(F32, [2]))
    outputs = net.Scan(
        F32([1, 2]),
        net.input(draw(2, 5), shape),
        net.input(draw(5, 2)),
        body=body.graph(total, body.Neg(total), body.Abs(total)),
        num_scan_inputs=2,
        scan_input_axes=[-1, 0],
        scan_input_directions=[0, 1],
        scan_output_axes=[1, 0],
        scan_output_directions=[1, 0],
        outputs=3,
    )
    net.matches_onnxruntime(*outputs)


def test_scan_of_opset_8_has_a_batch_axis():
    net, body = Net(8), Net()
    total = body.Add(body.Mul(body.formal(F32, [2]), net.input(F32([0.5, 2]))), body.formal(F32, [2]))
    graph = body.graph((total, F32, [2]), (body.Neg(total), F32, [2]))
    inputs = net.input(draw(3, 2)), net.input(draw(3, 4, 2))
    net.matches_onnxruntime(*net.Scan(None, *inputs, body=graph, num_scan_inputs=1, directions=[1], outputs=2))


@pytest.mark.parametrize("split", [np.int64(2), ints(1, 0, 4)])
def test_sequences(steer, split):
    net = Net()
    parts = net.SplitToSequence(net.input(draw(3, 5)), steer(net, split), axis=1)
    last = net.SequenceAt(parts, steer(net, np.int64(-1)))
    edited = net.SequenceErase(net.SequenceInsert(parts, net.Neg(last), steer(net, np.int64(0))), np.int64(1))
    net.matches_onnxruntime(
        edited, net.SequenceLength(edited), net.Relu(net.ConcatFromSequence(edited, axis=-1)), parts
    )


def test_a_sequence_of_known_length_stays_in_the_plan():
    net = Net()
    x = net.input(draw(4, 3), ["n", 3])
    columns = net.SplitToSequence(x, axis=1, keepdims=0)
    y = net.Add(net.SequenceAt(columns, np.int64(0)), net.SequenceAt(columns, np.int64(2)))
    net.matches_onnxruntime(y)
    assert is_one_plan(opdock.load(net.model(y)))


def test_a_loop_builds_a_sequence(steer):
    net, (body, index, going) = Net(), loop_body()
    body.inputs.append(helper.make_tensor_sequence_value_info("items", code(F32), None))
    graph = body.graph(body.Identity(going), body.SequenceInsert("items", body.Gather(net.input(draw(4, 2)), index)))
    items = net.Loop(steer(net, np.int64(3)), None, net.SequenceEmpty(), body=graph)
    net.gives({net.ConcatFromSequence(items, axis=1, new_axis=1): draw(4, 2)[:3].T})


def test_sequence_and_optional_inputs():
    net = Net()
    tensor = helper.make_tensor_type_proto(code(F32), [2])
    net.inputs += [
        helper.make_value_info("items", helper.make_sequence_type_proto(tensor)),
        helper.make_value_info("extra", helper.make_optional_type_proto(tensor)),
    ]
    first = net.SequenceAt("items", np.int64(0))
    summed = branch(lambda b: b.Add(first, b.OptionalGetElement("extra")))
    y = net.If(net.OptionalHasElement("extra"), then_branch=summed, else_branch=branch(lambda b: b.Neg(first)))
    model, oracle = opdock.load(net.model(y)), session(net.model(y))
    for extra in None, draw(2), None:
        feeds = {"items": list(draw(3, 2)), "extra": extra}
        assert_same(list(model.run(feeds).values()), oracle.run(None, feeds))
    with pytest.raises(opdock.InputError, match="position 0 is out of range for a sequence of length 0"):
        model.run({"items": [], "extra": None})


def test_a_sequence_is_no_tensor():
    net = Net()
    with pytest.raises(opdock.Error, match=r"Relu.*numeric tensors"):
        net.run(net.Relu(net.SequenceConstruct(net.input(draw(2)))))
