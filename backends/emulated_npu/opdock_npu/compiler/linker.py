"""Joins the steps' instructions into one stream. Layers that differ only in their tensors are compiled once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opdock.plugin import Array, Error, blame
from opdock_npu.compiler.assembler import Assembler
from opdock_npu.compiler.formats import Tensor
from opdock_npu.compiler.kernels import NpuKernel
from opdock_npu.compiler.layer import Layer
from opdock_npu.compiler.tiles import immediate
from opdock_npu.isa import SIZES, SPACE, Space, check_length
from opdock_npu.profile import Profile


def assemble(
    kernels: Sequence[NpuKernel], layers: Sequence[Layer], sources: Sequence[Sequence[str]], profile: Profile
) -> Array:
    compiled: dict[tuple[NpuKernel, str], Array] = {}
    steps, length = [], 0
    for kernel, layer, names in zip(kernels, layers, sources, strict=True):
        local, spaces = _renumbered(layer)
        try:
            if (key := (kernel, repr(local))) not in compiled:
                compiled[key] = _compile(kernel, local, profile)
            check_length(length := length + len(compiled[key]))
        except Error as error:
            raise blame(error, kernel.op, names) from error
        steps.append(code := compiled[key].copy())
        code["operands"][..., SPACE] = np.array(spaces)[code["operands"][..., SPACE]]
    return np.concatenate(steps)


def _renumbered(layer: Layer) -> tuple[Layer, list[int]]:
    """The layer with its tensors numbered from zero, and the space that each new number stands for."""
    spaces = list(range(Space.MEMORY))

    def local(tensor: Tensor) -> Tensor:
        if tensor.space not in spaces:
            spaces.append(tensor.space)
        return tensor._replace(space=spaces.index(tensor.space))

    inputs, operands = (tuple(map(local, tensors)) for tensors in (layer.inputs, layer.operands))
    return replace(layer, inputs=inputs, operands=operands, output=local(layer.output)), spaces


def _compile(kernel: NpuKernel, layer: Layer, profile: Profile) -> Array:
    assembler, output = Assembler(profile), layer.output
    for box in layer.format.padding(output.shape, SIZES[output.type]) if layer.format else ():
        assembler.cores[-1].write(output, box, immediate(0, output.type))
    kernel.emit(assembler, layer)
    return assembler.finish()
