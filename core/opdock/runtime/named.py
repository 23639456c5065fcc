"""Inputs and outputs, by position or by name."""

from __future__ import annotations

from typing import Any, Protocol, SupportsIndex, TypeVar, overload

from opdock.errors import InputError


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


Item = TypeVar("Item", bound=_HasName)


class NotFoundError(InputError, IndexError, KeyError):
    """Nothing has this name or position."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class Named(tuple[Item, ...]):
    """A tuple whose items can be had by their names too."""

    @property
    def names(self) -> list[str]:
        return [item.name for item in self]

    @overload
    def __getitem__(self, key: SupportsIndex | str) -> Item: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[Item, ...]: ...
    def __getitem__(self, key: Any) -> Any:
        try:
            return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)
        except (IndexError, TypeError, ValueError) as error:
            raise NotFoundError(f"there is no {key!r} among {', '.join(self.names) or 'no tensors'}") from error

    def __contains__(self, key: object) -> bool:
        return key in self.names if isinstance(key, str) else super().__contains__(key)
