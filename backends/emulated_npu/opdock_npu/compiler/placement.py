"""Gives each tensor of a region its type and format in device memory, and uploads the constants."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opdock.ir.operator import contents
from opdock.plugin import (
    Allocation,
    Arena,
    Array,
    BackendError,
    Dim,
    DType,
    Expression,
    Options,
    Step,
    View,
    as_bytes,
    blame,
    dims,
    dtypes,
)
from opdock_npu.compiler.formats import Format, Tensor
from opdock_npu.compiler.formulas import Formula
from opdock_npu.compiler.kernels import NpuKernel
from opdock_npu.compiler.layer import Layer
from opdock_npu.compiler.tiles import immediate
from opdock_npu.isa import DTYPES, SIZES, Space, Type
from opdock_npu.memory import DeviceBuffer
from opdock_npu.precision import LARGEST_HALF, kept_in_float32


@dataclass(frozen=True)
class Home:
    """Where a tensor lies: in one of the launch's arguments, a slot of its workspace, or a buffer of its own."""

    name: str
    dtype: DType  # as the model has it
    nbytes: Dim
    argument: int | None = None
    slot: int | None = None
    buffer: DeviceBuffer | None = None


def kernel_of(step: Step) -> NpuKernel:
    assert isinstance(step.kernel, NpuKernel)
    return step.kernel


class Placement:
    def __init__(self, steps: Sequence[Step], options: Options, allocate: Callable[[int], DeviceBuffer]) -> None:
        self._options, self._allocate = options, allocate
        self._formats = _choose_formats(steps)
        self._wide = kept_in_float32(steps, options.precision)
        self._made = {step.outputs[0].allocation: step.outputs[0] for step in steps}
        for allocation, view in self._made.items():
            kind, blocking = self._storage(view)
            shape = blocking.padded(view.shape, SIZES[kind]) if blocking else view.shape
            allocation.nbytes = dims.product(shape) * SIZES[kind]
        self.arena = Arena(step.allocations for step in steps)
        self.homes: list[Home] = []
        self._spaces: dict[Hashable, int] = {}
        self.layers = [self._layer(step) for step in steps]

    def _storage(self, view: View) -> tuple[Type, Format | None]:
        allocation, kind = view.allocation, Type.of(view.dtype)
        if kind == Type.FLOAT32 and allocation.in_arena and allocation not in self._wide:
            kind = Type.FLOAT16
        return kind, self._formats.get(allocation) if SIZES[kind] < 4 else None

    def _layer(self, step: Step) -> Layer:
        kernel, (output,) = kernel_of(step), step.outputs
        packings = dict(enumerate((kernel.format, kernel.weights))) if kernel.weights else {}
        attributes, views = dict(step.node.attributes) if step.node else {}, step.inputs
        if step.node and kernel.op == "Gather":
            attributes["indices"], views = contents(step.node.inputs[1]), views[:1]
        try:
            inputs = tuple(self._tensor(view, packings.get(index)) for index, view in enumerate(views))
        except BackendError as error:
            raise blame(error, kernel.op, step.sources) from error
        zero_points = {index: view.allocation.constant for index, view in enumerate(step.inputs) if index > 1}
        return Layer(
            kernel.op,
            attributes,
            inputs,
            tuple(map(self._tensor, step.operands)),
            Formula.of(step.epilogue or Expression.identity(output.dtype)),
            self._tensor(output),
            self._storage(output)[1],
            {
                index: immediate(numbers.flat[0], inputs[index].type)
                for index, numbers in zero_points.items()
                if kernel.op.endswith("Integer") and numbers is not None and (numbers == numbers.flat[0]).all()
            },
        )

    def _tensor(self, view: View, packing: Format | None = None) -> Tensor:
        allocation, (kind, blocking) = view.allocation, self._storage(view)
        if (constant := allocation.constant) is None:
            slot = self.arena.slot_of.get(allocation)
            name = self._made.get(allocation, view).name
            space = self._space(allocation, Home(name, view.dtype, allocation.nbytes, allocation.argument, slot))
        elif packing and dims.is_static((*view.shape, *view.strides, view.offset)) and not _repeats(view):
            kind = Type.FLOAT16 if kind == Type.FLOAT32 else kind
            key = allocation.key, view.shape, view.strides, view.offset, packing
            space = self._upload(view, key, lambda: packing.pack(_narrowed(view, constant, DTYPES[kind])))
            return packing.tensor(space, kind, view.shape)
        else:
            space = self._upload(view, allocation.key, lambda: constant)
        if blocking:
            whole = self._made[allocation]
            return blocking.tensor(space, kind, whole.shape).arranged(_axes_in(whole, view) or [], view.shape)
        return Tensor(space, kind, view.shape, view.strides, view.offset)

    def _space(self, key: Hashable, home: Home) -> int:
        if key not in self._spaces:
            self._spaces[key] = Space.MEMORY + len(self.homes)
            self.homes.append(replace(home, name=home.name or f"tensor {len(self.homes)}"))
        return self._spaces[key]

    def _upload(self, view: View, key: Hashable, make: Callable[[], Array]) -> int:
        def upload() -> DeviceBuffer:
            data = as_bytes(make())
            buffer = self._allocate(data.size)
            buffer.write(data)
            return buffer

        buffer = self._options.prepare(key, upload)
        return self._space(buffer, Home(view.name, view.dtype, buffer.nbytes, buffer=buffer))


