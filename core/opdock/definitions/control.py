"""If, Loop and Scan. What planning can decide becomes part of the plan, and the rest is steered from the host."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axis, require
from opdock.definitions.sequences import joined, scalar, structural, unstacked
from opdock.ir.dtypes import INT64
from opdock.ir.graph import Value
from opdock.ir.source import Subgraph
from opdock.ir.spec import TensorSpec

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Equal": lambda a, b: not a - b,
    "Less": operator.lt,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Reshape": lambda x: x,
}


def _decided(condition: Any, depth: int = 8) -> Any:
    """A condition on sizes becomes an assumption of the plan, as exporters put one around every squeeze."""
    if isinstance(condition, Value) and condition.size == 1:
        if condition.known is not None:
            return condition.known.item()
        node = condition.made_by(*_ON_SIZES)
        if node and depth and all(value.dtype.kind in "ib" for value in node.inputs):
            return _ON_SIZES[node.op](*(_decided(value, depth - 1) for value in node.inputs))
    return scalar(condition)


@structural("If", "cond -> outputs*")
def if_(condition: Any, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple((then_branch if _decided(condition) else else_branch)([]))


@structural("Loop", "M?, cond?, v_initial* -> v_final_and_scan_outputs*")
def loop(limit: Any = None, condition: Any = None, *carried: Any, body: Subgraph) -> tuple[Any, ...]:
    count = len(carried)
    require(len(body.outputs) > count, f"its body must give a condition and {count} carried values")
    trips = None if limit is None else scalar(limit)
    body.expect(trips)
    going = np.array(True) if condition is None else condition
    rows = []
    for index in itertools.count() if trips is None else range(trips):
        if not scalar(going):
            break
        going, *results = body([np.array(index, INT64), going, *carried])
        carried = tuple(results[:count])
        if results[count:]:
            rows.append(results[count:])
    return *carried, *_stacked(rows, body.outputs[1 + count :])


def _stacked(rows: Sequence[Sequence[Any]], specs: Sequence[TensorSpec], axes: Sequence[int] = ()) -> list[Any]:
    """Each output of all the iterations, as one tensor."""
    axes = axes or [0] * len(specs)
    require(len(axes) == len(specs), f"{len(axes)} axes do not fit {len(specs)} scan outputs")
    if rows:
        return [joined(column, axis, new_axis=True) for column, axis in zip(zip(*rows, strict=True), axes, strict=True)]
    empty = []
    for spec, axis in zip(specs, axes, strict=True):
        require(spec.dtype != object, f"it ran no iteration, and its body does not declare the type of {spec.name!r}")
        shape = [size if isinstance(size, int) else 0 for size in spec.shape or ()]
        shape.insert(checked_axis(axis, len(shape) + 1), 0)
        empty.append(np.empty(shape, spec.dtype))
    return empty


@structural("Scan", "initial_state_and_scan_inputs* -> final_state_and_scan_outputs*")
def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    count = len(inputs) - num_scan_inputs
    require(0 <= count < len(inputs), f"it has {len(inputs)} inputs, so it cannot scan {num_scan_inputs}")
    require(len(body.outputs) >= count, f"its body must give {count} state variables")
    state, axes = inputs[:count], scan_input_axes or [0] * num_scan_inputs
    require(len(axes) == num_scan_inputs, f"{len(axes)} axes do not fit {num_scan_inputs} scan inputs")
    columns = _directed(list(map(unstacked, inputs[count:], axes)), scan_input_directions)
    require(len(set(map(len, columns))) == 1, "the scan inputs differ in length")
    body.expect(len(columns[0]))
    rows = []
    for slices in zip(*columns, strict=True):
        results = body([*state, *slices])
        state = tuple(results[:count])
        rows.append(results[count:])
    if rows and rows[0]:
        rows = list(map(list, zip(*_directed(list(zip(*rows, strict=True)), scan_output_directions), strict=True)))
    return *state, *_stacked(rows, body.outputs[count:], scan_output_axes)


def _directed(columns: Sequence[Sequence[Any]], backward: Sequence[int]) -> Sequence[Sequence[Any]]:
    require(len(backward) in (0, len(columns)), f"{len(backward)} directions do not fit {len(columns)} tensors")
    return [column[::-1] if flag else column for column, flag in zip(columns, backward, strict=False)] or columns
