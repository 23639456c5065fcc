"""What becomes of float32 on a chip whose matrix unit has none.

The vector unit and the accumulators are 32 bits wide. Under "fast", operands of the matrix unit and tensors between
layers are rounded to float16. Under "exact", the chip takes only the float32 that is part of narrower arithmetic.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from opdock.plugin import VIEWS, Allocation, Node, Step, Value, dtypes

LARGEST_HALF = 65504

_PRODUCTS = frozenset({"Conv", "MatMul", "DotProductAttention"})
_CONVERSIONS = frozenset({"Cast", "QuantizeLinear", "DequantizeLinear"})
_MOVES = frozenset({"Concat", "Gather", "Pad"})


def is_float32_work(node: Node) -> bool:
    """False where float32 is only the working type of an operator on float16 or on integers."""
    if node.op == "DotProductAttention":
        return node.output.dtype == dtypes.FLOAT32  # it rounds its weights, however narrow its inputs are
    if node.op in _PRODUCTS:
        return not all(map(_fits_half, node.inputs))
    pending, seen = [node], {node}
    while pending:
        if (current := pending.pop()).op in _CONVERSIONS:
            continue
        wide = [value for value in current.inputs if value.dtype == dtypes.FLOAT32]
        varying = [value for value in wide if value.constant is None]
        if wide and not varying:
            return True
        for value in varying:
            if value.node is None or (value.node.op in _PRODUCTS and is_float32_work(value.node)):
                return True
            if value.node not in seen and value.node.op not in _PRODUCTS:
                seen.add(value.node)
                pending.append(value.node)
    return False


def _fits_half(value: Value) -> bool:
    if value.dtype != dtypes.FLOAT32:
        return True
    if value.constant is not None:
        with np.errstate(over="ignore"):
            return np.array_equal(value.constant.astype(dtypes.FLOAT16), value.constant, equal_nan=True)
    if node := value.made_by("Cast"):
        return node.inputs[0].dtype == dtypes.FLOAT16
    return (view := value.made_by(*VIEWS)) is not None and _fits_half(view.inputs[0])


def kept_in_float32(steps: Sequence[Step], precision: str) -> set[Allocation]:
    """Under "fast": statistics, the steps of one operator, and a softmax's scores and masks, which may be huge."""
    if precision == "exact":
        return {step.outputs[0].allocation for step in steps}
    masks: set[Allocation] = set()
    others: set[Allocation] = set()
    readers: defaultdict[Allocation, list[Step]] = defaultdict(list)
    for step in reversed(steps):
        op, output = step.kernel.op, step.outputs[0]
        if op == "Softmax":
            masks.add(step.inputs[0].allocation)
        elif op == "DotProductAttention":
            masks.update(view.allocation for view in step.inputs[3:])
        if output.allocation in masks:
            masks.update(view.allocation for view in (*step.operands, *(step.inputs if op in _MOVES else ())))
        is_statistic = op.startswith("Reduce") or all(size == 1 for size in output.shape)
        if (
            is_statistic
            or _has_huge_literal(step)
            or all(_continues(step, next_) for next_ in readers[output.allocation])
        ):
            others.add(output.allocation)
        for view in (*step.inputs, *step.operands):
            readers[view.allocation].append(step)
    return masks | others


def _continues(step: Step, reader: Step) -> bool:
    """Whether the reader goes on with the same node of the model, on the vector unit."""
    return reader.kernel.op not in _PRODUCTS and not set(step.sources).isdisjoint(reader.sources)


def _has_huge_literal(step: Step) -> bool:
    terms = step.epilogue.terms if step.epilogue else ()
    return any(term.op == "literal" and -np.inf < float(term.literal) < -LARGEST_HALF for term in terms)
