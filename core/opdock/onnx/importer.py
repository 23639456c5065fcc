"""From an ONNX model to a `SourceGraph` in the newest opset's terms."""

import os
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opdock.errors import ModelError
from opdock.ir.graph import constant
from opdock.ir.operator import find_operator
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import TensorSpec


def import_model(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> SourceGraph:
    try:
        if isinstance(source, str) and source.startswith("hf://"):
            from huggingface_hub import hf_hub_download

            owner, repository, file = source.removeprefix("hf://").split("/", 2)
            source = hf_hub_download(f"{owner}/{repository}", file)
        if not isinstance(source, onnx.ModelProto):
            source = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf")
    except (OSError, DecodeError) as error:
        raise ModelError(f"cannot read an ONNX model: {error}") from error
    graph = source.graph
    constants = {tensor.name: constant(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    nodes = []
    for proto in graph.node:
        attributes = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
        if proto.op_type == "Constant":
            constants[proto.output[0]] = constant(np.asarray(*attributes.values()))
            continue
        for name in {"to", "output_dtype"} & attributes.keys():
            attributes[name] = onnx.helper.tensor_dtype_to_np_dtype(attributes[name])
        op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        nodes.append(SourceNode(op, tuple(proto.input), tuple(proto.output), attributes, proto.name))
        with nodes[-1].blamed():
            find_operator(op)
    inputs = [_spec(info) for info in graph.input]
    return SourceGraph(
        tuple(spec for spec in inputs if spec.name not in constants),
        tuple(map(_spec, graph.output)),
        tuple(nodes),
        constants,
        tuple(spec for spec in inputs if spec.name in constants),
    )


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value


def _spec(info: onnx.ValueInfoProto) -> TensorSpec:
    tensor = info.type.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else np.dtype(object)
    return TensorSpec(dtype, shape if tensor.HasField("shape") else None, info.name)
