"""Compares each step of a model's real plan with the reference.

The reference is computed twice. Once it is left alone, which gives the error accumulated up to each step. Once every
tensor that the plan made replaces the reference's, so that the next step is judged on the inputs that it really had.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import BFLOAT16, FLOAT16
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Precision
from opdock.runtime import archive
from opdock.runtime.explanation import HOST, PlannedStep
from opdock.runtime.model import Model
from opdock.runtime.signature import is_tensor
from opdock.tools.accuracy import Distance, distance
from opdock.tools.observe import checked, observe
from opdock.tools.reference import evaluate
from opdock.tools.tensor_files import writer_for

TOLERANCES: Mapping[Precision, float] = {"exact": 1e-4, "fast": 1e-2}
_TYPE_TOLERANCES = {FLOAT16: 1e-2, BFLOAT16: 5e-2}
# Where a step quantises, the last bit of a float decides some roundings.
_QUANTISED_TOLERANCE = 5e-2
_MOST_ROUNDED_OTHERWISE = 0.1

log = logging.getLogger("opdock")


@dataclass
class StepDiff:
    """A step whose result the model does not name has no errors. The next step that reads it answers for it."""

    index: int
    step: PlannedStep
    nodes: tuple[str, ...]
    own: Distance | None = None
    accumulated: Distance | None = None
    is_bad: bool = False
    also_blamed: list[int] = field(default_factory=list)  # the unchecked steps that lead to a bad one
    expected: dict[str, Any] = field(default_factory=dict, repr=False)  # its right outputs, if it is bad


@dataclass
class Diff:
    outputs: dict[str, Distance]
    first_bad: StepDiff | None
    steps: list[StepDiff]
    reference: dict[str, Any] = field(repr=False)


class Comparison:
    def __init__(self, model: Model, feeds: Mapping[str, Any], tolerance: float | None = None) -> None:
        """`tolerance` bounds a step's own error. By default it follows the precision and the step's types."""
        self.model, self.tolerance = model, tolerance
        self.source, self.inputs = model.source, checked(model, feeds)
        self.producers = {name: n for n, node in enumerate(self.source.nodes) for name in node.outputs if name}
        self.steps: list[StepDiff] = []
        self.captured: defaultdict[str, list[tuple[StepDiff, Any]]] = defaultdict(list)
        log.info("running the plan")
        for seen in observe(model, feeds, capture=True):
            self._capture(seen.step, zip((spec.name for spec in seen.outputs), seen.trace.outputs, strict=True))
        # An ordinary run, so that what tracing might hide shows up too.
        self.results = model.run(feeds)
        self._capture(PlannedStep(HOST, "Outputs", "delivery", "opdock", ()), self.results.items())

    def _capture(self, step: PlannedStep, tensors: Iterable[tuple[str, Any]]) -> None:
        self.steps.append(StepDiff(len(self.steps), step, step.sources))
        for name, item in tensors:
            self.captured[name].append((self.steps[-1], item))

    def run(self) -> Diff:
        nodes = self.source.nodes
        pure = {name: value.constant for name, value in self.source.constants.items()} | self.inputs
        forced = {name: self._judge(name, item, item) for name, item in pure.items()}
        last_use = {name: index for index, node in enumerate(nodes) for name in node.inputs}
        for index, node in enumerate(nodes):
            log.info("comparing node %d of %d", index + 1, len(nodes))
            made = evaluate(node, pure)
            diverged = any(pure[name] is not forced[name] for name in node.inputs if name)
            for name, expected in (evaluate(node, forced) if diverged else made).items():
                pure[name], forced[name] = made[name], self._judge(name, made[name], expected)
            for name in {*node.inputs, *node.outputs} - self.results.keys():
                if name and last_use.get(name, index) == index:
                    del pure[name], forced[name]
        reference = {name: pure[name] for name in self.results}
        outputs = {name: distance(self.results[name], item) for name, item in reference.items()}
        return Diff(outputs, next((step for step in self.steps if step.is_bad), None), self.steps, reference)

    def _judge(self, name: str, pure: Any, expected: Any) -> Any:
        """Judges each step that made or copied this tensor. Returns it as later steps saw it."""
        captures = self.captured.get(name, [])
        for position, (step, result) in enumerate(captures):
            own = distance(result, expected)
            step.own = Distance.worst([own, step.own or own])
            step.accumulated = Distance.worst([distance(result, pure), step.accumulated or Distance()])
            if own.share and self._is_too_far(own, expected, nodes := self._nodes_behind([name], step)):
                step.is_bad, step.expected[name] = True, expected
                self._share_blame(step, nodes)
            expected = np.asarray(result, expected.dtype) if is_tensor(expected) and is_tensor(result) else result
            captures[position] = step, expected  # in the model's type, which a device may have narrowed
        return expected

    def _is_too_far(self, own: Distance, expected: Any, nodes: Sequence[SourceNode]) -> bool:
        precision = self.model.targets[0].options.precision
        quantisers = sum("Quantize" in node.op or "QLinear" in node.op for node in nodes)
        if is_tensor(expected) and expected.dtype.kind in "iub":
            # A second quantiser with finer steps magnifies what the first one rounded otherwise.
            is_near = own.absolute <= 1 or (quantisers > 1 and own.peak <= _QUANTISED_TOLERANCE)
            is_rare = own.share <= max(_MOST_ROUNDED_OTHERWISE, 1 / expected.size)
            return not ((quantisers or precision == "fast") and is_near and is_rare)
        by_type = _TYPE_TOLERANCES.get(expected.dtype, 0) if is_tensor(expected) else 0
        usual = max(TOLERANCES[precision], by_type, _QUANTISED_TOLERANCE if quantisers else 0)
        return max(own.relative, own.peak) > (usual if self.tolerance is None else self.tolerance)

    def _nodes_behind(self, names: Iterable[str], step: StepDiff) -> list[SourceNode]:
        """The nodes that make these tensors from those that earlier steps were seen to make."""
        found, pending = set(), list(names)
        while pending:
            if (index := self.producers.get(pending.pop())) is not None and index not in found:
                found.add(index)
                pending += (name for name in self.source.nodes[index].inputs if not self._seen_before(name, step))
        return [self.source.nodes[index] for index in sorted(found)]

    def _seen_before(self, name: str, step: StepDiff) -> list[Any]:
        return [item for maker, item in self.captured.get(name, ()) if name and maker.index < step.index]

    def _share_blame(self, step: StepDiff, nodes: Sequence[SourceNode]) -> None:
        labels = {node.label for node in nodes}
        for earlier in self.steps[: step.index]:
            shared = [label for label in earlier.step.sources if label in labels]
            if shared and earlier.own is None and earlier.index not in step.also_blamed:
                step.also_blamed.append(earlier.index)
                step.nodes = tuple(dict.fromkeys([*step.nodes, *shared]))

    def write_step(self, step: StepDiff, folder: Path) -> None:
        """Writes a bad step as `step.opdock`, with `inputs.npz` and `expected.npz`."""
        nodes = self._nodes_behind(step.expected, step)
        made = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys([*(name for node in nodes for name in node.inputs if name), *step.expected])
        constants = {
            name: value for name, value in self.source.constants.items() if name in read and name not in self.inputs
        }
        inputs = {name: self._as_read(name, step) for name in read if name not in made and name not in constants}
        graph = SourceGraph(_specs(inputs), _specs(step.expected), tuple(nodes), constants)
        folder.mkdir(parents=True, exist_ok=True)
        archive.save(graph, self.model.targets, folder / "step.opdock")
        writer_for(folder / "inputs.npz")(inputs)
        writer_for(folder / "expected.npz")(step.expected)

    def _as_read(self, name: str, step: StepDiff) -> Any:
        return self.inputs[name] if name in self.inputs else self._seen_before(name, step)[-1]


def _specs(tensors: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
    if not all(map(is_tensor, tensors.values())):
        raise InputError("the step reads or writes a sequence or strings, so it cannot be written out")
    return tuple(TensorSpec(item.dtype, item.shape, name) for name, item in tensors.items())
