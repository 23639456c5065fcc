"""Einsum, as matrix products of two operands at a time."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from opdock.definitions.checks import broadcast_shape, common_dtype, require
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import cast
from opdock.definitions.reductions import reduce_sum
from opdock.definitions.views import BROADCAST, reindex, transpose, with_shape
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import NUMBERS
from opdock.ir.graph import Value
from opdock.ir.operator import define

# A letter, or for an axis under the ellipsis, its position from the right as a negative number.
_Label: TypeAlias = str | int
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    value: Value
    labels: list[_Label]

    def arranged(self, labels: Sequence[_Label]) -> Value:
        return transpose(self.value, perm=[self.labels.index(label) for label in labels])

    def summed_to(self, kept: Collection[_Label]) -> "_Operand":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = reduce_sum(self.value, axes=axes, keepdims=0, noop_with_empty_axes=1)
        return _Operand(total, [label for label in self.labels if label in kept])


@define("Einsum", "Inputs* -> Output")
def einsum(*inputs: Value, equation: str) -> Value:
    dtype = common_dtype(*inputs, among=NUMBERS)
    terms, result = _parse(equation, [value.rank for value in inputs])
    sizes: dict[_Label, Dim] = {}
    for value, labels in zip(inputs, terms, strict=True):
        for label, size in zip(labels, value.shape, strict=True):
            (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (size,))
    total, *others = (_spread(widen(value), labels, sizes) for value, labels in zip(inputs, terms, strict=True))
    while others:
        operand, *others = others
        total = _product(total, operand, {*result, *(label for later in others for label in later.labels)}, sizes)
    return cast(total.summed_to(result).arranged(result), to=dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[_Label]], list[_Label]]:
    """The labels of each input's axes, and of the output's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    require(left.count(",") + 1 == len(ranks), f"{equation!r} does not have {len(ranks)} inputs")

    def labelled(term: str, hidden: int) -> list[_Label]:
        match = _TERM.fullmatch(term)
        require(match, f"{term!r} in {equation!r} is not letters with at most one ellipsis")
        assert match is not None
        return [*match[1], *(range(-hidden, 0) if match[2] else ()), *match[3]]

    terms = [labelled(term, rank - len(term) + 3) for term, rank in zip(left.split(","), ranks, strict=True)]
    require(list(map(len, terms)) == list(ranks), f"{equation!r} does not fit inputs of the ranks {list(ranks)}")
    counts = Counter(label for labels in terms for label in labels)
    once = sorted(label for label, count in counts.items() if isinstance(label, str) and count == 1)
    result = labelled(right if arrow else "..." + "".join(once), sum(isinstance(label, int) for label in counts))
    require(len(counts.keys() & result) == len(result), f"the output of {equation!r} repeats or invents a label")
    return terms, result


def _spread(x: Value, labels: list[_Label], sizes: dict[_Label, Dim]) -> _Operand:
    """`x` with one axis of the full size for each label. A repeated label walks along a diagonal."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        others = [axis for axis in range(x.rank) if axis not in (first, second)]
        size, outer = x.shape[first], [x.shape[axis] for axis in others]
        require(dims.assume_equal(size, x.shape[second]), f"the axes labelled {repeated[0]} differ in size")
        squares = with_shape(transpose(x, perm=(*others, first, second)), *outer, size * size)
        walks = (*((axis, 1) for axis in range(len(outer))), (len(outer), size + 1))
        x, labels = reindex(squares, shape=(*outer, size), walks=walks), [labels[axis] for axis in (*others, first)]
    shape = tuple(sizes[label] for label in labels)
    walks = tuple((axis, 1) if dims.assume_equal(size, shape[axis]) else BROADCAST for axis, size in enumerate(x.shape))
    return _Operand(reindex(x, shape=shape, walks=walks), labels)


def _product(a: _Operand, b: _Operand, wanted: set[_Label], sizes: dict[_Label, Dim]) -> _Operand:
    a, b = a.summed_to({*wanted, *b.labels}), b.summed_to({*wanted, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(operand: _Operand, *groups: list[_Label]) -> Value:
        merged = (dims.product(map(sizes.__getitem__, group)) for group in groups)
        return with_shape(operand.arranged(batch + groups[0] + groups[1]), *map(sizes.__getitem__, batch), *merged)

    left, right, labels = matrices(a, rows, inner), matrices(b, inner, columns), batch + rows + columns
    return _Operand(with_shape(left @ right if inner else left * right, *map(sizes.__getitem__, labels)), labels)