def _repeats(view: View) -> bool:
    return any(size != 1 and stride == 0 for size, stride in zip(view.shape, view.strides, strict=True))


def _narrowed(view: View, constant: Array, dtype: DType) -> Array:
    shape, strides = [int(size) for size in view.shape], [int(stride) * constant.itemsize for stride in view.strides]
    array: Array = np.ndarray(shape, constant.dtype, as_bytes(constant), int(view.offset) * constant.itemsize, strides)
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype, copy=False)
    if array.dtype == dtypes.FLOAT32 and (lost := array[np.isinf(narrow) & np.isfinite(array)]).size:
        raise BackendError(f"float16 overflow: a constant holds {lost[0]:g}, beyond {LARGEST_HALF:,}")
    return narrow


def _axes_in(whole: View, view: View) -> list[int | None] | None:
    """The axis of `whole` that each of the view's is, if the view only transposes or broadcasts it."""
    own = {pair: axis for axis, pair in enumerate(zip(whole.shape, whole.strides, strict=True))}
    axes: list[int | None] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 1 or stride == 0:
            axes.append(None)
        elif (size, stride) in own:
            axes.append(own.pop((size, stride)))
        else:
            return None
    if (view.shape, view.strides) == (whole.shape, whole.strides):
        axes = list(range(view.rank))
    return axes if view.offset == 0 else None


def _choose_formats(steps: Sequence[Step]) -> dict[Allocation, Format]:
    """A tensor is blocked if a kernel asks so, it is not mostly padding, and no reader slices or reshapes it."""
    views: defaultdict[Allocation, list[View]] = defaultdict(list)
    wanted: dict[Allocation, Format] = {}
    for step in steps:
        for view in (*step.inputs, *step.operands, *step.outputs):
            views[view.allocation].append(view)
        for view in (*step.inputs[:1], *step.outputs) if (blocking := kernel_of(step).format) else ():
            whole = views[view.allocation][0]
            if blocking and view.allocation.in_arena and (view.shape, view.strides) == (whole.shape, whole.strides):
                wanted.setdefault(view.allocation, blocking)
    return {
        allocation: blocking
        for allocation, blocking in wanted.items()
        if _is_mostly_data(views[allocation][0], blocking)
        and all(_axes_in(views[allocation][0], view) is not None for view in views[allocation])
    }


def _is_mostly_data(view: View, blocking: Format) -> bool:
    padded = blocking.padded(view.shape, min(view.dtype.itemsize, 2))
    return 2 * dims.typical(dims.product(view.shape)) > dims.typical(dims.product(padded))
