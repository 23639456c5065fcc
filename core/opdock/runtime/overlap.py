"""Whether tensors share elements, so that a run is refused before it can destroy what it has yet to read."""

from collections.abc import Container, Sequence
from types import SimpleNamespace

import numpy as np

from opdock.errors import InputError
from opdock.runtime.tensor import Tensor

_EFFORT = 10_000  # deciding overlap is NP-complete; past this, NumPy gives up


def position(tensor: Tensor) -> tuple[object, int]:
    """The address space of a tensor, and where in it the tensor's span begins, in bytes."""
    if tensor.layout.place.memory is None:
        return None, tensor.buffer.address  # type: ignore[attr-defined]
    return tensor.storage, (tensor.offset - tensor.layout.start) * tensor.dtype.itemsize


def spans_meet(a: Tensor, b: Tensor) -> bool:
    (space, start), (other_space, other_start) = position(a), position(b)
    length, other_length = a.layout.span_bytes, b.layout.span_bytes
    return space is other_space and -other_length < other_start - start < length and length > 0 and other_length > 0


def is_same_view(a: Tensor, b: Tensor) -> bool:
    x, y = a.layout, b.layout
    same_order = (x.dense and y.dense and x.size == y.size) or (x.walk, x.strides) == (y.walk, y.strides)
    return same_order and x.dtype.itemsize == y.dtype.itemsize and position(a) == position(b)


def share_elements(a: Tensor, b: Tensor) -> bool:
    """For tensors whose spans meet. Interleaved views, such as the columns of a matrix, share nothing."""
    ghosts = []  # arrays with the tensors' addresses, for NumPy to reason about; they are never read
    for tensor in (a, b):
        layout, itemsize = tensor.layout, tensor.dtype.itemsize
        interface = {
            "version": 3,
            "typestr": f"|V{itemsize}",
            "shape": layout.walk,
            "strides": tuple(stride * itemsize for stride in layout.strides),
            "data": (position(tensor)[1] + layout.start * itemsize + 1, True),  # NumPy takes no null address
        }
        ghosts.append(np.asarray(SimpleNamespace(__array_interface__=interface)))
    try:
        return np.shares_memory(ghosts[0], ghosts[1], max_work=_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
    finally:
        ghosts.clear()


def needing_staging(inputs: Sequence[Tensor], outputs: Sequence[Tensor], in_place: Container[int]) -> list[int]:
    """The outputs that a launch cannot write directly, because they are strided or lie on or amid an input.

    It can write over the inputs at the positions `in_place`.
    """
    staged = []
    for index, output in enumerate(outputs):
        if output.storage.readonly:
            raise InputError(f"the output {output} is read-only")
        if not output.layout.dense and output.layout.overlaps_itself:
            raise InputError(f"the output {output} overlaps itself: its strides are {list(output.layout.strides)}")
        if index and any(spans_meet(output, other) and share_elements(output, other) for other in outputs[:index]):
            raise InputError(f"the output {output} overlaps another output")
        direct = output.layout.dense
        for number, source in enumerate(inputs):
            if not spans_meet(output, source):
                continue
            same = is_same_view(output, source)
            if not same and share_elements(output, source):
                raise InputError(f"the output {output} partly overlaps the input {source}")
            direct = direct and same and number in in_place
        if not direct:
            staged.append(index)
    return staged
