"""Times each operator family on cpu, small and large, beside NumPy and a one-node ONNX Runtime session.

    python benchmarks/operators.py [--size small|large] [--rounds N] [NAME ...]

Every contender allocates its result. Weights are inputs to all three, except in the cases called "prepared", where they
are constants of a plan and initializers of the session.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx

import opdock
from opdock import ops
from timing import interleave, relative_error, speedup

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

RNG = np.random.default_rng(0)
Contenders = dict[str, Callable[[], Any]]


def floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def octets(*shape: int, dtype: type = np.uint8) -> np.ndarray:
    return RNG.integers(0, 128, shape).astype(dtype)


def session(nodes: list[onnx.NodeProto], feeds: dict[str, Any], constants: dict[str, Any]) -> Callable[[], Any]:
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()
    ]
    initializers = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "case", inputs, [onnx.ValueInfoProto(name="y")], initializers)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, feeds)


@dataclass
class Case:
    """Arrays among the inputs are fed, unless `prepared` lists their positions. All else is a constant."""

    name: str
    op: str | None  # None if ONNX lacks it
    ours: Callable[..., Any] | None  # None to plan it
    inputs: tuple[Any, ...]
    numpy: Callable[..., Any] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    prepared: tuple[int, ...] = ()

    def contenders(self) -> Contenders:
        fed = [n for n, x in enumerate(self.inputs) if isinstance(x, np.ndarray) and n not in self.prepared]
        operands = [opdock.tensor(x) if n in fed else x for n, x in enumerate(self.inputs)]
        constants = {n: x for n, x in enumerate(self.inputs) if n not in fed and x is not None}
        found = {
            "opdock": partial(self.ours, *operands, **self.attributes) if self.ours else self.planned(fed, constants)
        }
        if self.numpy:
            found["NumPy"] = partial(self.numpy, *self.inputs)
        if self.op:
            reads = [f"x{n}" * (x is not None) for n, x in enumerate(self.inputs)]
            typed = {k: onnx.helper.np_dtype_to_tensor_dtype(v) if k == "to" else v for k, v in self.attributes.items()}
            node = onnx.helper.make_node(self.op, reads, ["y"], **typed)
            named = {f"x{n}": np.float32(x) if np.asarray(x).dtype == float else x for n, x in constants.items()}
            found["ORT"] = session([node], {f"x{n}": self.inputs[n] for n in fed}, named)
        return found

    def planned(self, fed: list[int], constants: dict[int, Any]) -> Callable[[], Any]:
        tensors = {n: opdock.tensor(self.inputs[n]) for n in fed}
        executor = opdock.plan(self.op, *tensors.values(), attributes=self.attributes, constants=constants, outputs=1)
        result = opdock.empty(executor.outputs[0])
        pack = opdock.Pack(tensors, {executor.outputs[0].name: result})
        return lambda: (executor.run(pack), result)[1]


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def pointwise_cases(rows: int, columns: int) -> Iterator[Case]:
    x, y, row = floats(rows, columns), floats(rows, columns), floats(columns)
    positive, pairs = abs(x) + 0.5, (rows, columns // 2, 2)
    yield Case("abs", "Abs", ops.abs, (x,), np.abs)
    yield Case("exp", "Exp", ops.exp, (x,), np.exp)
    yield Case("log", "Log", ops.log, (positive,), np.log)
    yield Case("sin", "Sin", ops.sin, (x,), np.sin)
    yield Case("sqrt", "Sqrt", ops.sqrt, (positive,), np.sqrt)
    yield Case("add", "Add", ops.add, (x, y), np.add)
    yield Case("add, broadcast", "Add", ops.add, (x, row), np.add)
    yield Case("div", "Div", ops.div, (x, positive), np.divide)
    yield Case("pow", "Pow", ops.pow, (positive, y), np.power)
    shorts = octets(rows, columns, dtype=np.int16) * 3
    saturated = lambda a, b: (a.astype(np.int32) * b).clip(-32768, 32767).astype(np.int16)  # noqa: E731
    yield Case("mul, saturating", None, partial(ops.mul, saturate=True), (shorts, shorts), saturated)
    product = lambda a, b: (a.view(np.complex64) * b.view(np.complex64)).view(np.float32)  # noqa: E731
    yield Case("complex_mul", None, ops.complex_mul, (x.reshape(pairs), y.reshape(pairs)), product)
    yield Case("add_mul_add", None, ops.add_mul_add, (x, y, row, row), lambda a, b, c, d: (a + b) * c + d)
    yield Case("less", "Less", ops.less, (x, y), np.less)
    yield Case("and", "And", ops.and_, (x > 0, y > 0), np.logical_and)
    yield Case("relu", "Relu", ops.relu, (x,), lambda x: np.maximum(x, 0))
    yield Case("sigmoid", "Sigmoid", ops.sigmoid, (x,), lambda x: 1 / (1 + np.exp(-x)))
    yield Case("tanh", "Tanh", ops.tanh, (x,), np.tanh)
    yield Case("softplus", "Softplus", ops.softplus, (x,), lambda x: np.logaddexp(x, 0))
    yield Case("gelu", "Gelu", ops.gelu, (x,))
    yield Case("softmax", "Softmax", ops.softmax, (x,), softmax)
    yield Case("log_softmax", "LogSoftmax", ops.log_softmax, (x,))
    yield Case("cast", "Cast", ops.cast, (x,), lambda x: x.astype(np.float16), {"to": np.dtype(np.float16)})
    scale, zero = np.float32(0.05), np.uint8(120)
    yield Case("quantize_linear", "QuantizeLinear", ops.quantize_linear, (x, scale, zero))
    yield Case("dequantize_linear", "DequantizeLinear", ops.dequantize_linear, (octets(rows, columns), scale, zero))


def movement_cases(rows: int, columns: int) -> Iterator[Case]:
    x, y = floats(rows, columns), floats(rows, columns)
    join = lambda *parts, axis: ops.concat(parts, axis)  # noqa: E731
    yield Case("concat", "Concat", join, (x, y), lambda *parts: np.concatenate(parts, 1), {"axis": 1})
    yield Case("slice", "Slice", ops.slice, (x, (1,), (columns,), (1,), (2,)), lambda x, *_: x[:, 1::2].copy())
    yield Case("transpose", "Transpose", ops.transpose, (x,), lambda x: x.T.copy())
    yield Case("copy", "Identity", ops.copy, (x,), np.copy)
    yield Case("fill", None, ops.fill, (x.shape, 1.5), partial(np.full, dtype=np.float32))


def layer_cases(side: int, channels: int, pixels: int) -> Iterator[Case]:
    a, b, image = floats(side, side), floats(side, side), floats(1, channels, pixels, pixels)
    volume, same = floats(1, channels // 2, *[pixels // 2] * 3), {"pads": (1,) * 4}
    weights, scale, zero = floats(channels, channels, 3, 3), np.float32(0.05), np.uint8(60)
    left, right = octets(side, side), octets(side, side, dtype=np.int8)
    quantized = (scale, np.int8(0), np.float32(side / 4), zero)
    lstm = floats(pixels, 8, 2 * channels), *(floats(1, 8 * channels, 2 * channels) / channels for _ in range(2))
    weighted = [
        Case("matmul", "MatMul", ops.matmul, (a, b), np.matmul, prepared=(1,)),
        Case("gemm", "Gemm", ops.gemm, (a, b, floats(side)), lambda a, b, c: a @ b + c, prepared=(1, 2)),
        Case("matmul_integer", "MatMulInteger", ops.matmul_integer, (left, right, zero), prepared=(1,)),
        Case(
            "qlinear_matmul", "QLinearMatMul", ops.qlinear_matmul, (left, scale, zero, right, *quantized), prepared=(3,)
        ),
        Case("conv 1-D", "Conv", ops.conv, (image.reshape(1, channels, -1), weights[..., 0].copy()), prepared=(1,)),
        Case("conv 2-D", "Conv", ops.conv, (image, weights), None, same, (1,)),
        Case("conv 3-D", "Conv", ops.conv, (volume, floats(*[channels // 2] * 2, 3, 3, 3)), prepared=(1,)),
        Case(
            "conv, depthwise", "Conv", ops.conv, (image, weights[:, :1].copy()), None, {"group": channels, **same}, (1,)
        ),
        Case(
            "qlinear_conv",
            "QLinearConv",
            ops.qlinear_conv,
            (octets(*image.shape), scale, zero, octets(*weights.shape, dtype=np.int8), *quantized),
            attributes=same,
            prepared=(3,),
        ),
        Case("conv_transpose", "ConvTranspose", ops.conv_transpose, (image, weights), None, {"strides": (2, 2)}, (1,)),
        Case("lstm", "LSTM", ops.lstm, lstm, None, {"hidden_size": 2 * channels}, (1, 2)),
    ]
    for case in weighted:
        yield Case(**vars(case) | {"prepared": ()})
        yield Case(**vars(case) | {"name": f"{case.name}, prepared", "ours": None})
    window, halving = {"kernel_shape": (3, 3), "strides": (2, 2), **same}, {"kernel_shape": (2, 2), "strides": (2, 2)}
    yield Case("max_pool", "MaxPool", ops.max_pool, (image,), None, window)
    yield Case("max_pool 3-D", "MaxPool", ops.max_pool, (volume,), None, {"kernel_shape": (2, 2, 2)})
    yield Case("average_pool", "AveragePool", ops.average_pool, (image,), None, window)
    yield Case("lp_pool", "LpPool", ops.lp_pool, (image,), None, window)
    pooled = tuple(result.numpy() for result in ops.max_pool(image, return_indices=True, **halving))
    yield Case("max_unpool", "MaxUnpool", ops.max_unpool, pooled, None, halving)
    for mode in ("nearest", "linear"):
        resize = lambda x, _, scales, mode: ops.resize(x, scales=scales, mode=mode)  # noqa: E731
        yield Case(f"resize, {mode}", "Resize", resize, (image, None, (1.0, 1.0, 2.0, 2.0)), None, {"mode": mode})


def rerun(rows: int, columns: int) -> Contenders:
    x, result = floats(rows, columns), opdock.empty((rows, columns))
    operand = opdock.tensor(x)
    bound = opdock.plan("Add", x, x).bind(opdock.Pack({"A": operand, "B": operand}, {"C": result}))
    peers = Case("", "Add", ops.add, (x, x), partial(np.add, out=np.empty_like(x))).contenders()
    return peers | {"opdock": lambda: bound.run() or result}


def chain(rows: int, columns: int) -> Contenders:
    """Five pointwise operators, captured."""
    arrays = {name: floats(rows, columns) for name in "ab"}
    a, b = map(opdock.tensor, arrays.values())
    with opdock.Stream().capture() as captured:
        result = ops.abs(ops.max((a + b) * a, b) - a)
    steps = [("Add", "ab", "c"), ("Mul", "ca", "d"), ("Max", "db", "e"), ("Sub", "ea", "f"), ("Abs", "f", "y")]
    return {
        "opdock": lambda: captured.replay() or result,
        "NumPy": partial(lambda a, b: np.abs(np.maximum((a + b) * a, b) - a), **arrays),
        "ORT": session([onnx.helper.make_node(op, list(reads), [name]) for op, reads, name in steps], arrays, {}),
    }


def cases(size: str) -> Iterator[tuple[str, Callable[[], Contenders]]]:
    matrix, layers = ((4, 16), (16, 8, 8)) if size == "small" else ((2048, 1024), (768, 64, 56))
    for case in (*pointwise_cases(*matrix), *movement_cases(*matrix), *layer_cases(*layers)):
        yield case.name, case.contenders
    yield "add, bound executor", partial(rerun, *matrix)
    yield "chain of five, captured", partial(chain, *matrix)


def first_array(result: Any) -> np.ndarray:
    return np.asarray(result[0] if isinstance(result, list | tuple) else result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the cases whose names start with one of these")
    parser.add_argument("--size", choices=["small", "large"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print("| Case | Size | opdock, µs | NumPy | ONNX Runtime | Speed over the faster | Error |\n" + "|---" * 7 + "|")
    for size in [arguments.size] if arguments.size else ["small", "large"]:
        for name, make in cases(size):
            if not name.startswith(tuple(arguments.names) or ""):
                continue
            contenders = make()
            error = relative_error(*(first_array(contenders[who]()) for who in ("opdock", [*contenders][-1])))
            times = interleave(contenders, arguments.rounds, seconds=0.02 if size == "small" else 0.1)
            cells = [f"{np.median(times[who]) * 1e6:.1f}" if who in times else "" for who in ("opdock", "NumPy", "ORT")]
            ratio = speedup(times.pop("opdock"), *times.values())
            print(f"| {name} | {size} | {' | '.join(cells)} | {ratio} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
