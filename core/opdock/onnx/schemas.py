"""Checks a node against what ONNX says of its operator, and fetches the function bodies that ONNX ships."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import onnx

from opdock.errors import ModelError, UnsupportedError

OLDEST_OPSET = 7
NEWEST_OPSET: int = onnx.defs.onnx_opset_version()


@dataclass(frozen=True)
class Schema:
    """An `OpSchema`, with the parts that every node is checked against as Python objects, which are quicker."""

    original: onnx.defs.OpSchema
    inputs: range
    outputs: range
    required_inputs: tuple[tuple[int, str], ...]
    attribute_types: Mapping[str, int]
    required_attributes: frozenset[str]

    def check(self, inputs: Sequence[str], outputs: Sequence[str], attributes: Sequence[onnx.AttributeProto]) -> None:
        for position, name in self.required_inputs:
            if position >= len(inputs) or not inputs[position]:
                raise ModelError(f"its input {name} is missing")
        for noun, given, allowed in ("inputs", inputs, self.inputs), ("outputs", outputs, self.outputs):
            if len(given) not in allowed:
                raise ModelError(f"it cannot have {len(given)} {noun}")
        for attribute in attributes:
            if attribute.name not in self.attribute_types:
                raise ModelError(f"it has no attribute {attribute.name!r} in this model's opset")
            if attribute.type != (wanted := self.attribute_types[attribute.name]):
                kind = onnx.AttributeProto.AttributeType.Name(wanted)
                raise ModelError(f"its attribute {attribute.name!r} must be of type {kind}")
        if missing := self.required_attributes.difference(attribute.name for attribute in attributes):
            raise ModelError(f"its attribute {min(missing)!r} is missing")

    def body(
        self, opset: int, node: onnx.NodeProto, types: Sequence[onnx.TypeProto] | None = None
    ) -> onnx.FunctionProto | None:
        """Without `types`, only a body that does not depend on them."""
        schema: Any = self.original
        versions = schema.function_opset_versions if types is None else schema.context_dependent_function_opset_versions
        if not versions:
            return None
        version = max((version for version in versions if version <= opset), default=min(versions))
        try:
            if types is None:
                data = schema.get_function_with_opset_version(version)
            else:
                data = schema.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), [item.SerializeToString() for item in types]
                )
        except Exception as error:  # C++ exceptions arrive under many names
            raise ModelError(str(error)) from error
        body = onnx.FunctionProto()
        return body if body.ParseFromString(data) else None


@lru_cache(maxsize=4096)
def find_schema(domain: str, op: str, opset: int) -> Schema | None:
    if not onnx.defs.has(op, opset, domain):
        return None
    schema: Any = onnx.defs.get_schema(op, opset, domain)
    if not domain and opset < OLDEST_OPSET and onnx.defs.get_schema(op, OLDEST_OPSET).since_version > opset:
        raise UnsupportedError(
            f"opset {opset} is older than {OLDEST_OPSET}; convert the model with onnx.version_converter"
        )
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    return Schema(
        schema,
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        tuple((position, slot.name) for position, slot in enumerate(schema.inputs) if slot.option == single),
        {name: attribute.type.value for name, attribute in schema.attributes.items()},
        frozenset(name for name, attribute in schema.attributes.items() if attribute.required),
    )


def read_opsets(entries: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {plain_domain(entry.domain): entry.version for entry in entries}
    if opsets.get("", 1) > NEWEST_OPSET:
        raise UnsupportedError(f"the model has opset {opsets['']}, but the newest that is known here is {NEWEST_OPSET}")
    if not all(0 <= version < 2**31 for version in opsets.values()):
        raise ModelError(f"the model's opsets are not valid: {opsets}")
    return opsets


def plain_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
