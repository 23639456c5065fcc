"""From an operator's name and specs to an executor, or to the reason that there can be none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdock.errors import InputError, ModelError, UnsupportedError
from opdock.graph.trace import InputsNeeded, trace
from opdock.ir.dtypes import FLOAT32, Array, DType
from opdock.ir.graph import Graph, Value, constant
from opdock.ir.operator import Operator, Slot, find_operator
from opdock.ir.source import SourceGraph
from opdock.ir.spec import TensorSpec
from opdock.plugin.backend import Precision
from opdock.runtime.attributes import as_array, as_mapping
from opdock.runtime.call import Computation
from opdock.runtime.containers import TensorList
from opdock.runtime.eager import plain_dtype, single_node
from opdock.runtime.executor import Executor
from opdock.runtime.layout import checked_spec, find_place
from opdock.runtime.pipeline import place
from opdock.runtime.runner import Runner
from opdock.runtime.target import BackendChoice, choose_targets


def plan(
    op: str,
    *specs: Any,
    attributes: Mapping[str, Any] | None = None,
    constants: Mapping[Any, Any] | None = None,
    backend: BackendChoice = None,
    precision: Precision = "exact",
    outputs: int | None = None,
    one_shot: bool = False,
    threads: int | None = None,
    overrides: str | Sequence[str] | None = None,
) -> Executor:
    """Checks and compiles an operator for inputs of these specs, in the order of its slots.

    `constants` maps slots to values known now, which are copied and prepared once; those slots need no spec. None
    omits an optional input, and a variadic slot takes a list. `outputs` is how many outputs to compute.
    """
    targets = choose_targets(backend, precision, threads, overrides)
    operator = find_operator(op)
    runner = Runner(_source(operator, specs, attributes, constants, outputs), targets)
    slots = [slot.name for slot in (*operator.inputs, *operator.outputs)]
    return Executor(Computation(op, runner, find_place(backend)), slots, one_shot=one_shot)


def refusal(
    op: str,
    *specs: Any,
    attributes: Mapping[str, Any] | None = None,
    constants: Mapping[Any, Any] | None = None,
    backend: BackendChoice = None,
    precision: Precision = "exact",
    outputs: int | None = None,
    overrides: str | Sequence[str] | None = None,
) -> str | None:
    """Why `plan` would refuse these arguments, in words, or None. It compiles and prepares nothing."""
    targets = choose_targets(backend, precision, None, overrides)
    try:
        source = _source(find_operator(op), specs, attributes, constants, outputs)
        inputs = {
            spec.name: Value(spec.dtype, spec.shape) if spec.size else constant(np.empty(spec.shape, spec.dtype))
            for spec in source.inputs
        }
        traced = trace(source, inputs)
        if traced.on_host or traced.deferred:
            return f"{op} needs data to tell its outputs' shapes"
        place(Graph(tuple(inputs.values()), tuple(traced.values[spec.name] for spec in source.outputs)), targets)
    except InputsNeeded as needed:
        return f"the contents of {min(needed.names)!r} decide a shape, so plan with it among the constants"
    except (InputError, ModelError, UnsupportedError) as error:
        return str(error)
    return None


def supports(op: str, *specs: Any, **options: Any) -> bool:
    """Whether there is no `refusal`."""
    return refusal(op, *specs, **options) is None


def _source(
    operator: Operator[Any],
    specs: Sequence[Any],
    attributes: Mapping[str, Any] | None,
    constants: Mapping[Any, Any] | None,
    outputs: int | None,
) -> SourceGraph:
    given = [
        None if item is None else _spec(item)
        for spec in specs
        for item in (spec if isinstance(spec, list | tuple | TensorList) else [spec])
    ]
    known = _known(operator, as_mapping(constants, "constants"), next((spec.dtype for spec in given if spec), FLOAT32))
    inputs: list[Any] = list(given)
    stated = _states_constants(operator.inputs, given, known)
    for index in sorted(known):
        inputs += [None] * (index - len(inputs))
        inputs[index : index + stated] = [known[index]]
    for slot, item in zip(operator.inputs, inputs, strict=False):
        if slot.static and isinstance(item, TensorSpec):
            raise InputError(f"{operator.name}'s {slot.name!r} decides a shape, so give its value in constants")
    return single_node(operator, inputs, {**as_mapping(attributes, "attributes"), "output_count": outputs})


def _spec(given: Any) -> TensorSpec:
    if not hasattr(given, "dtype") or not hasattr(given, "shape"):
        raise InputError(f"an input is described by a TensorSpec or a tensor, not by {given!r}")
    return checked_spec(TensorSpec(given.dtype, given.shape))


def _known(operator: Operator[Any], constants: Mapping[Any, Any], beside: DType) -> dict[int, Value]:
    """The constants by position."""
    names = [slot.name for slot in operator.inputs]
    known = {}
    for key, given in constants.items():
        index = names.index(key) if key in names else key
        if index not in range(len(names)) or index in known or operator.inputs[index].variadic:
            raise InputError(f"{key!r} is no slot for one more constant; {operator.name} has {', '.join(names)}")
        known[index] = constant(np.array(_typed(given, operator, index, beside)))
    return known


def _typed(given: Any, operator: Operator[Any], index: int, beside: DType) -> Array:
    """Python's numbers take the first input's type, unless they are indices, sizes, or floats beside integers."""
    array = as_array(given)
    if hasattr(given, "dtype") or operator.inputs[index].static:
        return array
    return as_array(
        array, FLOAT32 if array.dtype.kind == "f" and beside.kind in "iub" else plain_dtype(operator, index, beside)
    )


def _states_constants(slots: Sequence[Slot], specs: Sequence[TensorSpec | None], known: Mapping[int, Value]) -> bool:
    """Whether the specs go slot by slot, with None or a constant's own spec in the place of each constant."""
    if any(not slot.optional and index not in known for index, slot in enumerate(slots[len(specs) :], len(specs))):
        return False
    return all(specs[index] in (None, value.spec) for index, value in known.items() if index < len(specs))
