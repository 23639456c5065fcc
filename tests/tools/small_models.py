"""Models that the tools' tests build."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def parse(text, **weights):
    """A graph in ONNX's text syntax. Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    return model


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def perceptron():
    return parse(
        """perceptron (float[batch, 16] x) => (float[batch, 4] y) {
            a = MatMul(x, w1)
            b = Add(a, bias)
            hidden = Relu(b)
            logits = MatMul(hidden, w2)
            y = Softmax(logits)
        }""",
        w1=noise(16, 32, seed=1) / 4,
        bias=noise(32, seed=2),
        w2=noise(32, 4, seed=3) / 4,
    )


def split_by_data():
    """NonZero ends one plan, and a second takes over."""
    return parse(
        """split (float[n] x) => (float[m] y) {
            positive = Relu(x)
            places = NonZero(positive)
            flat = Reshape(places, open)
            picked = Gather(x, flat)
            y = Sqrt(picked)
        }""",
        open=np.array([-1]),
    )


def chain(layers):
    """Products with a residual connection around every second one."""
    lines = []
    for n in range(layers):
        skipped = f"x{n - 1}" if n % 2 else f"p{n}"
        lines += [f"p{n} = MatMul(x{n}, w)", f"s{n} = Add(p{n}, {skipped})", f"x{n + 1} = Tanh(s{n})"]
    return parse(f"chain (float[4, 8] x0) => (float[4, 8] x{layers}) {{ {' '.join(lines)} }}", w=noise(8, 8) / 4)


def resnet50(side):
    """ResNet-50's layers, with random weights."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def add(op, name, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{name}_output"], name, **attributes))
        return nodes[-1].output[0]

    def weight(*shape):
        array = (rng.random(shape, np.float32) - 0.5) * np.float32(np.sqrt(12 / np.prod(shape[1:])))
        weights.append(numpy_helper.from_array(array, f"weight{len(weights)}"))
        return weights[-1].name

    def conv(name, x, before, after, size, stride=1, relu=True):
        y = add("Conv", name, x, weight(after, before, size, size), strides=[stride] * 2, pads=[size // 2] * 4)
        return add("Relu", f"{name}/relu", y) if relu else y

    x = add("MaxPool", "pool", conv("stem", "image", 3, 64, 7, 2), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and not block else 1
            y = conv(f"{name}/conv2", conv(f"{name}/conv1", x, channels, width, 1), width, width, 3, stride)
            y = conv(f"{name}/conv3", y, width, 4 * width, 1, relu=False)
            shortcut = x if block else conv(f"{name}/downsample", x, channels, 4 * width, 1, stride, relu=False)
            x, channels = add("Relu", f"{name}/relu", add("Add", f"{name}/add", y, shortcut)), 4 * width
    features = add("Flatten", "flatten", add("GlobalAveragePool", "average", x))
    logits = add("Gemm", "classifier", features, weight(1000, 2048), transB=1)
    ends = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in
            [("image", [1, 3, side, side]), (logits, [1, 1000])])  # fmt: skip
    graph = helper.make_graph(nodes, "resnet50", [next(ends)], [next(ends)], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
