import itertools
from dataclasses import replace

import numpy as np
import onnx
import pytest

import opdock
from opdock.plugin import Backend, HostKernel, Launch, Program
from opdock.tools import search
from opdock.tools.tune import tune
from tools.small_models import chain, noise, split_by_data

FEEDS = {"x0": noise(4, 8)}


def random_problem(seed):
    rng = np.random.default_rng(seed)
    alone = [rng.random(rng.integers(1, 4)) for _ in range(rng.integers(1, 8))]
    edges = [edge for edge in itertools.permutations(range(len(alone)), 2) if rng.random() < 0.3]
    return alone, {(v, w): rng.random((len(alone[v]), len(alone[w]))) for v, w in edges}


def cost(choices, alone, pairs):
    return sum(costs[n] for costs, n in zip(alone, choices, strict=True)) + sum(
        costs[choices[v], choices[w]] for (v, w), costs in pairs.items()
    )


def test_the_search_matches_brute_force():
    for alone, pairs in map(random_problem, range(150)):
        best = min(cost(choices, alone, pairs) for choices in itertools.product(*map(range, map(len, alone))))
        assert cost(search.cheapest(alone, pairs), alone, pairs) == pytest.approx(best)


def test_the_search_ends_on_long_and_on_entangled_graphs():
    switch, last_matters = 1 - np.eye(3), [np.zeros(3)] * 2999 + [np.array([1.0, 1, 0])]
    residual = {(v, v + step): switch for step in (1, 2) for v in range(3000 - step)}
    assert search.cheapest(last_matters, residual) == [2] * 3000
    complete = dict.fromkeys(itertools.combinations(range(40), 2), switch)
    assert search.cheapest([np.array([1.0, 0, 1])] * 40, complete) == [1] * 40


def simulated(price):
    """A backend whose steps take the modelled time `price(step)`, so that tuning has one right answer."""

    class Priced(Program):
        def __init__(self, inner):
            self.inner, self.steps = inner, inner.steps

        def bind(self, sizes):
            return PricedLaunch(self.inner.bind(sizes), self.steps)

    class PricedLaunch(Launch):
        def __init__(self, inner, steps):
            self.inner, self.steps, self.workspace_size = inner, steps, inner.workspace_size

        def run(self, buffers, workspace):
            self.inner.run(buffers, workspace)

        def trace(self, buffers, workspace, *, capture=False):
            traces = zip(self.inner.trace(buffers, workspace, capture=capture), self.steps, strict=True)
            return [replace(trace, seconds=price(step), counters={"cycles": 1}) for trace, step in traces]

    class Simulated(Backend):
        runs_definitions = True

        def compile(self, graph, options):
            return Priced(super().compile(graph, options))

    return Simulated


def product(name, error=0.0, order=None):
    def multiply(a, b, *, out, epilogue):
        out[...] = epilogue((a @ b * (1 + error)).astype(out.dtype))

    kernel = HostKernel("MatMul", multiply, name=name, fuses=True, strided=True)
    kernel.lossy, kernel.writes = bool(error), lambda node, inputs: order
    return kernel


POINTWISE = HostKernel(
    "Pointwise", lambda *inputs, out, expression: np.copyto(out, expression.evaluate(*inputs)), strided=True
)


def layer_of(step):
    return int(step.sources[0].removeprefix("make_p")) if step.op == "MatMul" and "_p" in step.sources[0] else None


def chosen(model):
    steps = opdock.runtime.explanation.Explanation.of(model.runner).steps
    return [f"{step.backend} {step.kernel}" for step in steps if step.op == "MatMul"]


def test_it_picks_each_layers_kernel_and_backend_and_the_file_keeps_them(cli, install):
    prices = {"plain": [5, 5, 5, 5], "clever": [9, 1, 9, 1], "other": [9, 9, 2, 9]}
    backend = simulated(lambda step: 0 if layer_of(step) is None else prices[step.kernel][layer_of(step)])
    install("first", [product("plain"), product("clever"), POINTWISE], backend=backend)
    install("second", [product("other"), POINTWISE], backend=backend)
    onnx.save(chain(4), "chain.onnx")
    report = cli("tune chain.onnx --backend first,second --runs 1 -o tuned.opdock --json")
    assert (report["kept"], report["default_seconds"], report["seconds"]) == (True, 20, 9)
    tuned = opdock.load("tuned.opdock")
    assert chosen(tuned) == ["first plain", "first clever", "second other", "first clever"]
    np.testing.assert_allclose(tuned.run(FEEDS)["x4"], opdock.load(chain(4)).run(FEEDS)["x4"], atol=1e-5)
    assert "The tuned plan is kept" in cli("tune tuned.opdock --runs 1")


@pytest.mark.parametrize(("conversion", "expected"), [(0, "turned"), (3, "plain")])
def test_a_faster_layer_must_pay_for_its_conversions(install, conversion, expected):
    def price(step):
        if step.op == "Copy":
            return conversion
        return 5 if step.kernel == "plain" else 4 if layer_of(step) == 1 else 50

    install("chip", [product("plain"), product("turned", order=(1, 0)), POINTWISE], backend=simulated(price))
    tuning = tune(opdock.load(chain(3), backend="chip"), FEEDS, runs=1)
    assert chosen(tuning.model) == ["chip plain", f"chip {expected}", "chip plain"]


def test_it_spends_the_error_budget_where_it_buys_most(cli, install):
    def price(step):
        return 0 if layer_of(step) is None else 1 if step.kernel == "rough" else [100, 2, 2][layer_of(step)]

    install("chip", [product("rough", error=1e-3), product("exact"), POINTWISE], backend=simulated(price))
    model = opdock.load(chain(3), backend="chip", precision="fast")
    loose = tune(model, FEEDS, runs=1)
    assert (loose.kept, chosen(loose.model)) == (False, ["chip rough"] * 3)
    budget = loose.default_error * 0.5
    tight = tune(model, FEEDS, max_error=budget, runs=1)
    assert tight.kept
    assert 0 < tight.error <= budget
    assert chosen(tight.model)[0] == "chip rough"
    assert chosen(tune(opdock.load(chain(3), backend="chip"), FEEDS, runs=1).model) == ["chip exact"] * 3


def test_an_impossible_budget_writes_nothing(cli, install, folder):
    install("chip", [product("rough", error=1e-3), POINTWISE], backend=simulated(lambda step: 1))
    assert "No plan" in cli("tune model.onnx -b chip -p fast --max-error 1e-9 --runs 1 -o tuned.opdock", code=1)
    assert not (folder / "tuned.opdock").exists()


def test_a_plan_that_loses_the_race_is_dropped(install, monkeypatch):
    prices = {"plain": 5, "clever": 1}
    backend = simulated(lambda step: prices.get(step.kernel, 0))
    install("chip", [product("plain"), product("clever"), POINTWISE], backend=backend)

    def search_then_slow_down(*problem):
        prices["clever"] = 6
        return search.cheapest(*problem)

    monkeypatch.setattr("opdock.tools.tune.cheapest", search_then_slow_down)
    tuning = tune(opdock.load(chain(2), backend="chip"), FEEDS, runs=1)
    assert (len(tuning.changes), tuning.kept, chosen(tuning.model)) == (2, False, ["chip plain"] * 2)


def test_a_plan_that_data_splits_can_be_tuned():
    tuning = tune(opdock.load(split_by_data()), {"x": noise(40)}, runs=1, seconds=0)
    assert tuning.model.run({"x": [4.0, -1.0]})["y"].tolist() == [2]
