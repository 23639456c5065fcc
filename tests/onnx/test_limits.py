"""Models and inputs that would reach outside their buffers, or never finish loading."""

import cProfile
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

import opdock

from .nets import F32, Net, assert_same, code, draw, ints

pytestmark = pytest.mark.usefixtures("scarce_memory")

TABLE = draw(5, 3)
LOOKUPS = {
    "Gather": lambda net, index: net.Gather(TABLE, index),
    "GatherElements": lambda net, index: net.GatherElements(TABLE, index),
    "GatherND": lambda net, index: net.GatherND(TABLE, index),
    "ScatterElements": lambda net, index: net.ScatterElements(TABLE, index, draw(2, 1)),
    "ScatterND": lambda net, index: net.ScatterND(TABLE, index, draw(2, 3)),
}


@pytest.mark.parametrize("op", LOOKUPS)
def test_an_index_out_of_range_names_its_node_and_spoils_nothing(op):
    net = Net()
    y = LOOKUPS[op](net, net.formal(np.int64, [2, 1], "index"))
    model, good = opdock.load(net.model(y)), {"index": ints([4], [-5])}
    before = model.run(good)[y]
    for index in 5, -6, 2**32, 2**63 - 1, -(2**63):
        with pytest.raises(opdock.InputError, match=f"'{y}'.*out of range"):
            model.run({"index": ints([0], [index])})
    assert_same(model.run(good)[y], before)


def test_sizes_that_contradict_each_other_name_their_node():
    net = Net()
    y = net.MatMul(net.formal(F32, [2, "k"], "a"), net.formal(F32, ["k", 2], "b"))
    model = opdock.load(net.model(y))
    with pytest.raises(opdock.InputError, match=rf"'{y}'.*float32\[2, 3\] and float32\[4, 2\]"):
        model.run({"a": draw(2, 3), "b": draw(4, 2)})


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize(
    ("op", "sizes", "cause"),
    [
        ("Expand", [2**62, 4], "over the limit"),
        ("Expand", [2**32, 2**32, 4], "over the limit"),
        ("Expand", [1] * 40, "rank 40 is over the limit of 32"),
        ("Expand", [-2, 4], "shape"),
        ("Tile", [2**62], "over the limit"),
        ("Reshape", [2**62 + 1, 4], "cannot be reshaped"),  # the product wraps around to 4
        ("Reshape", [-2, -2], "shape"),
        ("Pad", [2**63 - 1, 2**63 - 1], "over the limit"),
    ],
)
def test_overflowing_shapes(op, sizes, cause, fed):
    net = Net()
    y = net.node(op, net.input(draw(4)), net.input(ints(*sizes)) if fed else ints(*sizes))
    with pytest.raises(opdock.Error, match=f"'{y}'.*{cause}"):
        net.run(y)


@pytest.mark.parametrize("shape", [["n", 2**62], [1] * 33])
def test_a_declared_shape_over_the_limits(shape):
    net = Net()
    with pytest.raises(opdock.ModelError, match=r"'x'.*over the limit"):
        opdock.load(net.model(net.ReduceMin(net.formal(F32, shape, "x"))))


def test_an_output_larger_than_memory():
    net = Net()
    with pytest.raises(opdock.Error, match="no room"):
        net.run(net.Expand(net.input(draw(4)), ints(2**35, 4)))
    with pytest.raises(opdock.Error, match="no room"):
        net.run(net.Range(np.int64(0), net.input(np.int64(2**34)), np.int64(1)))


def test_huge_constants_are_not_folded():
    net = Net()
    doubled = net.constant(draw(100))
    for _ in range(26):
        doubled = net.Concat(doubled, net.Neg(doubled), axis=0)
    filled = net.Exp(net.ConstantOfShape(ints(2**17, 2**17)))
    net.gives({net.Size(doubled): np.int64(100 << 26), net.Size(filled): np.int64(2**34)})


def nested(depth):
    net, leaf = Net(), Net()
    condition, x = net.input(True), net.input(F32(1))
    model, other = net.model("y0"), leaf.graph(leaf.Neg(x))
    graph = model.graph
    for level in range(depth):
        graph.node.append(helper.make_node("If", [condition], [f"y{level}"], else_branch=other))
        graph = graph.node[-1].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.append(helper.make_node("Exp", [x], [f"y{depth}"]))
    return model, net.feeds


def test_nesting():
    model, feeds = nested(32)
    assert opdock.load(model).run(feeds)["y0"] == pytest.approx(np.e)
    with pytest.raises(opdock.ModelError, match="more than 32 deep"):
        opdock.load(nested(33)[0])
    with pytest.raises(opdock.ModelError):
        opdock.load(nested(2000)[0].SerializeToString())


def calling(depth, calls, last="Neg"):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    functions = []
    for level in range(depth):
        op, domain = (f"F{level + 1}", "local") if level + 1 < depth else (last, "" if last == "Neg" else "local")
        nodes = [helper.make_node(op, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n in range(calls)]
        functions.append(helper.make_function("local", f"F{level}", ["v0"], [f"v{calls}"], nodes, opsets))
    net = Net()
    return net.model(net.node("local.F0", net.input(draw(2))), functions=functions)


@pytest.mark.parametrize(
    ("model", "cause"),
    [(calling(40, 1), "more than 32 deep"), (calling(2, 1, "F0"), "more than 32 deep"), (calling(30, 2), "1,000,000")],
    ids=["deep", "recursive", "exponential"],
)
def test_functions_that_cannot_be_written_out(model, cause):
    with pytest.raises(opdock.ModelError, match=cause):
        opdock.load(model)


def chain(count, op):
    net = Net()
    x = first = net.input(draw(2, 4), ["n", 4])
    for _ in range(count):
        x = {
            "Mul": lambda x: net.Mul(x, F32(1.5)),
            "Add": lambda x: net.Add(x, first),
            "MatMul": lambda x: net.MatMul(x, draw(4, 4)),
            "Softmax": lambda x: net.Softmax(x, axis=0),
            "Reshape": lambda x: net.Reshape(net.Transpose(x), net.Shape(x)),
        }[op](x)
    return net.model(x)


def calls_made(function, *arguments):
    """A measure of work that a busy machine does not disturb."""
    with cProfile.Profile() as profile:
        function(*arguments)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("op", ["Mul", "Add", "MatMul", "Softmax", "Reshape"])
def test_loading_takes_linear_work(op):
    opdock.load(chain(128, op))
    small, large = (calls_made(opdock.load, chain(count, op)) for count in (128, 1280))
    assert large < 12 * small


def changing():
    net = Net()
    x = net.Relu(net.MatMul(net.formal(F32, ["rows", "columns", 4], "x"), draw(4, 4)))
    y = net.ReduceSum(net.Cast(net.NonZero(x), to=code(F32)), keepdims=0)
    return opdock.load(net.model(y)), y


def test_memory_is_flat_over_changing_shapes():
    model, _ = changing()
    blocks = []
    for run in range(3000):
        model.run({"x": draw(1 + run % 59, 1 + run % 61, 4)})
        if run % 1000 == 999:
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[0] < 1000


def test_many_threads_plan_and_run_one_model():
    model, y = changing()
    feeds = [np.round(draw(1 + n % 5, 1 + n % 7, 4, seed=n)) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: model.run({"x": x})[y], feeds))
    assert results == [np.sum(np.nonzero(x @ draw(4, 4) > 0)) for x in feeds]
