"""Graphs of several operators, which try fusion, layouts, the order of steps and the reuse of memory."""

import random
from collections.abc import Callable, Iterator

from opdock.conformance.case import Call, Case, Data, GraphCase, Operand, between
from opdock.ir.dtypes import FLOAT16, FLOAT32, DType

RANDOM_GRAPHS = {FLOAT32: 24, FLOAT16: 12}
UNARY = ("Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Gelu", "HardSwish")
BINARY = ("Add", "Sub", "Mul", "Max", "Min")


def _weights(dtype: DType, *shape: int, depth: int) -> Data:
    return Data(dtype, shape, between(-(depth**-0.5), depth**-0.5), constant=True)


def _random_graph(seed: int, dtype: DType) -> tuple[Call, ...]:
    """Every value has one shape, so that any may feed any later node."""
    rng = random.Random(seed)

    def pick(*options: object) -> int:
        return int(rng.random() * len(options))  # `random()` alone is the same in every version of Python

    channels, side = (3, 16, 20)[seed % 3], (4, 7, 9, 17)[seed % 4]
    shape = (2, channels, side, side)
    values: list[Operand] = [Data(dtype, shape)]

    def earlier() -> Operand:
        return values[pick(*values)]

    def side_input() -> Operand:
        shapes = (shape, (channels, 1, 1), (side,), ())
        return Data(dtype, shapes[pick(*shapes)], constant=rng.random() < 0.5)

    pointwise: list[Callable[[Operand], Call]] = [
        lambda x: Call(UNARY[pick(*UNARY)], x),
        lambda x: Call(BINARY[pick(*BINARY)], x, earlier()),
        lambda x: Call(BINARY[pick(*BINARY)], side_input(), x),
        lambda x: Call("Where", Call("Less", x, side_input()), x, earlier()),
    ]
    anchors: list[Callable[[Operand], Call]] = [
        lambda x: Call("MatMul", x, _weights(dtype, side, side, depth=side)),
        lambda x: Call("Conv", x, _weights(dtype, channels, channels, 1, 1, depth=channels)),
        lambda x: Call("Conv", x, _weights(dtype, channels, channels, 3, 3, depth=9 * channels), pads=[1] * 4),
        lambda x: Call("Conv", x, _weights(dtype, channels, 1, 3, 3, depth=9), pads=[1] * 4, group=channels),
        lambda x: Call("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda x: Call("Softmax", x, axis=1 + pick(1, 2, 3)),
        lambda x: Call("Sub", x, Call("ReduceMean", x, axes=[1 + pick(1, 2, 3)])),
        lambda x: Call("Transpose", x, perm=[0, 1, 3, 2]),
    ]
    calls = []
    for kind in (anchors, pointwise, pointwise, anchors, pointwise, pointwise):
        calls.append(kind[pick(*kind)](values[-1]))
        values.append(calls[-1])
    return (calls[-1], calls[pick(*calls[:-1])]) if seed % 2 else (calls[-1],)


def _layers(dtype: DType, width: int) -> dict[str, tuple[Call, ...]]:
    """What real models repeat."""
    tokens, image = Data(dtype, (2, 9, width)), Data(dtype, (1, width, 7, 9))

    def vector() -> Data:
        return Data(dtype, (width,), constant=True)

    def linear(x: Operand) -> Call:
        return Call("Add", Call("MatMul", x, _weights(dtype, width, width, depth=width)), vector())

    def conv(x: Operand, size: int) -> Call:
        weights = _weights(dtype, width, width, size, size, depth=width * size * size)
        return Call("Conv", x, weights, vector(), pads=[size // 2] * 4)

    variance = Data(dtype, (width,), between(0.5, 2), constant=True)
    shared = linear(tokens)
    return {
        "linear-gelu": (Call("Gelu", linear(tokens)),),
        "linear-residual-norm": (Call("LayerNormalization", Call("Add", linear(tokens), tokens), vector(), vector()),),
        "linear-twice": (linear(Call("Relu", linear(tokens))),),
        "linear-read-twice": (shared, Call("Mul", Call("Sigmoid", shared), shared)),
        "conv-residual": (Call("Relu", Call("Add", conv(Call("Relu", conv(image, 1)), 3), image)),),
        "conv-batch-norm": (Call("BatchNormalization", conv(image, 3), vector(), vector(), vector(), variance),),
        "conv-pool": (Call("MaxPool", Call("Relu", conv(image, 3)), kernel_shape=[2, 2], strides=[2, 2]),),
        "conv-concat": (Call("Concat", conv(image, 1), image, conv(image, 3), axis=1),),
        "conv-classifier": (linear(Call("Flatten", Call("GlobalAveragePool", conv(image, 1)))),),
    }


def _chain(dtype: DType, length: int, operands: int) -> Call:
    """More primitives, or more operands, than one kernel takes."""
    inputs = [Data(dtype, (37,)) for _ in range(operands)]
    call = Call("Neg", inputs[0])
    for index in range(length):
        call = Call(("Add", "Max", "Sub", "Min")[index % 4], call, inputs[index % operands])
    return call


def cases() -> Iterator[Case]:
    for dtype, count in RANDOM_GRAPHS.items():
        for seed in range(count):
            yield GraphCase("fused", dtype, f"seed-{seed}", _random_graph(seed, dtype))
        for width in (5, 16, 33, 64):
            for name, outputs in _layers(dtype, width).items():
                yield GraphCase("fused", dtype, f"{name}-{width}", outputs)
        yield GraphCase("fused", dtype, "long-chain", (_chain(dtype, 70, 3),))
        yield GraphCase("fused", dtype, "many-operands", (_chain(dtype, 14, 14),))
