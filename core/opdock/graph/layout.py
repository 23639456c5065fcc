"""Gives every value its strides. Views cost nothing, unless a kernel cannot read them and a copy is inserted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from opdock.graph.fuse import Group, fuse
from opdock.graph.kernel import POINTWISE, Kernel
from opdock.graph.memory import Allocation, Order, View, dense_strides
from opdock.ir import dims
from opdock.ir.dims import Shape
from opdock.ir.expression import Expression
from opdock.ir.graph import Graph, Node, Value


@dataclass(frozen=True)
class Step:
    """One launch of a kernel. A pointwise step or a copy has no node and no inputs, only its epilogue.

    The epilogue reads `operands`, which are broadcast to the output's shape, and after them the node's result.
    """

    kernel: Kernel
    node: Node | None
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    epilogue: Expression | None = None
    operands: tuple[View, ...] = ()
    sources: tuple[str, ...] = ()

    @property
    def allocations(self) -> Iterator[Allocation]:
        return (view.allocation for view in (*self.inputs, *self.operands, *self.outputs))


def schedule(graph: Graph, kernels: Mapping[Node, Kernel | None], copier: Kernel) -> list[Step]:
    """Fuses and lays out a region. Views have the kernel None, and `copier` runs the identity expression."""
    layout = _Layout(graph, kernels, copier)
    for group in fuse(graph, kernels):
        layout.place(group)
    for index, value in enumerate(graph.outputs, len(graph.inputs)):
        layout.deliver(value, index)
    return layout.steps


class _Layout:
    def __init__(self, graph: Graph, kernels: Mapping[Node, Kernel | None], copier: Kernel) -> None:
        self.graph, self.kernels, self.copier = graph, kernels, copier
        self.reserved: dict[Value, View] = {}  # outputs of a Concat or Pad, for their inputs to be written into
        self.steps: list[Step] = []
        self.copies: dict[tuple[Value, Order], View] = {}
        self.views = {value: View.allocate(value.dtype, value.shape, name=value.name) for value in graph.inputs}
        for index, view in enumerate(self.views.values()):
            view.allocation.argument = index

    def view(self, value: Value) -> View:
        if value not in self.views:
            self.views[value] = _constant_view(value, tuple(range(value.rank)), compact=True)
        return self.views[value]

    def place(self, group: Group) -> None:
        node, kernel = group.anchor, group.kernel
        if kernel is None:
            assert node is not None
            self.views[node.output] = replace(self._viewed(node), name=node.output.name)
            return
        result, inputs = group.outputs[0], []
        if node is None:
            order = self._pointwise_order(group)
        else:
            for index, value in enumerate(node.inputs):
                wanted = kernel.reads(node, index, self.view(value))
                inputs.append(self.view(value) if wanted is None else self.copy(value, wanted))
            if kernel.corners(node):
                order = self._joined_order(result, max(inputs, key=_typical_room).order)
            else:
                order = kernel.writes(node, inputs)
        outputs = [self._home(result, order, kernel)]
        outputs += [View.allocate(value.dtype, value.shape, name=value.name) for value in group.outputs[1:]]
        operands = tuple(self._operand(value, outputs[0]) for value in group.operands)
        epilogue = group.expression() if node is None or kernel.fuses else None
        sources = tuple(dict.fromkeys(name for member in group.nodes for name in member.sources))
        self.steps.append(Step(kernel, node, tuple(inputs), tuple(outputs), epilogue, operands, sources))
        self.views.update(zip(group.outputs, outputs, strict=True))

    def _viewed(self, node: Node) -> View:
        x, shape = node.inputs[0], node.output.shape
        source = self.view(x)
        if node.op == "Reshape":
            if view := source.reshaped(shape):
                return view
            order = None if None in self.graph.readers[node.output] else _repeating_order(source, shape)
            if order and (view := self.copy(x, order).reshaped(shape)):
                return view
            return replace(self.copy(x, tuple(range(x.rank))), shape=shape, strides=dense_strides(shape))
        strides = tuple(0 if step == 0 else source.strides[axis] * step for axis, step in node.attributes["walks"])
        return replace(source.part(node.attributes["starts"], shape), strides=strides)

    def _read_by(self, value: Value) -> Iterator[tuple[Node, int, Kernel]]:
        for reader in self.graph.readers[value]:
            if reader and (kernel := self.kernels[reader]) and kernel.op != POINTWISE:
                yield reader, reader.inputs.index(value), kernel

    def _home(self, value: Value, order: Order | None, writer: Kernel) -> View:
        """Where a result goes: straight into the tensor that would otherwise copy it, if that is no slower."""
        if value in self.reserved:
            return self.reserved[value]
        own = View.allocate(value.dtype, value.shape, order, value.name)
        if not writer.writes_anywhere or None in self.graph.readers[value]:
            return own
        innermost = [axis for axis in own.order if value.shape[axis] != 1][-1:]
        for reader, index, kernel in self._read_by(value):
            if corners := kernel.corners(reader):
                whole = self._home(reader.output, self._joined_order(reader.output, own.order), kernel)
                if all(whole.strides[axis] == 1 for axis in innermost):
                    self.reserved[reader.output] = whole
                    return replace(whole.part(corners[index], value.shape), name=value.name)
        return own

    def _joined_order(self, value: Value, proposed: Order) -> Order | None:
        """A copy can have any order, so it takes the one that spares its reader another."""
        if None in self.graph.readers[value]:
            return None
        view = View.allocate(value.dtype, value.shape, proposed)
        wanted = (kernel.reads(reader, index, view) for reader, index, kernel in self._read_by(value))
        return next(filter(None, wanted), proposed)

    def _pointwise_order(self, group: Group) -> Order | None:
        """That of the first operand as large as the result, so that neither is walked against its grain."""
        result = group.outputs[0]
        if None in self.graph.readers[result]:
            return None
        whole = (value for value in group.operands if value.shape == result.shape and value.constant is None)
        return next((self.view(value).order for value in whole), None)

    def _operand(self, value: Value, output: View) -> View:
        view = self.view(value)
        if value.constant is not None:
            added = output.rank - value.rank
            view = _constant_view(value, tuple(axis - added for axis in output.order if axis >= added), compact=True)
        return view.broadcast(output.shape)

    def copy(self, value: Value, order: Order) -> View:
        if (value, order) not in self.copies:
            if value.constant is not None:
                self.copies[value, order] = _constant_view(value, order, compact=False)
            else:
                self.copies[value, order] = self._copy_into(View.allocate(value.dtype, value.shape, order), value)
        return self.copies[value, order]

    def _copy_into(self, target: View, value: Value) -> View:
        target, sources = replace(target, name=value.name), value.node.sources if value.node else ()
        identity = Expression.identity(value.dtype)
        self.steps.append(Step(self.copier, None, (), (target,), identity, (self.view(value),), sources))
        return target

    def deliver(self, value: Value, argument: int) -> None:
        """Has the value written straight into the caller's buffer if it fills its allocation, and copies it if not."""
        view = self.view(value)
        fills = view.allocation.nbytes == dims.product(view.shape) * view.dtype.itemsize
        if not (view.allocation.in_arena and fills and view.is_dense()):
            view = self._copy_into(View.allocate(value.dtype, value.shape), value)
        view.allocation.argument = argument


