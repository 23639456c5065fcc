"""From an ONNX model to a `SourceGraph` in the newest opset's terms, with every name unique and no function left."""

from __future__ import annotations

import os
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from opdock.definitions.reference import REFERENCE, open_evaluator
from opdock.errors import ModelError, UnsupportedError
from opdock.ir.dtypes import Array
from opdock.ir.graph import OPERATORS, Value, constant
from opdock.ir.operator import find_operator
from opdock.ir.source import SourceGraph, SourceNode, untyped
from opdock.ir.spec import TensorSpec
from opdock.onnx.attributes import constant_value, one_node_model, read_attribute
from opdock.onnx.files import ModelSource, StoredModel
from opdock.onnx.opsets import upgrade
from opdock.onnx.protos import check_expansion, check_nesting, check_node_count, function_key, in_order, reads
from opdock.onnx.quantization import with_quantization
from opdock.onnx.schemas import Schema, find_schema, plain_domain, read_opsets
from opdock.onnx.tensors import read_spec, read_tensor
from opdock.onnx.types import Types, Use, holds_strings

# ONNX Runtime's optimiser writes these into the default domain, at any opset.
_UNLISTED = {
    "LayerNormalization": "LayerNormalization",
    "SimplifiedLayerNormalization": "com.microsoft.SimplifiedLayerNormalization",
}


def import_model(source: ModelSource, *, onnx_reference: bool | None = None) -> SourceGraph:
    """Operators that nothing else runs go to `onnx.reference`, unless that or `OPDOCK_ONNX_REFERENCE=0` forbids it."""
    if onnx_reference is None:
        onnx_reference = os.environ.get("OPDOCK_ONNX_REFERENCE") != "0"
    stored = StoredModel(source)
    try:
        graph = _Importer(stored, onnx_reference).model()
    except (TypeError, UnicodeError) as error:  # protobuf gives bytes for a name that is not UTF-8
        raise ModelError(f"the model is damaged: {error}") from error
    return replace(with_quantization(graph), files=tuple(stored.files))


class _Names:
    """Hands out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.uses = Counter(taken)

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self.uses:
            self.uses[wanted] += 1
            name = f"{wanted}#{self.uses[wanted]}"
        self.uses[name] = 1
        return name


@dataclass(frozen=True)
class _Scope:
    """A graph or a function call that is being read. A call adds to the nodes and constants of its caller."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)  # from the file's names to the unique ones
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    caller: str = ""
    depth: int = 0
    nodes: list[SourceNode] = field(default_factory=list)
    constants: dict[str, Value] = field(default_factory=dict)

    def find(self, name: str) -> str:
        if name and name not in self.names:
            raise ModelError(f"nothing defines {name!r}")
        return name and self.names[name]


@dataclass(frozen=True)
class _Writer:
    """Adds the parts of one upgraded node."""

    importer: _Importer
    scope: _Scope
    label: str

    def constant(self, array: Array) -> str:
        name = self.importer.values.unique(self.label)
        self.scope.constants[name] = constant(array)
        return name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self.importer.values.unique(self.label)
        self.scope.nodes.append(SourceNode(op, inputs, (name,), attributes, self.importer.labels.unique(self.label)))
        return name


