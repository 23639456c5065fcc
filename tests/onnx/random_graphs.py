"""Seeded random graphs. ONNX Runtime evaluates each node as it is added, on inputs of several sizes."""

import random
from dataclasses import dataclass

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as states

from .nets import F32, Net, code, ints, session

SAMPLES = 3
_INVALID = (states.Fail, states.InvalidArgument, states.InvalidGraph, states.NotImplemented, states.RuntimeException)


class Unsuitable(Exception):  # noqa: N818 - control flow
    """This step does not fit the values at hand, so another is drawn."""


@dataclass
class Term:
    """`exact` values have had no rounding, so that comparing or truncating them gives one right answer."""

    name: str
    samples: list
    exact: bool

    @property
    def dtype(self):
        return self.samples[0].dtype

    @property
    def rank(self):
        return self.samples[0].ndim

    @property
    def shape(self):
        """None for a size that varies."""
        columns = zip(*(sample.shape for sample in self.samples), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in columns]


class RandomGraph:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.net = Net(self.pick(13, 17, 19, 21))
        self.terms, self.feeds = [], [{} for _ in range(SAMPLES)]
        sizes = {name: self.random.sample([1, 2, 3, 5, 8, 17], SAMPLES) for name in "nm"}
        shape = [self.pick(1, 2, 3, 4, 6, 7, 9, 16, 19, *"nm") for _ in range(self.pick(1, 2, 3, 3, 4, 4, 4))]
        for _ in range(self.pick(1, 2)):
            self.add_input(shape, sizes)
            shape = [self.pick(size, size, 1) for size in shape]
        inputs = len(self.terms)
        while len(self.terms) < inputs + self.pick(4, 8, 14):
            try:
                self.pick(*STEPS)(self, self.term())
            except Unsuitable:
                continue
        read = {name for node in self.net.nodes for name in node.input}
        self.outputs = [term for term in self.terms if term.name not in read or self.random.random() < 0.1]
        self.model = self.net.model(*((term.name, term.dtype) for term in self.outputs))

    def add_input(self, shape, sizes):
        name = self.net.formal(F32, shape)
        samples = [self.weights(*(sizes[size][n] if size in sizes else size for size in shape)) for n in range(SAMPLES)]
        for feeds, sample in zip(self.feeds, samples, strict=True):
            feeds[name] = sample
        self.terms.append(Term(name, samples, exact=True))

    def pick(self, *choices):
        return self.random.choice(choices)

    def weights(self, *shape, dtype=F32):
        need(None not in shape)
        return np.asarray(self.rng.integers(-8, 9, shape) / (4 if dtype == F32 else 1)).astype(dtype)

    def term(self, like=None):
        """Mostly the newest, so that chains grow long enough to fuse."""
        fitting = [term for term in self.terms if like is None or term.dtype == like.dtype]
        return fitting[-1] if like is None and self.random.random() < 0.6 else self.pick(*fitting)

    def partner(self, x):
        """Another term, or a constant that broadcasts with it."""
        shape = [self.pick(size or 1, 1) for size in x.shape][self.random.randint(0, x.rank) :]
        return self.pick(self.term(like=x), self.weights(*shape, dtype=x.dtype))

    def axis(self, x):
        need(x.rank)
        return self.random.randrange(-x.rank, x.rank)

    def add(self, op, *inputs, exact=False, outputs=1, **attributes):
        """`exact` says that the operator does not round."""
        terms = [item for item in inputs if isinstance(item, Term)]
        names = [item.name if isinstance(item, Term) else item for item in inputs]
        alone = Net(self.net.opset)
        for term in {term.name: term for term in terms}.values():
            alone.formal(term.dtype, name=term.name)
        made = alone.node(op, *names, outputs=outputs, **attributes)
        made = [made] if outputs == 1 else made
        try:
            oracle = session(alone.model(*made))
            rows = [oracle.run(None, {term.name: term.samples[n] for term in terms}) for n in range(SAMPLES)]
        except _INVALID:
            raise Unsuitable from None
        arrays = [array for row in rows for array in row]
        need(all(0 < array.size < 40_000 and array.ndim < 7 for array in arrays))
        need(all(array.dtype != F32 or np.abs(array).max() < 64 for array in arrays))
        need(all(len({array.ndim for array in column}) == 1 for column in zip(*rows, strict=True)))
        exact = exact and all(term.exact for term in terms) and not any((array * 256.0 % 1).any() for array in arrays)
        self.net.nodes += alone.nodes
        self.net.initializers += alone.initializers
        self.terms += [Term(name, list(column), exact) for name, *column in zip(made, *rows, strict=True)]
        return self.terms[-1]


def need(condition):
    if not condition:
        raise Unsuitable


STEPS = []


def step(weight=1):
    return lambda function: STEPS.extend([function] * weight)


@step(2)
def _smooth(g, x):
    g.add(g.pick("Sigmoid", "Tanh", "Erf", "Softplus", "HardSwish", "HardSigmoid", "Elu", "LeakyRelu", "Sin", "Exp"), x)


