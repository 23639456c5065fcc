"""ONNX's own type inference. It runs only when a function body or a node on strings asks for a type."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx

from opdock.ir.dtypes import Array

_LARGEST_READ = 64  # inference reads the contents of shapes and axes


@dataclass(frozen=True)
class Use:
    """A node that has been checked, with its inputs and outputs under their names in the imported graph."""

    schema: onnx.defs.OpSchema
    node: onnx.NodeProto
    inputs: Sequence[str]
    outputs: Sequence[str]
    opsets: Mapping[str, int]


class Types:
    def __init__(self) -> None:
        self._known: dict[str, onnx.TypeProto] = {}
        self._arrays: dict[str, Array] = {}
        self._pending: deque[Use | tuple[str, str]] = deque()

    def declare(self, name: str, declared: onnx.TypeProto) -> None:
        if declared.WhichOneof("value"):
            self._known.setdefault(name, declared)

    def hold(self, name: str, array: Array) -> None:
        self._arrays[name] = array

    def follow(self, use: Use) -> None:
        self._pending.append(use)

    def copy(self, source: str, target: str) -> None:
        self._pending.append((source, target))

    def of(self, names: Iterable[str]) -> list[onnx.TypeProto]:
        """A type that is not known is empty."""
        while self._pending:
            item = self._pending.popleft()
            if isinstance(item, Use):
                self._infer(item)
            else:
                self.declare(item[1], self._type(item[0]))
        return [self._type(name) for name in names]

    def _type(self, name: str) -> onnx.TypeProto:
        if (array := self._arrays.get(name)) is not None:
            return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        return self._known.get(name, onnx.TypeProto())

    def _infer(self, use: Use) -> None:
        names = {own: name for own, name in zip(use.node.input, use.inputs, strict=False) if own}
        types = {own: self._type(name) for own, name in names.items()}
        if not all(item.WhichOneof("value") for item in types.values()):
            return
        arrays = {own: self._arrays[name] for own, name in names.items() if name in self._arrays}
        data = {
            own: onnx.numpy_helper.from_array(array) for own, array in arrays.items() if array.size <= _LARGEST_READ
        }
        opsets = [onnx.helper.make_opsetid(*entry) for entry in use.opsets.items()]
        with suppress(Exception):  # the operator's definition will say what is wrong, and name the node
            inferred = onnx.shape_inference.infer_node_outputs(use.schema, use.node, types, data, opset_imports=opsets)
            for own, name in zip(use.node.output, use.outputs, strict=False):
                self.declare(name, inferred.get(own, onnx.TypeProto()))


def holds_strings(declared: onnx.TypeProto) -> bool:
    return bool(declared.tensor_type.elem_type == onnx.TensorProto.STRING)
