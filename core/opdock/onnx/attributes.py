"""ONNX's attributes as plain Python values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from opdock.errors import ModelError, UnsupportedError
from opdock.ir.dtypes import FLOAT32, INT64, Array
from opdock.ir.source import SourceNode
from opdock.onnx.tensors import ExternalData, element_type, read_tensor

_Kind = onnx.AttributeProto
_ELEMENT_TYPES = frozenset(
    {"to", "dtype", "output_dtype", "output_datatype", "output_type", "precision", "softmax_precision"}
)


def read_attribute(attribute: onnx.AttributeProto, op: str, external: ExternalData) -> Any:
    """None stands for an attribute that says nothing."""
    match attribute.type:
        case _Kind.INT if attribute.name in _ELEMENT_TYPES and "." not in op:
            return element_type(attribute.i) if attribute.i or attribute.name == "to" else None
        case _Kind.INT:
            return attribute.i
        case _Kind.INTS:
            return tuple(attribute.ints)
        case _Kind.FLOAT:
            return attribute.f
        case _Kind.FLOATS:
            return tuple(attribute.floats)
        case _Kind.STRING:
            return attribute.s.decode()
        case _Kind.STRINGS:
            return tuple(text.decode() for text in attribute.strings)
        case _Kind.TENSOR:
            return read_tensor(attribute.t, external)
        case _Kind.SPARSE_TENSOR:
            return read_tensor(attribute.sparse_tensor, external)
        case _Kind.TYPE_PROTO:
            return None
    raise UnsupportedError(f"its attribute {attribute.name!r} is of a kind that opdock does not read")


def constant_value(attributes: Sequence[onnx.AttributeProto], external: ExternalData) -> Array:
    """The output of a Constant node."""
    if len(attributes) != 1:
        raise ModelError(f"it must have one attribute, not {len(attributes)}")
    kind = attributes[0].name.removeprefix("value_").removesuffix("s")
    dtype = {"float": FLOAT32, "int": INT64, "string": np.dtype(object)}.get(kind)
    return np.asarray(read_attribute(attributes[0], "Constant", external), dtype)


def one_node_model(
    proto: onnx.NodeProto,
    node: SourceNode,
    opsets: Mapping[str, int],
    output_types: Sequence[onnx.TypeProto],
    external: ExternalData,
) -> bytes:
    """The node as a model that stands alone, so that whatever runs it opens no file."""
    inputs, outputs = (
        [name and f"{role}{position}" for position, name in enumerate(names)]
        for role, names in (("input", node.inputs), ("output", node.outputs))
    )
    domain = node.op.rpartition(".")[0]
    alone = onnx.helper.make_node(proto.op_type, inputs, outputs, domain=domain)
    for attribute in proto.attribute:
        value = read_attribute(attribute, node.op, external)
        if isinstance(value, np.ndarray):
            alone.attribute.append(onnx.helper.make_attribute(attribute.name, onnx.numpy_helper.from_array(value)))
        else:
            alone.attribute.append(attribute)
    graph = onnx.helper.make_graph(
        [alone],
        proto.op_type,
        [onnx.ValueInfoProto(name=name) for name in inputs if name],
        [onnx.helper.make_value_info(name, kind) for name, kind in zip(outputs, output_types, strict=True) if name],
    )
    imports = [onnx.helper.make_opsetid(*entry) for entry in {domain: 1, **opsets}.items()]
    return bytes(onnx.helper.make_model(graph, opset_imports=imports).SerializeToString())