@step(2)
def _piecewise(g, x):
    op = g.pick("Relu", "Neg", "Abs", "Identity", "Clip")
    g.add(op, x, *([x.dtype.type(0), x.dtype.type(2)] if op == "Clip" else []), exact=True)


@step(5)
def _binary(g, x):
    g.add(g.pick("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"), *g.random.sample([x, g.partner(x)], 2), exact=True)


@step()
def _quotient(g, x):
    need(x.dtype == F32 or x.dtype.kind == "i")
    op = "Div" if x.dtype == F32 else g.pick("Div", "Mod")
    g.add(op, x, x.dtype.type(g.pick(-3, 2, 7)), exact=x.dtype != F32)


@step(2)
def _discontinuous(g, x):
    other = g.partner(x)
    need(x.exact and getattr(other, "exact", True))
    match g.pick("round", "compare", "cast", "arg"):
        case "round":
            g.add(g.pick("Floor", "Ceil", "Round", "Sign"), x, exact=True)
        case "compare":
            condition = g.add(g.pick("Less", "Greater", "Equal", "LessOrEqual"), x, other, exact=True)
            y = g.term()
            g.add("Where", condition, y, g.partner(y), exact=True)
        case "cast":
            g.add("Cast", x, to=code(g.pick(F32, F32, np.int32, np.int64, bool)), exact=True)
        case "arg":
            g.add(g.pick("ArgMax", "ArgMin"), x, axis=g.axis(x), select_last_index=g.pick(0, 1), exact=True)


@step()
def _quantized(g, x):
    need(x.exact and x.dtype == F32)
    scale, zero = F32(g.pick(0.5, 0.125, 1 / 64)), g.pick(np.uint8(128), np.uint8(3), np.int8(-5))
    x = g.add("DequantizeLinear", g.add("QuantizeLinear", x, scale, zero, exact=True), scale, zero, exact=True)
    need(x.rank)
    stored = g.weights(x.shape[-1], g.pick(1, 5, 33), dtype=np.int8)
    g.add("MatMul", x, g.add("DequantizeLinear", stored, F32(1 / 16), np.int8(g.pick(0, 2))))


@step(3)
def _product(g, x):
    need(x.rank and x.dtype == F32)
    width = g.pick(1, 3, 8, 17, 70)
    match g.pick("weights", "left", "self", "gemm"):
        case "weights":
            g.add("MatMul", x, g.weights(x.shape[-1], width) / 4, exact=True)
        case "left":
            g.add("MatMul", g.weights(width, x.shape[max(x.rank - 2, 0)]) / 4, x, exact=True)
        case "self":
            g.add("MatMul", x, _swapped(g, g.term(like=x)), exact=True)
        case "gemm":
            need(x.rank == 2)
            g.add(
                "Gemm", x, g.weights(width, x.shape[1]), g.weights(width), transB=1, alpha=0.25, beta=g.pick(1.0, 0.5)
            )


def _swapped(g, x):
    need(x.rank > 1)
    return g.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2], exact=True)


def _window(g, x):
    need(x.rank in (3, 4) and x.dtype == F32)
    kernel = [g.pick(1, 2, 3, 3) for _ in range(x.rank - 2)]
    pads = [g.random.randrange(size) for size in kernel * 2]
    for sample in x.samples:
        need(all(size + pads[n] + pads[n + len(kernel)] >= kernel[n] for n, size in enumerate(sample.shape[2:])))
    return {"kernel_shape": kernel, "pads": pads, "strides": [g.pick(1, 1, 2) for _ in kernel]}


