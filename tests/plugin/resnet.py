"""ResNet-50 with seeded random weights, and its batch normalisation folded as exporters leave it."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def resnet50():
    rng, nodes, weights = np.random.default_rng(0), [], []

    def node(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(*shape):
        values = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:]) if shape[1:] else 100))
        weights.append(numpy_helper.from_array(values, f"weight{len(weights)}"))
        return weights[-1].name

    def conv(x, inputs, outputs, size, stride=1):
        filters = weight(outputs, inputs, size, size)
        return node("Conv", x, filters, weight(outputs), strides=[stride] * 2, pads=[size // 2] * 4)

    x, channels = node("Relu", conv("image", 3, 64, 7, 2)), 64
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = node("Relu", conv(node("Relu", conv(x, channels, width, 1)), width, width, 3, stride))
            shortcut = x if block else conv(x, channels, 4 * width, 1, stride)
            x, channels = node("Relu", node("Add", conv(y, width, 4 * width, 1), shortcut)), 4 * width
    logits = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), weight(1000, 2048), weight(1000), transB=1)
    image, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("image", [1, 3, 224, 224]), (logits, [1, 1000]))
    )
    graph = helper.make_graph(nodes, "resnet50", [image], [output], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model.SerializeToString(), {"image": rng.standard_normal((1, 3, 224, 224), np.float32)}