def _typical_room(view: View) -> int:
    return dims.typical(dims.product(size for size, step in zip(view.shape, view.strides, strict=True) if step != 0))


def _repeating_order(source: View, shape: Shape) -> Order | None:
    """For a Reshape that merges broadcast axes into their neighbours, as an enlargement does: the source's order."""
    long_axes = [axis for axis, size in enumerate(source.shape) if size != 1]
    groups: dict[int, list[int]] = {}
    for axis in long_axes:
        if source.strides[axis] != 0:
            groups[axis] = []
        if groups:
            groups[max(groups)].append(axis)
    merged = [dims.product(source.shape[axis] for axis in group) for group in groups.values()]
    if len(groups) == len(long_axes) or merged != [size for size in shape if size != 1]:
        return None
    units = (axis for axis in range(source.rank) if axis not in long_axes)
    return (*units, *(axis for leader in source.order for axis in groups.get(leader, ())))


def _constant_view(value: Value, order: Order, *, compact: bool) -> View:
    """A compact constant stores each broadcast axis once."""
    array = value.constant
    assert array is not None
    if compact:
        array = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    order = tuple(sorted(order, key=lambda axis: array.shape[axis] != 1))
    allocation = Allocation(array.nbytes, constant=array.transpose(order), key=(value.key, order, array.shape))
    return View(allocation, value.dtype, array.shape, dense_strides(array.shape, order), 0, value.name).broadcast(
        value.shape
    )
