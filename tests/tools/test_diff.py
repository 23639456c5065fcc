import numpy as np
import onnx
import pytest

import opdock
from opdock.ir.operator import find_operator
from opdock.plugin import HostKernel
from opdock.tools.accuracy import distance
from opdock.tools.diff import Comparison
from tools.small_models import noise, parse, resnet50, split_by_data


def faulty(op, spoil, only=None):
    """A kernel that spoils the right result, for the node called `only` or for all."""

    def compute(*inputs, out, **attributes):
        out[...] = find_operator(op).evaluate(inputs, attributes)[0]
        spoil(out.reshape(-1))

    return HostKernel(op, compute, refusal=lambda node: None if only in (None, *node.sources) else "not this one")


def forget_the_tail(values):
    values[-3:] = 0


def test_it_names_the_one_faulty_layer_of_resnet50(cli, install):
    onnx.save(resnet50(side=64), "resnet.onnx")
    install("fault", [faulty("Conv", forget_the_tail, only="layer3.2/conv2")], target="cpu")
    report = cli("diff resnet.onnx --overrides fault --write-step step --json", code=1)
    bad = report["first_bad"]
    assert bad["nodes"] == ["layer3.2/conv2"]
    assert bad["step"]["package"] == "fault-package"
    assert [step["index"] for step in report["steps"] if step["is_bad"]] == [bad["index"]]
    later = next(step for step in report["steps"] if "layer3.3/conv1" in step["nodes"] and step["own"])
    assert later["own"]["relative"] < 1e-5 < 1e-3 < later["accumulated"]["relative"]

    assert len(opdock.load("step/step.opdock").source.nodes) == 1
    assert "layer3.2/conv2" in cli("diff step/step.opdock --inputs step/inputs.npz --overrides fault", code=1)
    right = opdock.load("step/step.opdock").run(np.load("step/inputs.npz"))
    assert distance(*right.values(), *np.load("step/expected.npz").values()).relative < 1e-5


def test_a_sound_plan_passes_unless_the_tolerance_is_too_tight(cli, install):
    install("rough", [faulty("MatMul", lambda values: np.multiply(values, 1 + 1e-5, out=values))], target="cpu")
    assert "No bad step" in cli("diff model.onnx --overrides rough")
    assert "Its nodes: make_a" in cli("diff model.onnx --overrides rough --tolerance 1e-6", code=1)


def test_a_nan_is_a_fault_and_still_json(cli, install):
    install("nan", [faulty("MatMul", lambda values: values.put(0, np.nan), only="make_logits")], target="cpu")
    bad = cli("diff model.onnx --overrides nan --json", code=1)["first_bad"]
    assert (bad["nodes"], bad["own"]["relative"]) == (["make_logits"], "Infinity")


def test_a_step_with_no_named_result_is_blamed_with_its_reader(install):
    install("fault", [faulty("Conv", forget_the_tail)], target="cpu")
    graph = "g (float[1, 2, 4, 4] x) => (float[] y) { c = Conv(x, w, b) y = Tanh(c) }"
    model = opdock.load(parse(graph, w=noise(3, 2, 1, 1), b=noise(3)), overrides="fault")
    diff = Comparison(model, {"x": noise(1, 2, 4, 4)}).run()
    assert "make_c" in diff.first_bad.nodes
    assert [diff.steps[index].step.package for index in diff.first_bad.also_blamed] == ["fault-package"]


def test_it_follows_a_plan_that_data_splits(install):
    install("fault", [faulty("Gather", forget_the_tail)], target="cpu")
    feeds = {"x": noise(40)}
    assert Comparison(opdock.load(split_by_data()), feeds).run().first_bad is None
    assert "make_picked" in Comparison(opdock.load(split_by_data(), overrides="fault"), feeds).run().first_bad.nodes


def test_integers_must_be_exact(install):
    install("fault", [faulty("MatMul", lambda values: values.put(0, values[0] + 1))], target="cpu")
    model = opdock.load(parse("g (int64[8, 8] x) => (int64[8, 8] y) { y = MatMul(x, x) }"), overrides="fault")
    assert Comparison(model, {"x": np.full((8, 8), 10**6)}).run().first_bad.nodes == ("make_y",)


@pytest.mark.parametrize(("elements", "steps", "is_bad"), [(1, 1, False), (1, 2, True), (64, 1, True)])
def test_quantising_may_round_a_few_elements_otherwise(install, elements, steps, is_bad):
    def multiply(a, b, *, out, epilogue):
        out[...] = epilogue(a @ b)
        out.reshape(-1)[:elements] += steps

    install("rounder", [HostKernel("MatMul", multiply, fuses=True)], target="cpu")
    graph = "g (float[8, 8] x) => (int8[8, 8] y) { p = MatMul(x, x) y = QuantizeLinear(p, scale, zero) }"
    model = opdock.load(parse(graph, scale=np.float32(0.25), zero=np.int8(0)), overrides="rounder")
    assert bool(Comparison(model, {"x": noise(8, 8)}).run().first_bad) == is_bad


@pytest.mark.parametrize(
    ("result", "expected", "relative"),
    [
        ([3, 5], [3, 4], 0.2),
        ([np.nan, np.inf, 3, 5], [np.nan, np.inf, 3, 4], 0.2),
        ([-65504, 3, 5], [-3.4e38, 3, 4], 0.2),
        ([3e200, 5e200], [3e200, 4e200], 0.2),
        ([0, 3, 4], [-3.4e38, 3, 4], 1),
        ([1, 4], [np.nan, 4], np.inf),
        ([1, 2], [1, 2, 3], np.inf),
        ([0.5], [0], 0.5),
        ([], [], 0),
    ],
)
def test_distance(result, expected, relative):
    assert distance(np.array(result, float), np.array(expected, float)).relative == pytest.approx(relative)
