"""Where each node of a model runs, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from opdock.ir import dims
from opdock.ir.dims import Dim, Sizes
from opdock.ir.spec import TensorSpec
from opdock.plugin.program import Launch, StepInfo
from opdock.runtime.host_nodes import HostNode
from opdock.runtime.pipeline import BoundPipeline, Pipeline, Refusal
from opdock.runtime.runner import Plan, Runner
from opdock.runtime.text import columns, counted, format_bytes, format_count, printable, some

HOST = "host"
_MOST_STEPS_LISTED = 20
_MOST_GROUPS = 24
_MOST_REFUSALS = 8
_LONGEST_EPILOGUE = 5

Item = TypeVar("Item")


@dataclass(frozen=True)
class PlannedStep:
    """`operations` and `nbytes` are None while they depend on sizes that are not known."""

    backend: str
    op: str
    kernel: str
    package: str
    sources: tuple[str, ...]
    epilogue: str = ""
    layout: str = ""
    outputs: tuple[str, ...] = ()
    operations: int | None = None
    nbytes: int | None = None

    @classmethod
    def of(cls, backend: object, info: StepInfo, sizes: Sizes | None) -> PlannedStep:
        outputs = (TensorSpec(spec.dtype, sizes.shape(spec.shape)) if sizes else spec for spec in info.outputs)
        names = info.op, info.kernel, info.package, info.sources, info.epilogue, info.layout
        costs = _amount(info.operations, sizes), _amount(info.nbytes, sizes)
        return cls(str(backend), *names, tuple(map(str, outputs)), *costs)

    @classmethod
    def on_host(cls, host: HostNode) -> PlannedStep:
        node = host.node
        if host.kernel == "onnx.reference":
            return cls(HOST, node.attributes["op"], host.kernel, "onnx", (node.label,))
        return cls(HOST, node.op, host.kernel, "opdock", (node.label,))

    @property
    def title(self) -> str:
        """The operator with what is fused to it."""
        fused = self.epilogue.split()
        if len(fused) > _LONGEST_EPILOGUE:
            fused[_LONGEST_EPILOGUE - 1 :] = [f"{len(fused) - _LONGEST_EPILOGUE + 1} more"]
        return " + ".join(fused if self.op == "Pointwise" and fused else [self.op, *fused])

    @property
    def routine(self) -> str:
        return self.kernel if self.package == "opdock" else f"{self.kernel} (from {self.package})"


@dataclass(frozen=True)
class Copy:
    """A tensor that crosses from one memory to another in each run."""

    tensor: str
    source: str
    destination: str
    nbytes: int | None


@dataclass
class Explanation:
    backends: list[str]
    precision: str
    nodes: int
    weight_bytes: int
    tuned_nodes: int
    sizes: dict[str, int] = field(default_factory=dict)
    steps: list[PlannedStep] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    constant_bytes: dict[str, int] = field(default_factory=dict)  # as each backend keeps them
    workspace_bytes: dict[str, int] = field(default_factory=dict)
    refusals: list[Refusal] = field(default_factory=list)
    unplanned_nodes: int = 0  # their shapes wait for real inputs
    launches: list[Launch] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, runner: Runner, inputs: Sequence[Any] | None = None) -> Explanation:
        """Of the plan for these inputs, or else of the newest plan. A plan that data splits is run to find its rest."""
        source, targets = runner.source, runner.targets
        explanation = cls(
            backends=[str(target.backend) for target in targets],
            precision=targets[0].options.precision,
            nodes=len(source.nodes),
            weight_bytes=sum(
                value.constant.nbytes for value in source.constants.values() if value.constant is not None
            ),
            tuned_nodes=sum(len(target.options.kernels.pins) for target in targets),
        )

        def add_and_run(plan: Plan, bound: BoundPipeline, arrays: Sequence[Any]) -> list[Any]:
            explanation._add(plan, bound)
            return plan.run(bound, arrays)

        if inputs is None:
            explanation._add_newest(runner)
        elif (first := runner.bind(inputs))[0].is_whole:
            explanation._add(*first)
        else:
            runner.run(inputs, add_and_run)
        return explanation

    def _add_newest(self, runner: Runner) -> None:
        if not runner.plans:
            self.unplanned_nodes = len(runner.source.nodes)
            return
        plan = runner.plans[0]
        sizes = plan.assumptions.sizes
        if sizes is None and all(dims.is_static(spec.shape) for spec in plan.pipeline.tensors):
            sizes = Sizes({})
        self._add(plan, plan.pipeline.bind(sizes) if sizes else None)
        if plan.rest:
            self._add_newest(plan.rest)

    def _add(self, plan: Plan, bound: BoundPipeline | None) -> None:
        pipeline, sizes = plan.pipeline, bound.sizes if bound else None
        for section in pipeline.sections:
            self.steps += (PlannedStep.of(section.backend, info, sizes) for info in section.program.steps)
            name = str(section.backend)
            self.constant_bytes[name] = self.constant_bytes.get(name, 0) + section.program.constant_bytes
        self.steps += map(PlannedStep.on_host, plan.on_host)
        self.copies += _copies(pipeline, sizes)
        self.refusals += pipeline.refusals
        if bound:
            self.launches += bound.launches
            self.sizes = self.sizes or dict(bound.sizes.symbols)
            for section, launch in zip(pipeline.sections, bound.launches, strict=True):
                name = str(section.backend)
                self.workspace_bytes[name] = max(self.workspace_bytes.get(name, 0), launch.workspace_size)

    def render(self, *, every_step: bool = False) -> str:
        """Unless there are few, steps that are alike share a line."""
        listed = every_step or len(self.steps) <= _MOST_STEPS_LISTED
        parts = [
            self._summary(),
            self._step_lines() if listed else self._group_lines(),
            self._copy_lines(),
            self._refusal_lines(every_step),
        ]
        return printable("\n\n".join("\n".join(lines) for lines in parts if lines))

    def _summary(self) -> list[str]:
        placed = grouped(self.steps, lambda step: step.backend)
        where = ", ".join(f"{len(steps):,} on {steps[0].backend}" for steps in placed) or ", ".join(self.backends)
        lines = [f"{counted(self.nodes, 'node')} in {counted(len(self.steps), 'step')}: {where}."]
        lines[0] += f' Precision is "{self.precision}".'
        if self.tuned_nodes:
            lines.append(f"Tuning chose the routine of {counted(self.tuned_nodes, 'node')}.")
        lines.append(f"The model's weights take {format_bytes(self.weight_bytes)}.")
        sizes = f" at {some((f'{name}={size}' for name, size in self.sizes.items()), 4)}" if self.sizes else ""
        for name, held in self.constant_bytes.items():
            memory = [f"{format_bytes(held)} of prepared weights"] if held else []
            if name in self.workspace_bytes:
                memory.append(f"{format_bytes(self.workspace_bytes[name])} of workspace{sizes}")
            if memory:
                lines.append(f"{name} holds {' and '.join(memory)}.")
        if self.unplanned_nodes:
            waiting = counted(self.unplanned_nodes, "node")
            lines.append(f"{waiting} cannot be planned without inputs. Give feeds, --inputs or --shape.")
        elif self.steps and not self.workspace_bytes:
            lines.append("Workspace and work depend on the inputs' sizes. To see them, give feeds or --shape.")
        return lines

    def _step_lines(self) -> list[str]:
        rows = (
            (n, step.backend, step.title, step.routine, some(step.outputs), step.layout, some(step.sources, 3))
            for n, step in enumerate(self.steps)
        )
        return columns([">step", "backend", "operator", "kernel", "output", "layout", "nodes"], rows)

    def _group_lines(self) -> list[str]:
        groups = grouped(self.steps, lambda step: (step.backend, step.title, step.routine, step.layout))
        if len(groups) > _MOST_GROUPS:
            groups = grouped(self.steps, lambda step: (step.backend, step.op, step.routine))
        groups.sort(key=lambda steps: (-sum(step.operations or 0 for step in steps), -len(steps)))
        rows = (
            (
                len(steps),
                steps[0].backend,
                steps[0].title if all(step.title == steps[0].title for step in steps) else f"{steps[0].op} + ...",
                steps[0].routine,
                some(step.layout for step in steps if step.layout),
                _total((step.operations for step in steps), format_count) if self.workspace_bytes else "",
                some(name for step in steps for name in step.sources),
            )
            for steps in groups[:_MOST_GROUPS]
        )
        lines = columns([">steps", "backend", "operator", "kernel", "layout", ">operations", "nodes"], rows)
        return lines + _left_out(groups[_MOST_GROUPS:], "step")

    def _copy_lines(self) -> list[str]:
        rows = [
            (
                len(copies),
                f"{copies[0].source} -> {copies[0].destination}",
                _total((copy.nbytes for copy in copies), format_bytes),
                some((copy.tensor for copy in copies if copy.tensor), 3),
            )
            for copies in grouped(self.copies, lambda copy: (copy.source, copy.destination))
        ]
        return columns([">copies", "between devices", ">bytes", "tensors"], rows)

    def _refusal_lines(self, everything: bool) -> list[str]:
        groups = sorted(grouped(self.refusals, lambda item: (item.backend, item.reason)), key=len, reverse=True)
        shown = len(groups) if everything else _MOST_REFUSALS
        lines = [
            f"{items[0].backend} refuses {some((item.op for item in items), 3)} because {items[0].reason}: "
            + some((name for item in items for name in item.sources), len(items) if everything else 1)
            for items in groups[:shown]
        ]
        return lines + _left_out(groups[shown:], "refusal")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: defaultdict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _left_out(groups: Sequence[Sequence[object]], noun: str) -> list[str]:
    return [f"... and {counted(sum(map(len, groups)), noun)} of other kinds (--all lists them)"] if groups else []


def _amount(size: Dim, sizes: Sizes | None) -> int | None:
    return sizes[size] if sizes else size if isinstance(size, int) else None


def _total(amounts: Iterable[int | None], spell: Callable[[float], str]) -> str:
    listed = list(amounts)
    return "" if None in listed else spell(sum(filter(None, listed)))


def _copies(pipeline: Pipeline, sizes: Sizes | None) -> Iterator[Copy]:
    """With inputs and outputs on the host. What the host supplies from sizes alone is not copied again in each run."""
    memories: defaultdict[int, list[str]] = defaultdict(lambda: [HOST])

    def fetch(indices: Iterable[int], memory: str) -> Iterator[Copy]:
        for index in indices:
            if memory not in memories[index] and index not in pipeline.supplied:
                spec = pipeline.tensors[index]
                memories[index].append(memory)
                nbytes = _amount(dims.product(spec.shape) * spec.dtype.itemsize, sizes)
                yield Copy(spec.name, memories[index][0], memory, nbytes)

    for section in pipeline.sections:
        memory = HOST if section.backend.host_memory else str(section.backend)
        yield from fetch(section.inputs, memory)
        memories |= {index: [memory] for index in section.outputs}
    yield from fetch(pipeline.outputs, HOST)
