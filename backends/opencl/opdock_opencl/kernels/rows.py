"""Softmax and normalisation: a few passes over each row, which stays in cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from opdock.plugin import Node, Order, Step, View, dims, dtypes
from opdock_opencl.kernels.base import OpenClKernel, across_team, needs_team, node_of, results, spread
from opdock_opencl.source import Context, Dispatch, Source

_EACH_VECTOR = "for (int column = member * WIDTH, count; (count = columns - column) > 0; column += TEAM * WIDTH)"


@dataclass
class _Passes:
    """Builds the kernel pass by pass. In each, `value` is the next vector of the row."""

    name: str
    step: Step
    context: Context

    def __post_init__(self) -> None:
        x = self.step.inputs[0]
        self.source, self.dtype = Source(self.name, self.context), dtypes.widened(x.dtype)
        self.vectors, self.team = self.source.vectors(self.dtype), needs_team(self.context, x.shape[-1] // 4)
        self.source.tensor("x", x)
        self.source.sizes(columns=x.shape[-1])
        self.lines = ["const int row = task;", self.source.rows({"x": x})]
        self._loop = f"{_EACH_VECTOR} {{ const {self.vectors.name} value = {self.source.load('x', x.dtype)};"

    def let(self, variable: str, value: str) -> None:
        self.lines.append(f"const {self.vectors.name} {variable} = {value};")

    def fold(self, variable: str, primitive: str, term: str) -> None:
        """Sums go block by block, so that a long row loses little to rounding."""
        vectors = self.vectors
        neutral = f"({vectors.name})({'0' if primitive == 'Add' else '-INFINITY'})"
        self.lines += [
            f"{vectors.name} {variable} = {neutral}, {variable}_block = {neutral};",
            self._loop,
            f"{variable}_block = "
            f"{vectors.primitive(primitive, f'{variable}_block', vectors.first_lanes('count', term, neutral))};",
            "if (count <= TEAM * WIDTH || column / (TEAM * WIDTH) % 128 == 127) {",
            f"{variable} = {vectors.primitive(primitive, variable, f'{variable}_block')};",
            f"{variable}_block = {neutral}; }} }}",
            across_team(self.source, self.dtype, primitive, variable, self.team),
            vectors.across_lanes(primitive, variable),
        ]

    def finish(self, result: str) -> Dispatch:
        epilogue = self.source.epilogue(self.step.epilogue, results(self.step))
        self.lines += [
            "$locate_results",
            self._loop,
            f"const {self.vectors.name} result = {result};",
            "$store_result }",
        ]
        rows = dims.product(self.step.inputs[0].shape[:-1])
        return spread(self.source, "\n".join(self.lines), rows, self.team, **epilogue)


class _AlongRows(OpenClKernel):
    fuses = writes_anywhere = True

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        """One copy costs less than three strided passes."""
        return None if view.is_contiguous_along(-1) else tuple(range(view.rank))


class Softmax(_AlongRows):
    op = "Softmax"

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        passes = _Passes("softmax", step, context)
        passes.fold("highest", "Max", "value")
        passes.fold("total", "Add", "exp(value - highest)")
        passes.let("share", "1 / total")
        yield passes.finish("exp(value - highest) * share")


class Normalize(_AlongRows):
    op = "Normalize"

    def dispatches(self, step: Step, context: Context) -> Iterator[Dispatch]:
        passes, attributes = _Passes("normalize", step, context), node_of(step).attributes
        length = f"({passes.vectors.scalar})columns"
        if attributes["centered"]:
            passes.fold("total", "Add", "value")
        passes.let("mean", f"total / {length}" if attributes["centered"] else "0")
        passes.fold("squares", "Add", "(value - mean) * (value - mean)")
        epsilon = passes.source.literal(attributes["epsilon"], passes.dtype)
        passes.let("scale", f"1 / sqrt(squares / {length} + {epsilon})")
        yield passes.finish("(value - mean) * scale")
