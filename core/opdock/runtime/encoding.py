"""A source graph as JSON data beside a block of tensor bytes. docs/file-format.md describes it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.errors import UnsupportedError
from opdock.ir.dtypes import Array
from opdock.ir.graph import constant
from opdock.ir.source import SourceGraph, SourceNode
from opdock.ir.spec import Quantization, TensorSpec
from opdock.plugin.buffer import as_bytes


class Encoder:
    def __init__(self, store: Callable[[Array], int]) -> None:
        """`store` appends bytes to the block, and returns their offset."""
        self.store = store

    def graph(self, graph: SourceGraph) -> dict[str, Any]:
        return {
            "inputs": list(map(self.spec, graph.inputs)),
            "outputs": list(map(self.spec, graph.outputs)),
            "overridable": list(map(self.spec, graph.overridable)),
            "nodes": list(map(self.node, graph.nodes)),
            "constants": {name: self.item(value.constant) for name, value in graph.constants.items()},
            "metadata": dict(graph.metadata),
        }

    def node(self, node: SourceNode) -> dict[str, Any]:
        with node.blamed():
            attributes = {name: self.item(value) for name, value in node.attributes.items()}
        return {
            "op": node.op,
            "name": node.name,
            "inputs": node.inputs,
            "outputs": node.outputs,
            "attributes": attributes,
            "captured": node.captured,
        }

    def spec(self, spec: TensorSpec) -> dict[str, Any]:
        scheme = spec.quantization
        quantization = scheme and self.item((scheme.scale, scheme.zero_point, scheme.axis))
        return {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape, "quantization": quantization}

    def item(self, item: Any) -> Any:
        """What JSON lacks is an object with one key, which names its kind."""
        match item:
            case np.ndarray() if item.dtype.kind in "OUS":
                return {"strings": {"shape": item.shape, "items": self.item(item.ravel().tolist())}}
            case np.ndarray():
                return {"tensor": {"dtype": item.dtype.name, "shape": item.shape, "offset": self.store(as_bytes(item))}}
            case np.generic():
                return self.item(item.item())
            case np.dtype():
                return {"dtype": item.name}
            case float() if not math.isfinite(item):
                return {"float": repr(item)}
            case None | int() | float() | str():
                return item
            case bytes():
                return {"bytes": {"size": len(item), "offset": self.store(np.frombuffer(item, np.uint8))}}
            case tuple() | list():
                return list(map(self.item, item))
            case SourceGraph():
                return {"graph": self.graph(item)}
        raise UnsupportedError(f"a {type(item).__name__} cannot be saved")


class Decoder:
    """Malformed data raises one of Python's own errors. Tensors are views of the block."""

    def __init__(self, block: Array) -> None:
        self.block = block

    def graph(self, data: dict[str, Any]) -> SourceGraph:
        inputs, outputs, overridable = (
            tuple(map(self.spec, data[key])) for key in ("inputs", "outputs", "overridable")
        )
        constants = {name: constant(self.item(item)) for name, item in data["constants"].items()}
        nodes = tuple(map(self.node, data["nodes"]))
        defined = {"", *constants, *(spec.name for spec in inputs)}
        for node in (*nodes, SourceNode("", tuple(spec.name for spec in outputs), ())):
            if undefined := set(node.inputs) - defined:
                raise ValueError(f"nothing makes the tensor {min(undefined)!r}")
            defined.update(node.outputs)
        return SourceGraph(inputs, outputs, nodes, constants, overridable, dict(data["metadata"]))

    def node(self, data: dict[str, Any]) -> SourceNode:
        attributes = {name: self.item(item) for name, item in data["attributes"].items()}
        return SourceNode(
            data["op"], tuple(data["inputs"]), tuple(data["outputs"]), attributes, data["name"], data["captured"]
        )

    def spec(self, data: dict[str, Any]) -> TensorSpec:
        quantization = data["quantization"] and Quantization(*self.item(data["quantization"]))
        return TensorSpec(np.dtype(data["dtype"]), data["shape"], data["name"], quantization)

    def item(self, item: Any) -> Any:
        match item:
            case list():
                return tuple(map(self.item, item))
            case {"strings": {"shape": shape, "items": items}}:
                return np.array(self.item(items), object).reshape(shape)
            case {"tensor": {"dtype": dtype, "shape": shape, "offset": offset}}:
                return np.frombuffer(self.block, dtype, math.prod(shape), offset).reshape(shape)
            case {"dtype": name}:
                return np.dtype(name)
            case {"float": text}:
                return float(text)
            case {"bytes": {"size": size, "offset": offset}}:
                return np.frombuffer(self.block, np.uint8, size, offset).tobytes()
            case {"graph": graph}:
                return self.graph(graph)
            case dict():
                raise ValueError(f"unknown kind of item: {', '.join(item)}")
        return item
