"""What tensors are handed over in: `TensorList` for a variadic slot, and `Pack` for all of an operator's slots."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from opdock.errors import InputError
from opdock.ir.spec import TensorSpec
from opdock.runtime.attributes import as_mapping
from opdock.runtime.tensor import Tensor

if TYPE_CHECKING:
    from opdock.runtime.executor import BoundExecutor


class PositionError(InputError, IndexError):
    """No tensor is at this position."""


def _checked(item: Any) -> Tensor:
    if not isinstance(item, Tensor):
        raise InputError(f"a {type(item).__name__} is not a Tensor: make one with opdock.tensor or opdock.wrap")
    return item


class TensorList(MutableSequence[Tensor]):
    """A list that holds only tensors. It finds them by identity, not by their contents."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        if isinstance(tensors, Tensor):
            raise InputError("a TensorList takes a list of tensors, not one tensor")
        self._tensors = [*map(_checked, tensors)]

    def _position(self, index: int) -> int:
        try:
            return range(len(self))[index]
        except (IndexError, TypeError) as error:
            raise PositionError(f"a list of {len(self)} tensors has no position {index!r}") from error

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> TensorList: ...
    def __getitem__(self, index: int | slice) -> Tensor | TensorList:
        return TensorList(self._tensors[index]) if isinstance(index, slice) else self._tensors[self._position(index)]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if isinstance(index, slice):
            self._tensors[index] = TensorList(value)
        else:
            self._tensors[self._position(index)] = _checked(value)

    def __delitem__(self, index: int | slice) -> None:
        del self._tensors[index if isinstance(index, slice) else self._position(index)]

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    def __contains__(self, value: object) -> bool:
        return any(item is value for item in self)

    def __repr__(self) -> str:
        return f"TensorList({self._tensors})"

    def __copy__(self) -> TensorList:
        return TensorList(self)

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        return [*map(id, self)].index(id(value), start, len(self) if stop is None else stop)

    def count(self, value: Any) -> int:
        return sum(item is value for item in self)

    def insert(self, index: int, value: Tensor) -> None:
        self._tensors.insert(index, _checked(value))

    def add(self, tensor: Tensor) -> None:
        self.append(tensor)

    def add_shallow_copy(self, tensor: Tensor) -> Tensor:
        """Appends and returns a new handle on the same elements, whose name and quantisation are its own."""
        self.append(copy.copy(_checked(tensor)))
        return self[-1]

    def get(self, index: int) -> Tensor:
        return self[index]

    def erase(self, index: int) -> None:
        del self[index]

    def cast(self, dtype: Any) -> TensorList:
        """A new list, with each tensor converted as `ops.cast` does."""
        return TensorList(tensor.astype(dtype) for tensor in self)

    @property
    def spec(self) -> tuple[TensorSpec, ...]:
        return tuple(tensor.spec for tensor in self)


SlotKey: TypeAlias = str | int
Content: TypeAlias = Tensor | TensorList


class Pack:
    """Tensors by slot, each const or mutable. A slot is a name, or a position in `Executor.slots`."""

    def __init__(
        self, const: Mapping[Any, Content] | None = None, mutable: Mapping[Any, Content] | None = None
    ) -> None:
        self._slots: dict[SlotKey, tuple[Content, bool]] = {}
        self.bound: BoundExecutor | None = None  # the checks of the last run, which hold until the pack changes
        const, mutable = as_mapping(const, "const"), as_mapping(mutable, "mutable")
        if both := const.keys() & mutable.keys():
            raise InputError(f"the slot {both.pop()!r} cannot be both const and mutable")
        for slot, content in const.items():
            self.add_const(slot, content)
        for slot, content in mutable.items():
            self.add(slot, content)

    def _put(self, slot: SlotKey, content: Content | Iterable[Tensor], *, mutable: bool) -> None:
        if not isinstance(slot, str | int) or isinstance(slot, bool):
            raise InputError(f"a slot is a name or an integer, not {slot!r}")
        if not isinstance(content, TensorList):
            content = TensorList(content) if isinstance(content, list | tuple) else _checked(content)
        self._slots[slot], self.bound = (content, mutable), None

    def add(self, slot: SlotKey, content: Content | Iterable[Tensor]) -> None:
        """Fills the slot with what an operator may write, in place of whatever it held."""
        self._put(slot, content, mutable=True)

    def add_const(self, slot: SlotKey, content: Content | Iterable[Tensor]) -> None:
        """Fills the slot with what an operator may only read, in place of whatever it held."""
        self._put(slot, content, mutable=False)

    def get(self, slot: SlotKey) -> Content | None:
        """What the slot holds if that is mutable, and otherwise None."""
        content, mutable = self._slots.get(slot, (None, False))
        return content if mutable else None

    def get_const(self, slot: SlotKey) -> Content | None:
        """What the slot holds, const or mutable, or None."""
        return self._slots.get(slot, (None, False))[0]

    def remove(self, slot: SlotKey) -> None:
        """Empties the slot, if it holds anything."""
        self._slots.pop(slot, None)
        self.bound = None

    @property
    def size(self) -> int:
        return len(self._slots)

    @property
    def empty(self) -> bool:
        return not self._slots

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[SlotKey]:
        return iter(self._slots)

    def __contains__(self, slot: object) -> bool:
        return slot in self._slots

    def __copy__(self) -> Pack:
        duplicate = Pack()
        duplicate._slots = dict(self._slots)
        return duplicate

    def __repr__(self) -> str:
        slots = (f"{slot!r}: {'' if mutable else 'const '}{item}" for slot, (item, mutable) in self._slots.items())
        return f"<Pack {', '.join(slots)}>"
