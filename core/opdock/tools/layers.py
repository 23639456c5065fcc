"""A plan as tuning sees it: layers, the routines seen to run each one, and the tensors between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opdock.ir.source import SourceGraph
from opdock.runtime.explanation import HOST
from opdock.tools.observe import Observation

_READS_NO_DATA = ("Shape", "Size")


@dataclass(frozen=True)
class Routine:
    """The kernel stands for its algorithm and its precision."""

    backend: str
    kernel: str
    layout: str = ""

    def __str__(self) -> str:
        return f"{self.backend} {self.kernel}"


@dataclass(eq=False)
class Layer:
    """Nodes that change routine together, because steps of the default plan join them."""

    op: str
    labels: tuple[str, ...]
    nbytes: int  # of its result
    # The default routine comes first.
    seconds: dict[Routine, list[float]] = field(default_factory=dict)
    errors: dict[Routine, float] = field(default_factory=dict)


def _main(run: Sequence[Observation]) -> Observation:
    return max(run, key=lambda seen: (seen.step.op != "Copy", seen.step.op != "Pointwise", seen.step.operations or 0))


def find_layers(run: Sequence[Observation]) -> list[Layer]:
    home: dict[str, list[int]] = {}
    for index, seen in enumerate(run):
        if seen.step.op != "Copy" and seen.step.backend != HOST:
            joined = sorted({index, *(other for label in seen.step.sources for other in home.get(label, ()))})
            home |= {label: joined for member in joined for label in run[member].step.sources}
    return [
        Layer(
            _main([run[index] for index in members]).step.op,
            tuple(dict.fromkeys(label for index in members for label in run[index].step.sources)),
            sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in run[members[-1]].outputs),
        )
        for members in sorted(set(map(tuple, home.values())))
    ]


def record(layers: Sequence[Layer], run: Sequence[Observation], scale: float, errors: Sequence[float]) -> None:
    """Notes the routine that ran each layer, with its time and error. A copy counts for the step that needs it."""
    layer_of = {label: layer for layer in layers for label in layer.labels}
    members: defaultdict[Layer, list[int]] = defaultdict(list)
    seconds: defaultdict[Layer, float] = defaultdict(float)
    copying = 0.0
    for index, seen in enumerate(run):
        covered = dict.fromkeys(layer_of[label] for label in seen.step.sources if label in layer_of)
        if seen.step.op == "Copy" or not covered:
            continues = index + 1 < len(run) and run[index + 1].step.backend == seen.step.backend != HOST
            copying = copying + seen.trace.seconds if continues else 0.0
            continue
        for layer in covered:
            members[layer].append(index)
            seconds[layer] += (seen.trace.seconds + copying) / len(covered)
        copying = 0.0
    for layer, indices in members.items():
        main = _main([run[index] for index in indices]).step
        routine = Routine(main.backend, main.kernel, run[indices[-1]].step.layout)
        routine = next((known for known in layer.seconds if str(known) == str(routine)), routine)
        layer.seconds.setdefault(routine, []).append(seconds[layer] * scale)
        layer.errors[routine] = max(layer.errors.get(routine, 0), *(errors[index] for index in indices))


def flows(
    source: SourceGraph, layers: Sequence[Layer], inputs: Mapping[str, Any]
) -> Iterator[tuple[int | None, int | None, int]]:
    """Which layer sends how many bytes to which, looking through views. None is the model's caller."""
    layer_of = {label: index for index, layer in enumerate(layers) for label in layer.labels}
    origins: defaultdict[str, dict[int | None, int]] = defaultdict(dict)
    origins |= {name: {None: getattr(item, "nbytes", 0)} for name, item in inputs.items()}
    received: defaultdict[int | None, dict[int | None, int]] = defaultdict(dict)
    for node in source.nodes:
        read = {sender: size for name in node.inputs if name for sender, size in origins[name].items()}
        if node.op in _READS_NO_DATA:
            read = {}
        elif (index := layer_of.get(node.label)) is not None:
            received[index] |= read
            read = {index: layers[index].nbytes}
        origins |= dict.fromkeys(node.outputs, read)
    for spec in source.outputs:
        received[None] |= origins[spec.name]
    for receiver, senders in received.items():
        yield from ((sender, receiver, size) for sender, size in senders.items() if sender != receiver)
