"""The cpu backend's kernels. For each operator, the first that takes and suits a node runs it.

Tuned `.opdock` files choose among them by name, so a kernel that has a rival must keep its name.
"""

from opdock.plugin import Kernel
from opdock_cpu.kernels.attention import FlashAttention, ScaledAttention
from opdock_cpu.kernels.integers import DepthwiseInteger, TiledInt8, TiledInt16
from opdock_cpu.kernels.movement import Concat, Gather, Pad, Resample
from opdock_cpu.kernels.pointwise import Pointwise
from opdock_cpu.kernels.products import Tiled
from opdock_cpu.kernels.rows import Normalize, Reduce, Softmax
from opdock_cpu.kernels.scaled import ScaledInt16
from opdock_cpu.kernels.sequential import FusedCells, HeapSelection, Scan, ScatterRows
from opdock_cpu.kernels.windows import Depthwise, Pool
from opdock_cpu.kernels.winograd import ScaledWinograd, Winograd


def all_kernels() -> list[Kernel]:
    return [
        Pointwise(),
        *(kind("MatMul") for kind in (ScaledInt16, Tiled)),
        Depthwise(),
        ScaledWinograd(),
        ScaledInt16("Conv"),
        Winograd(),
        Tiled("Conv"),
        DepthwiseInteger(),
        *(kind(op) for op in ("MatMulInteger", "ConvInteger") for kind in (TiledInt8, TiledInt16)),
        ScaledAttention(),
        FlashAttention(),
        *map(Softmax, ("Softmax", "LogSoftmax")),
        Normalize(),
        *map(Reduce, ("Sum", "Prod", "Max", "Min")),
        *map(Pool, ("Sum", "Max")),
        Concat(),
        Pad(),
        Gather(),
        Resample(),
        *map(Scan, ("Sum", "Prod")),
        ScatterRows(),
        HeapSelection(),
        FusedCells(),
    ]
