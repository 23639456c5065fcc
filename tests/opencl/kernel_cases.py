"""A small case for every kernel, with ragged edges. As a script, it runs them on buffers that have no byte to spare."""

from functools import partialmethod

from opdock.conformance import harness
from opdock.conformance.case import Call, Data, between, case
from opdock.conformance.cases.layouts import backward, transposed
from opdock.conformance.check import Subject, check_graph
from opdock.ir.dtypes import FLOAT16, FLOAT32, INT64
from opdock_opencl.device import Device


def fed(*shape, dtype=FLOAT32):
    return Data(dtype, shape)


def weights(*shape):
    return Data(FLOAT32, shape, constant=True)


def indices(size, *shape):
    return Data(INT64, shape, between(-size, size - 1))


CALLS = {
    "pointwise": Call("Max", Call("Mul", backward(fed(3, 19)), fed(3, 1)), fed(19)),
    "halves": Call("Add", fed(21, dtype=FLOAT16), fed(21, dtype=FLOAT16)),
    "transpose": Call("Transpose", fed(67, 17)),
    "concat": Call("Concat", Call("Relu", fed(3, 5)), fed(3, 18), axis=1),
    "matmul": Call("Add", Call("MatMul", fed(7, 19), weights(19, 21)), weights(21)),
    "matmul-packing": Call("MatMul", fed(2, 3, 5), transposed(fed(2, 5, 7))),
    "conv": Call("Conv", fed(1, 4, 3, 3), weights(6, 2, 2, 1), group=2, pads=[1, 0, 0, 1]),
    "depthwise": Call("Conv", fed(1, 5, 3, 5), weights(5, 1, 3, 3), group=5, pads=[1] * 4, strides=[1, 2]),
    "pool": Call("MaxPool", fed(1, 19, 7), kernel_shape=[3], pads=[2, 1], dilations=[2]),
    "attention": Call("DotProductAttention", fed(5, 3), fed(66, 3), fed(66, 5), fed(5, 66), scale=0.5),
    "softmax": Call("Softmax", fed(2, 301)),
    "softmax-short": Call("Softmax", fed(3, 7)),
    "normalize": Call("LayerNormalization", fed(2, 263), weights(263)),
    "reduce-rows": Call("ReduceSum", fed(2, 301), axes=[1]),
    "reduce-columns": Call("ReduceMax", fed(70, 5), axes=[0]),
    "reduce-short": Call("ReduceMin", fed(3, 2, 5), axes=[0, 2]),
    "scan": Call("CumSum", fed(5, 19), axis=0),
    "gather-rows": Call("Gather", fed(5, 19), indices(5, 3)),
    "gather-elements": Call("Gather", fed(2, 5), indices(5, 9), axis=1),
    "scatter": Call("ScatterND", fed(4, 19), indices(4, 9, 1), fed(9, 19), reduction="add"),
    "top": Call("TopK", fed(2, 71), K=5, output_count=2),
}


def check(call, name, precision="exact"):
    check_graph(Subject.of("opencl", precision), case(call, FLOAT32, name))


if __name__ == "__main__":
    harness.GUARD = 0
    Device.allocate = partialmethod(Device.allocate, pooled=False)
    print(Subject.of("opencl").open().backend.device.name)
    for name, call in CALLS.items():
        check(call, name)
    check(CALLS["matmul"], "float16-weights", "fast")