class _Importer:
    def __init__(self, stored: StoredModel, onnx_reference: bool) -> None:
        self.stored, self.onnx_reference = stored, onnx_reference
        self.functions = {function_key(function): function for function in stored.proto.functions}
        graph = stored.proto.graph
        made = (name for node in graph.node for name in node.output)
        given = [*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        self.values, self.labels = _Names([*made, *(item.name for item in given)]), _Names()
        self.types = Types()
        self.strings_seen = False  # until then, no node needs its types looked up
        self.node_count = 0

    def model(self) -> SourceGraph:
        model = self.stored.proto
        if self.functions:
            check_expansion(model.graph.node, self.functions)
        graph = self.graph(model.graph, _Scope(read_opsets(model.opset_import)))
        overridable = tuple(read_spec(info) for info in model.graph.input if info.name in graph.constants)
        return replace(graph, overridable=overridable, metadata={item.key: item.value for item in model.metadata_props})

    def define(self, name: str, scope: _Scope) -> str:
        if not isinstance(name, str):
            raise ModelError(f"the name {name!r} is not UTF-8")
        if not name:
            return name
        if name in scope.names.maps[0]:
            raise ModelError(f"{name!r} is defined twice")
        prefix = f"{scope.caller}/" if scope.caller else ""
        scope.names[name] = self.values.unique(prefix + name) if scope.depth else name
        return scope.names[name]

    def hold(self, name: str, array: Array, scope: _Scope) -> None:
        is_text = array.dtype == object
        scope.constants[name] = Value(array.dtype, array.shape, constant=array) if is_text else constant(array)
        self.types.hold(name, array)
        self.strings_seen |= is_text

    def graph(self, graph: onnx.GraphProto, scope: _Scope) -> SourceGraph:
        check_nesting(scope.depth)
        stored: list[tuple[str, onnx.TensorProto | onnx.SparseTensorProto]] = [(t.name, t) for t in graph.initializer]
        stored += [(sparse.values.name, sparse) for sparse in graph.sparse_initializer]
        for name, tensor in dict(stored).items():
            self.hold(self.define(name, scope), read_tensor(tensor, self.stored.external_data), scope)
        if not all(info.name for info in (*graph.input, *graph.output)):
            raise ModelError("an input or output of a graph has no name")
        fed = [info for info in graph.input if info.name not in scope.names.maps[0]]
        inputs = [self.declared(info, self.define(info.name, scope)) for info in fed]
        self.nodes(graph.node, scope, {info.name: info.type for info in (*graph.value_info, *graph.output)})
        outputs = [self.declared(info, scope.find(info.name)) for info in graph.output]
        return SourceGraph(tuple(inputs), tuple(outputs), tuple(scope.nodes), scope.constants)

    def declared(self, info: onnx.ValueInfoProto, name: str) -> TensorSpec:
        self.types.declare(name, info.type)
        self.strings_seen |= holds_strings(info.type)
        return replace(read_spec(info), name=name)

    def nodes(self, protos: Iterable[onnx.NodeProto], scope: _Scope, declared: Mapping[str, onnx.TypeProto]) -> None:
        for proto in in_order(protos, scope.names):
            self.node_count += 1
            check_node_count(self.node_count)
            inputs = _without_omitted([name and scope.names[name] for name in proto.input])
            outputs = tuple(self.define(name, scope) for name in proto.output)
            for own, name in zip(proto.output, outputs, strict=True):
                if own in declared:
                    self.types.declare(name, declared[own])
            label = proto.name or next(filter(None, proto.output), proto.op_type)
            label = self.labels.unique(f"{scope.caller}/{label}" if scope.caller else str(label))
            domain = plain_domain(proto.domain)
            node = SourceNode(f"{domain}.{proto.op_type}" if domain else proto.op_type, inputs, outputs, name=label)
            with node.blamed():
                self.node(_with_arguments(proto, scope) if scope.caller else proto, node, scope)

    def node(self, proto: onnx.NodeProto, node: SourceNode, scope: _Scope) -> None:
        domain = plain_domain(proto.domain)
        if self.functions and (function := self.functions.get(function_key(proto))):
            return self.call(function, {item.name: item for item in function.attribute_proto}, proto, node, scope)
        if not domain and domain not in scope.opsets:
            raise ModelError("the model does not say which opset it uses")
        opset = scope.opsets.get(domain, 1)
        if (schema := find_schema(domain, proto.op_type, opset)) is None:
            if not domain and node.op not in _UNLISTED:
                raise UnsupportedError(
                    f"the operator {node.op} is not supported: ONNX's opset {opset} does not have it"
                )
            return self.append(
                self.with_attributes(proto, replace(node, op=_UNLISTED.get(node.op, node.op)), scope), scope
            )
        schema.check(proto.input, proto.output, proto.attribute)
        if node.op == "Constant":
            return self.hold(node.outputs[0], constant_value(proto.attribute, self.stored.external_data), scope)
        self.types.follow(Use(schema.original, proto, node.inputs, node.outputs, scope.opsets))
        if self.is_on_strings(proto, node):
            return self.hand_over(proto, node, scope, "opdock computes nothing on strings")
        if node.op in OPERATORS or node.op in ("Scatter", "Upsample"):
            node = self.with_attributes(proto, node, scope)
            return self.append(upgrade(node, opset, _Writer(self, scope, node.name)), scope)
        return self.expand(schema, opset, proto, node, scope)

    def append(self, node: SourceNode, scope: _Scope) -> None:
        if node.op == REFERENCE:
            raise UnsupportedError(f"the operator {node.op} is not supported")
        find_operator(node.op).check_arguments(node.inputs[: len(node.inputs) - node.captured], node.attributes)
        scope.nodes.append(node)

    def with_attributes(self, proto: onnx.NodeProto, node: SourceNode, scope: _Scope) -> SourceNode:
        attributes: dict[str, Any] = {}
        graphs: dict[str, SourceGraph] = {}
        for attribute in proto.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                inner = replace(scope, names=scope.names.new_child(), depth=scope.depth + 1, nodes=[], constants={})
                graphs[attribute.name] = self.graph(attribute.g, inner)
            elif (value := read_attribute(attribute, node.op, self.stored.external_data)) is not None:
                attributes[attribute.name] = value
        if not graphs:
            return SourceNode(node.op, node.inputs, _kept_outputs(node), attributes, node.name)
        captured = tuple(dict.fromkeys(name for graph in graphs.values() for name in _captured(graph)))
        attributes |= {name: replace(graph, inputs=graph.inputs + untyped(captured)) for name, graph in graphs.items()}
        inputs = (*map(scope.find, proto.input), *captured)
        return replace(node, inputs=inputs, attributes=attributes, captured=len(captured))

    def is_on_strings(self, proto: onnx.NodeProto, node: SourceNode) -> bool:
        if node.op == "Cast" and any(a.name == "to" and a.i == onnx.TensorProto.STRING for a in proto.attribute):
            return True
        if not self.strings_seen or (node.op in OPERATORS and OPERATORS[node.op].structural):
            return False
        return any(map(holds_strings, self.types.of(node.inputs)))

    def expand(self, schema: Schema, opset: int, proto: onnx.NodeProto, node: SourceNode, scope: _Scope) -> None:
        """Writes out ONNX's function body for an operator that has no definition here."""
        body = schema.body(opset, proto)
        if body is None and schema.original.has_context_dependent_function:  # type: ignore[attr-defined]
            types = self.types.of(map(scope.find, proto.input))
            if all(item.WhichOneof("value") for item, name in zip(types, proto.input, strict=True) if name):
                body = schema.body(opset, proto, types)
        if body is None:
            return self.hand_over(proto, node, scope, "neither opdock nor a plugin defines it")
        defaults = {
            name: item.default_value for name, item in schema.original.attributes.items() if item.default_value.type
        }
        return self.call(body, defaults, proto, node, scope)

    def call(
        self,
        function: onnx.FunctionProto,
        defaults: Mapping[str, onnx.AttributeProto],
        proto: onnx.NodeProto,
        node: SourceNode,
        scope: _Scope,
    ) -> None:
        check_nesting(scope.depth + 1)
        if len(node.inputs) > len(function.input) or any(node.outputs[len(function.output) :]):
            raise ModelError(f"the function has {len(function.input)} inputs and {len(function.output)} outputs")
        captured = {name: scope.find(name) for name in reads(proto)[len(proto.input) :]}
        if captured and captured.keys() & {*function.input, *(name for item in function.node for name in item.output)}:
            raise UnsupportedError("a graph that it is given reads a name that the function also defines")
        given = dict.fromkeys(function.input, "") | dict(zip(function.input, node.inputs, strict=False))
        inner = replace(
            scope,
            opsets={**scope.opsets, **read_opsets(function.opset_import)},
            names=ChainMap(given, captured),
            arguments={**defaults, **{attribute.name: attribute for attribute in proto.attribute}},
            caller=node.name,
            depth=scope.depth + 1,
        )
        self.nodes(function.node, inner, {info.name: info.type for info in function.value_info})
        for own, name in zip(function.output, node.outputs, strict=False):
            if name:
                self.types.copy(inner.find(own), name)
                self.append(
                    SourceNode("Identity", (inner.find(own),), (name,), name=self.labels.unique(node.name)), scope
                )

    def hand_over(self, proto: onnx.NodeProto, node: SourceNode, scope: _Scope, reason: str) -> None:
        if not self.onnx_reference:
            raise UnsupportedError(f"the operator {node.op} is not supported: {reason}, and onnx.reference is off")
        self.strings_seen = True
        model = one_node_model(proto, node, scope.opsets, self.types.of(node.outputs), self.stored.external_data)
        open_evaluator(model)
        scope.nodes.append(replace(node, op=REFERENCE, attributes={"op": node.op, "model": model}))


def _captured(graph: SourceGraph) -> list[str]:
    own = {*graph.constants, *(spec.name for spec in graph.inputs), *(n for node in graph.nodes for n in node.outputs)}
    return [name for name in graph.names_read() if name not in own]


def _without_omitted(names: Sequence[str]) -> tuple[str, ...]:
    count = len(names)
    while count and not names[count - 1]:
        count -= 1
    return tuple(names[:count])


def _kept_outputs(node: SourceNode) -> tuple[str, ...]:
    """An omitted output of a variadic operator still counts."""
    slots = OPERATORS[node.op].outputs if node.op in OPERATORS else ()
    return node.outputs if slots and slots[-1].variadic else _without_omitted(node.outputs)


def _with_arguments(proto: onnx.NodeProto, scope: _Scope) -> onnx.NodeProto:
    """A node of a function's body, with the call's attributes, and without the inputs that the call omits."""
    node = onnx.NodeProto(op_type=proto.op_type, domain=proto.domain, overload=proto.overload, output=proto.output)
    node.input.extend(name if scope.find(name) else "" for name in proto.input)
    for attribute in proto.attribute:
        if given := scope.arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            node.attribute.append(given)
            node.attribute[-1].name = attribute.name
    return node
