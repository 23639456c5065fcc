"""From a source graph to typed values, as far as shapes can be worked out before running anything."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opdock.ir.dims import Undecidable
from opdock.ir.graph import Value, ancestors
from opdock.ir.operator import Builder, RunsOnHost, ValueNeeded
from opdock.ir.source import SourceGraph, SourceNode


class InputsNeeded(Exception):  # noqa: N818 - control flow, not a failure
    """Tracing must start again, with the contents of these graph inputs known."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


@dataclass
class Trace:
    values: dict[str, Value]
    on_host: list[SourceNode] = field(default_factory=list)  # they run once `values` are computed
    deferred: list[SourceNode] = field(default_factory=list)  # they are planned after that


def trace(source: SourceGraph, inputs: Mapping[str, Value | None]) -> Trace:
    """An input of None is not a numeric tensor. Constants and shape arithmetic fold on the way."""
    result = Trace({**source.constants, **{name: value for name, value in inputs.items() if value is not None}})
    opaque = inputs.keys() - result.values.keys()
    with Builder().building() as builder:
        for node in source.nodes:
            missing = {name for name in node.inputs if name and name not in result.values}
            if missing:
                (result.on_host if missing <= opaque else result.deferred).append(node)
                continue
            builder.sources = (node.label,)
            try:
                outputs = node.apply(result.values)
            except RunsOnHost:
                result.on_host.append(node)
            except ValueNeeded as needed:
                _ask_for_inputs(needed.value, [result.values[name] for name in node.inputs if name], inputs)
                result.deferred.append(node)
            else:
                for name, value in outputs.items():
                    value.name = value.name or name
                result.values |= outputs
    return result


def _ask_for_inputs(needed: Value, operands: list[Value], inputs: Mapping[str, Value | None]) -> None:
    """Returns only if waiting for a later plan will help: the node then reads what this plan computes."""
    if needed.node is not None and any(operand.node is not None for operand in operands):
        return
    origins = {needed, *(value for node in ancestors([needed]) for value in node.inputs)}
    names = {name for name, value in inputs.items() if value in origins and value is not None and value.known is None}
    if names:
        raise InputsNeeded(names)
    raise Undecidable(needed)
