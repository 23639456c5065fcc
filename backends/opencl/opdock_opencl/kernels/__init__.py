"""The kernels, best first. The core decomposes every other operator into these."""

from opdock_opencl.kernels.attention import Attention
from opdock_opencl.kernels.base import OpenClKernel
from opdock_opencl.kernels.indexing import Gather, ScatterRows, TopIndices
from opdock_opencl.kernels.pointwise import BitCast, Concat, Pointwise
from opdock_opencl.kernels.products import Conv, MatMul
from opdock_opencl.kernels.reductions import Reduce, Scan
from opdock_opencl.kernels.rows import Normalize, Softmax
from opdock_opencl.kernels.windows import DepthwiseConv, Pool

COPY = Pointwise()
KERNELS: list[OpenClKernel] = [
    COPY,
    MatMul(),
    DepthwiseConv(),
    Conv(),
    Pool("MaxPool", "Max"),
    Pool("SumPool", "Add"),
    Attention(),
    Softmax(),
    Normalize(),
    Reduce("ReduceSum", "Add"),
    Reduce("ReduceProd", "Mul"),
    Reduce("ReduceMax", "Max"),
    Reduce("ReduceMin", "Min"),
    Scan("CumSum", "Add"),
    Scan("CumProd", "Mul"),
    BitCast(),
    Concat(),
    Gather(),
    ScatterRows(),
    TopIndices(),
]
