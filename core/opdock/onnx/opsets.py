"""Respells a node of an older opset in the newest one's terms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from opdock.errors import UnsupportedError
from opdock.ir.dtypes import FLOAT32, INT64, Array
from opdock.ir.source import SourceGraph, SourceNode, untyped


class Writer(Protocol):
    """Adds what an upgraded node needs to the graph, and gives the new value's name."""

    def constant(self, array: Array) -> str: ...

    def node(self, op: str, *inputs: str, **attributes: Any) -> str: ...


Upgrade: TypeAlias = Callable[[SourceNode, Writer], SourceNode]

# For each operator: the opset that changed it, and what to do with a node from before that.
_UPGRADES: dict[str, list[tuple[float, Upgrade]]] = {}
_EVERY_OPSET = float("inf")


def upgrade(node: SourceNode, opset: int, writer: Writer) -> SourceNode:
    for changed, function in _UPGRADES.get(node.op, ()):
        if opset < changed:
            node = function(node, writer)
    return node


def _before(opset: float, *ops: str) -> Callable[[Upgrade], Upgrade]:
    def register(function: Upgrade) -> Upgrade:
        for op in ops:
            _UPGRADES.setdefault(op, []).append((opset, function))
        return function

    return register


def _with(node: SourceNode, **attributes: Any) -> SourceNode:
    """None removes an attribute."""
    merged = {**node.attributes, **attributes}
    return replace(node, attributes={name: value for name, value in merged.items() if value is not None})


def _became_inputs(*names: str | None, **defaults: Any) -> Upgrade:
    """`names` lists the inputs after the first, with None for one that was an input already."""

    def move(node: SourceNode, writer: Writer) -> SourceNode:
        inputs = [*node.inputs, *[""] * (1 + len(names) - len(node.inputs))]
        for position, name in enumerate(names, 1):
            if name and (value := node.attributes.get(name, defaults.get(name))) is not None:
                real = np.size(value) and np.asarray(value).dtype.kind == "f"
                inputs[position] = writer.constant(np.asarray(value, FLOAT32 if real else INT64))
        return replace(_with(node, **dict.fromkeys(filter(None, names))), inputs=tuple(inputs))

    return move


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_before(18, *(f"Reduce{kind}" for kind in _REDUCTIONS))(_became_inputs("axes"))
_before(13, "ReduceSum", "Squeeze", "Unsqueeze")(_became_inputs("axes"))
_before(13, "Split")(_became_inputs("split"))
_before(10, "Slice")(_became_inputs("starts", "ends", "axes"))
_before(11, "Pad")(_became_inputs("pads", "value"))
_before(11, "Clip")(_became_inputs("min", "max"))
_before(12, "Dropout")(_became_inputs("ratio"))
_before(20, "DFT")(_became_inputs(None, "axis", axis=1))
_before(9, "Upsample")(_became_inputs("scales"))


@_before(10, "TopK")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    return _became_inputs("k")(_with(node, k=(node.attributes["k"],)), writer)


@_before(11, "Clip")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    x, *bounds = node.inputs
    return replace(node, inputs=(x, *(bound and writer.node("CastLike", bound, x) for bound in bounds)))


@_before(10, "Dropout")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    """The mask had the input's type."""
    if len(node.outputs) < 2:
        return node
    x = node.inputs[0]
    ones = writer.node("Expand", writer.constant(np.array(True)), writer.node("Shape", x))
    return replace(node, op="Tuple", inputs=(x, writer.node("CastLike", ones, x)))


@_before(13, "Softmax", "LogSoftmax", "Hardmax")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    return replace(_with(node, op=node.op, axis=node.attributes.get("axis", 1)), op="OnFlattened")


@_before(_EVERY_OPSET, "Scatter")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    return replace(node, op="ScatterElements")


def _asymmetric(node: SourceNode, x: str, scales: str) -> SourceNode:
    node = _with(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if node.attributes.get("mode") == "bilinear":
        node = _with(node, mode="linear")
    return replace(node, op="Resize", inputs=(x, "", scales))


@_before(_EVERY_OPSET, "Upsample")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    return _asymmetric(node, *node.inputs)


@_before(11, "Resize")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    """The nearest element was the next one along axes that shrink, and the previous one along those that grow."""
    x, scales = node.inputs
    if node.attributes.get("mode", "nearest") == "nearest":
        one = writer.constant(np.array(1, FLOAT32))
        shrinking, scales = writer.node("Min", scales, one), writer.node("Max", scales, one)
        x = writer.node("Resize", x, "", shrinking, coordinate_transformation_mode="asymmetric", nearest_mode="ceil")
    return _asymmetric(node, x, scales)


@_before(20, "GridSample")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    return _with(node, mode=node.attributes.get("mode", "bilinear").removeprefix("bi"))


@_before(16, "RoiAlign")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    return _with(node, coordinate_transformation_mode="output_half_pixel")


@_before(14, "BatchNormalization")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    if len(node.outputs) > 1:
        raise UnsupportedError("it has the outputs of training, which opdock computes from opset 14 on")
    if node.attributes.get("spatial", 1):
        return _with(node, spatial=None)
    x, *parameters = node.inputs  # one of each for every element of a sample
    flat = [writer.node("Reshape", parameter, shape=(-1,)) for parameter in parameters]
    y = writer.node(node.op, writer.node("Flatten", x), *flat, **_with(node, spatial=None).attributes)
    return replace(node, op="Reshape", inputs=(y, writer.node("Shape", x)), attributes={})


@_before(21, "GroupNormalization")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    """The scale and the bias had an element for each group, not for each channel."""
    x, *parameters = node.inputs
    groups = node.attributes["num_groups"]
    channels = writer.node("Shape", x, start=1, end=2)
    width = writer.node("Div", channels, writer.constant(np.array(groups, INT64)))
    columns = (writer.node("Reshape", parameter, shape=(groups, 1)) for parameter in parameters)
    spread = (writer.node("Reshape", writer.node("Expand", column, width), shape=(-1,)) for column in columns)
    return replace(node, inputs=(x, *spread))


@_before(9, "Scan")
def _(node: SourceNode, writer: Writer) -> SourceNode:
    """Every input had a batch axis, so the scan becomes the body of a scan over that."""
    lengths, *inputs = node.inputs
    if lengths:
        raise UnsupportedError("opdock does not take sequence_lens, which ONNX dropped in opset 9")
    inner = _with(node, directions=None, scan_input_directions=node.attributes.get("directions"))
    own = len(inputs) - node.captured
    names = [f"{name}/{position}" if position < own else name for position, name in enumerate(inputs)]
    outputs = tuple(f"{node.label}/output {position}" for position in range(len(node.outputs)))
    nodes = (replace(inner, inputs=tuple(names), outputs=outputs),)
    body = SourceGraph(untyped(names), untyped(outputs), nodes)
    return replace(node, inputs=tuple(inputs), attributes={"body": body, "num_scan_inputs": own})