@step(4)
def _convolution(g, x):
    window, channels = _window(g, x), x.shape[1]
    need(channels)
    group = g.pick(1, 1, *(n for n in (2, 3, channels) if channels % n == 0))
    each, kernel = g.pick(1, 2, 5, 17) if group < 4 else 1, window["kernel_shape"]
    bias = g.pick(None, g.weights(group * each))
    if g.pick(0, 0, 0, 1):
        g.add("ConvTranspose", x, g.weights(channels, each, *kernel) / 4, bias, group=group, **window)
    else:
        weights = g.weights(group * each, channels // group, *kernel) / 4
        g.add(
            "Conv", x, weights, bias, group=group, dilations=[g.pick(1, 1, 1, 2) for _ in kernel], exact=True, **window
        )


@step(2)
def _pool(g, x):
    window = _window(g, x)
    match g.pick("max", "average", "global"):
        case "max":
            g.add("MaxPool", x, ceil_mode=g.pick(0, 1), exact=True, **window)
        case "average":
            g.add("AveragePool", x, count_include_pad=g.pick(0, 1), **window)
        case "global":
            g.add(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)


def _reduced(g, op, x, axes, keepdims=1):
    exact = op != "ReduceMean"
    if op == "ReduceSum" or g.net.opset >= 18:
        return g.add(op, x, ints(*axes), keepdims=keepdims, exact=exact)
    return g.add(op, x, axes=axes, keepdims=keepdims, exact=exact)


@step(2)
def _reduction(g, x):
    need(x.dtype == F32)
    axes = list({g.axis(x) % x.rank for _ in range(2)})
    _reduced(g, g.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"), x, axes, g.pick(0, 1))


@step(2)
def _normalization(g, x):
    need(x.dtype == F32 and x.rank)
    match g.pick("softmax", "layer", "batch", "spelled"):
        case "softmax":
            g.add(g.pick("Softmax", "LogSoftmax"), x, axis=g.axis(x))
        case "layer":
            g.add("LayerNormalization", x, g.weights(x.shape[-1]), g.weights(x.shape[-1]), epsilon=0.25)
        case "batch":
            need(x.rank > 1)
            gain, bias, mean, spread = (g.weights(x.shape[1]) for _ in range(4))
            g.add("BatchNormalization", x, gain, bias, mean, spread * spread + 1)
        case "spelled":  # with near misses, which a pattern must leave alone
            axes = [g.pick(-1, -1, 0)]
            if g.pick(0, 1):
                x = g.add("Sub", x, _reduced(g, "ReduceMean", x, axes))
            variance = _reduced(g, "ReduceMean", g.add("Pow", x, F32(2)), axes)
            g.add("Div", g.pick(x, x, x, g.term(like=x)), g.add("Sqrt", g.add("Add", variance, F32(0.25))))


@step()
def _spelled_gelu(g, x):
    curve = g.add("Add", g.add("Erf", g.add("Div", x, F32(g.pick(2**0.5, 2**0.5, 1.5)))), F32(g.pick(1, 1, 2)))
    g.add("Mul", g.add("Mul", g.pick(x, x, x, g.term(like=x)), curve), F32(g.pick(0.5, 0.5, 0.25)))


@step()
def _spelled_attention(g, x):
    need(x.dtype == F32)
    scores = g.add("Mul", g.add("MatMul", x, _swapped(g, g.pick(x, g.term(like=x)))), F32(g.pick(0.125, -0.25)))
    if g.pick(0, 1):
        scores = g.add("Add", scores, g.partner(scores))
    g.add("MatMul", g.add("Softmax", scores, axis=g.pick(-1, -1, -2)), g.pick(x, g.term(like=x)))


@step(6)
def _view(g, x):
    axis = g.axis(x)
    match g.pick("transpose", "transpose", "slice", "reshape", "shaped", "unsqueeze", "expand", "split", "flatten"):
        case "transpose":
            g.add("Transpose", x, perm=g.random.sample(range(x.rank), x.rank), exact=True)
        case "slice":
            start, end = g.pick(0, 1, -1, -3, 4), g.pick(2**63 - 1, -1, 3, 0, -(2**63))
            stride = g.pick(-1, -2) if end <= 0 and g.pick(0, 1) else g.pick(1, 1, 2, 3)
            g.add("Slice", x, ints(start), ints(end), ints(axis), ints(stride), exact=True)
        case "reshape":
            g.add("Reshape", x, ints(*[0] * (axis % x.rank), *g.pick([-1], [2, -1], [-1, 3], [1, -1])), exact=True)
        case "shaped":
            sizes = g.add("Gather", g.add("Shape", x, exact=True), g.rng.permutation(x.rank), exact=True)
            g.add("Reshape", x, sizes, exact=True)
        case "unsqueeze":
            g.add("Unsqueeze", x, ints(axis), exact=True)
        case "expand":
            g.add("Expand", x, ints(2, *(3 if size == 1 else 1 for size in x.shape)), exact=True)
        case "split":
            need(x.shape[axis])
            first = g.random.randint(1, x.shape[axis])
            g.add("Split", x, ints(first, x.shape[axis] - first), axis=axis, outputs=2, exact=True)
        case "flatten":
            g.add("Flatten", x, axis=axis, exact=True)


@step(4)
def _movement(g, x):
    axis = g.axis(x)
    shortest = min(sample.shape[axis] for sample in x.samples)
    match g.pick("concat", "concat", "pad", "gather", "tile", "cumsum", "resize", "triangle"):
        case "concat":
            g.add("Concat", x, *(g.term(like=x) for _ in range(g.pick(1, 2))), axis=axis, exact=True)
        case "pad":
            pads = np.zeros((2, x.rank), np.int64)
            pads[:, axis] = g.pick(0, 1, 2), g.pick(0, 1)
            mode = g.pick("constant", "edge", "reflect") if shortest > 2 else "constant"
            g.add("Pad", x, pads.ravel(), x.dtype.type(g.pick(0, 1)), mode=mode, exact=True)
        case "gather":
            g.add("Gather", x, g.rng.integers(-shortest, shortest, g.pick((), (3,), (2, 2))), axis=axis, exact=True)
        case "tile":
            g.add("Tile", x, ints(*(g.pick(1, 1, 2) for _ in x.shape)), exact=True)
        case "cumsum":
            g.add("CumSum", x, np.int64(axis), reverse=g.pick(0, 1), exclusive=g.pick(0, 1), exact=True)
        case "resize":
            need(x.rank == 4 and x.dtype == F32)
            g.add("Resize", x, None, F32([1, 1, 2, g.pick(1, 2)]), mode=g.pick("nearest", "linear"))
        case "triangle":
            g.add("Trilu", x, np.int64(g.pick(-1, 0, 2)), upper=g.pick(0, 1), exact=True)
