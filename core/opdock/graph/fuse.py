"""Joins primitives into expressions, and hangs each on the kernel that feeds it as an epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from opdock.graph.kernel import POINTWISE, Kernel
from opdock.ir.expression import Expression, Term
from opdock.ir.graph import Graph, Node, Value

MAX_OPERANDS = 11
MAX_PRIMITIVES = 64


@dataclass(eq=False)
class Group:
    """Nodes that run as one step. Without a kernel, the anchor is a view."""

    kernel: Kernel | None
    anchor: Node | None
    members: list[Node] = field(default_factory=list)  # the primitives, consumers first
    leaves: dict[Value, None] = field(default_factory=dict)  # what they read from outside, literals aside

    @property
    def nodes(self) -> list[Node]:
        return [*([self.anchor] if self.anchor else []), *reversed(self.members)]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.nodes[-1].outputs

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.leaves if self.anchor is None or value.node is not self.anchor]

    def leaves_with(self, node: Node) -> dict[Value, None]:
        values = (*self.leaves, *(value for value in node.inputs if not _is_literal(value)))
        return dict.fromkeys(value for value in values if value.node is not node)

    def expression(self) -> Expression:
        """Its inputs are the operands and then, if there is an anchor, the anchor's result."""
        inputs = [*self.operands, *(self.anchor.outputs if self.anchor else [])]
        terms = [Term("input", value.dtype, leaf=index) for index, value in enumerate(inputs)]
        position = {value: index for index, value in enumerate(inputs)}
        for node in reversed(self.members):
            for value in node.inputs:
                if value not in position and value.constant is not None:
                    position[value] = len(terms)
                    terms.append(Term("literal", value.dtype, leaf=value.constant.flat[:1].tobytes()))
            position[node.output] = len(terms)
            terms.append(Term(node.op, node.output.dtype, tuple(position[value] for value in node.inputs)))
        return Expression(tuple(terms))


def _is_literal(value: Value) -> bool:
    return value.constant is not None and value.constant.size > 0 and not any(
        stride and size > 1 for stride, size in zip(value.constant.strides, value.constant.shape, strict=True)
    )  # fmt: skip


def _side_branches(graph: Graph, kernels: Mapping[Node, Kernel | None]) -> set[Value]:
    """Where the epilogues of two kernels meet, the earlier one ends at its narrowest value."""
    branch_of: dict[Value, tuple[int, Value]] = {}  # the serial of its anchor, and that narrowest value so far
    ends: set[Value] = set()
    for node in graph.nodes:
        kernel, result = kernels[node], node.output
        if kernel is not None and kernel.fuses:
            branch_of[result] = node.serial, result
        elif kernel is not None and kernel.op == POINTWISE:
            private = {
                v for v in node.inputs if v in branch_of and v.shape == result.shape and len(graph.readers[v]) == 1
            }
            if private:
                *earlier, (serial, narrowest) = sorted(map(branch_of.__getitem__, private), key=lambda pair: pair[0])
                ends.update(value for _, value in earlier)
                branch_of[result] = serial, min(result, narrowest, key=lambda value: value.dtype.itemsize)
    return ends


def fuse(graph: Graph, kernels: Mapping[Node, Kernel | None]) -> list[Group]:
    """Groups in running order. A value joins a group only if nothing outside it reads that value."""
    groups: list[Group] = []
    group_of: dict[Node | None, Group] = {}
    ends = _side_branches(graph, kernels)
    for node in reversed(graph.nodes):
        kernel = kernels[node]
        homes = {group_of.get(reader) for reader in graph.readers[node.output]}
        home = homes.pop() if len(homes) == 1 and node.output not in ends else None
        if home and not (node.output in home.leaves and home.outputs[0].shape == node.output.shape):
            home = None
        if kernel is not None and kernel.op == POINTWISE:
            if not home or len(home.members) == MAX_PRIMITIVES or len(home.leaves_with(node)) > MAX_OPERANDS:
                groups.append(home := Group(kernel, None))
            home.leaves = home.leaves_with(node)
            home.members.append(node)
            group_of[node] = home
        elif home and home.anchor is None and kernel is not None and kernel.fuses:
            home.kernel, home.anchor = kernel, node
        else:
            groups.append(Group(kernel, node))
    return groups[::-1]
