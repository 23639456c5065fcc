"""The table of kernels: what each takes, the formats that it likes, and the function that writes its instructions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from opdock.plugin import POINTWISE, DType, Kernel, Node, Order, Value, View, dtypes
from opdock_npu.compiler import attention, elements, folds, formulas, products, rows
from opdock_npu.compiler.assembler import Assembler
from opdock_npu.compiler.formats import Format
from opdock_npu.compiler.layer import Layer
from opdock_npu.isa import DTYPES, Function

TYPES = frozenset({*DTYPES, dtypes.BOOL})
FLOATS = frozenset({dtypes.FLOAT16, dtypes.FLOAT32})
MAX_INDICES = 1 << 14  # each is an instruction
_BYTES = frozenset({dtypes.INT8, dtypes.UINT8})


@dataclass(eq=False)
class NpuKernel(Kernel):
    op: str
    title: str
    emit: Callable[[Assembler, Layer], None]
    takes: Collection[DType] = TYPES
    format: Format | None = None  # of its first input and its output
    weights: Format | None = None  # of its second input
    objects: Callable[[Node], str | None] = lambda _: None
    fuses: bool = True

    @property
    def name(self) -> str:
        return self.title

    def refusal(self, node: Node) -> str | None:
        if node.inputs[0].dtype not in self.takes:
            return f"its {self.title} takes {' or '.join(sorted(map(str, self.takes)))}, not {node.inputs[0].dtype}"
        return self.objects(node)

    def reads(self, node: Node, index: int, view: View) -> Order | None:
        return None  # the DMA engines follow any strides

    def writes(self, node: Node, inputs: Sequence[View]) -> Order | None:
        # Attention leaves its heads interleaved as the queries' are, so that joining them costs no copy.
        return inputs[0].order if self.emit is attention.attention else None


def tensor_inputs(node: Node) -> tuple[Value, ...]:
    """The inputs that the chip holds. A Gather's indices become part of its instructions."""
    return node.inputs[:1] if node.op == "Gather" else node.inputs


def _unless_depthwise(node: Node) -> str | None:
    outputs, inputs = node.inputs[1].shape[:2]
    return None if inputs == 1 and outputs == node.attributes["group"] > 1 else "the convolution is not depthwise"


def _unless_zero_points_are_constant_in_depth(node: Node) -> str | None:
    if node.op == "ConvInteger":
        depths = (1,) * node.inputs[1].rank + node.inputs[3].shape
        varying = depths[1 - node.inputs[1].rank :]
    else:
        varying = (*node.inputs[2].shape[-1:], *node.inputs[3].shape[-2:-1])
    return None if all(size == 1 for size in varying) else "a zero point varies along the axis that is summed"


def _unless_indices_are_known(node: Node) -> str | None:
    if (indices := node.inputs[1].constant) is None:
        return "its DMA engines take only addresses that are known when compiling"
    return f"it gathers at most {MAX_INDICES:,} indices" if indices.size > MAX_INDICES else None


COPIER = NpuKernel(POINTWISE, "vector formula", elements.pointwise, objects=formulas.refusal)
_IMAGES, _MATRICES = Format.NC1HWC0, Format.FRACTAL_NZ
_ZERO_POINTS = _unless_zero_points_are_constant_in_depth

KERNELS = (
    COPIER,
    NpuKernel("Conv", "vector depthwise", folds.depthwise, FLOATS, _IMAGES, objects=_unless_depthwise),
    NpuKernel("Conv", "matrix convolution", products.convolution, FLOATS, _IMAGES, Format.FRACTAL_Z),
    NpuKernel("ConvInteger", "vector depthwise", folds.depthwise, _BYTES, _IMAGES, objects=_unless_depthwise),
    NpuKernel(
        "ConvInteger", "matrix convolution", products.convolution, _BYTES, _IMAGES, Format.FRACTAL_Z, _ZERO_POINTS
    ),
    NpuKernel("MatMul", "matrix product", products.matrix_product, FLOATS, _MATRICES, _MATRICES),
    NpuKernel("MatMulInteger", "matrix product", products.matrix_product, _BYTES, _MATRICES, _MATRICES, _ZERO_POINTS),
    NpuKernel("DotProductAttention", "matrix attention", attention.attention, FLOATS, fuses=False),
    NpuKernel("Softmax", "vector softmax", rows.softmax, FLOATS),
    NpuKernel("Normalize", "vector normalisation", rows.normalize, FLOATS),
    NpuKernel("Concat", "DMA concatenation", elements.concatenate),
    NpuKernel("Gather", "DMA gather", elements.gather, objects=_unless_indices_are_known),
    NpuKernel("Pad", "DMA padding", elements.pad),
    *(
        NpuKernel(
            op,
            "vector pool" if op.endswith("Pool") else "vector reduction",
            folds.pool if op.endswith("Pool") else folds.reduction,
            TYPES if function in (Function.MAX, Function.MIN) else FLOATS | {dtypes.INT32},
            _IMAGES if op.endswith("Pool") else None,
        )
        for op, function in folds.FUNCTIONS.items()
    ),
)
